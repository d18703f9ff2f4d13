"""Run on every rank by test_survival.py, in the framework that FRAMEWORK names."""

import json
import os
import resource
import signal
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from hvd_dgc import CheckpointError, ExchangeError, courier
from tests.end_to_end.training import front_end

FRAMEWORK = os.environ["FRAMEWORK"]
FIXTURE = Path(__file__).parents[1] / "fixtures" / f"checkpoint_v1_{FRAMEWORK}.zip"
OBJECTS = "torch" if FRAMEWORK == "torch" else "tensorflow"  # the module with allgather_object
hvd, Job = front_end(FRAMEWORK)
hvd.init()


def mean_over_ranks(array):
    return np.mean(import_module(f"hvd_dgc.{OBJECTS}").allgather_object(array), axis=0)


def save(path, job):
    hvd.save_checkpoint(path, job.model, job.optimizer)


def load(path, job):
    hvd.load_checkpoint(path, job.model, job.optimizer)
    return job


def assert_equal(actual, expected):
    assert all(np.array_equal(a, b) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("saved_at", "options"), [(1, {}), (3, {"adam": True}), (3, {"passes": 2}), (7, {"passes": 2})]
)
def test_resumes_bit_for_bit(saved_at, options, tmp_path, monkeypatch):
    monkeypatch.setattr(courier, "PIECE_BYTES", 1000)
    job = Job(hvd, **options)
    job.train(range(saved_at))
    save(tmp_path / "new folder" / "checkpoint", job)  # each rank has another tmp_path
    assert any(tmp_path.iterdir()) == (hvd.rank() == 0)
    resumed = load(tmp_path / "new folder" / "checkpoint", Job(hvd, **options))
    for each in (job, resumed):
        each.train(range(saved_at, 12))
    assert_equal(resumed.everything(), job.everything())


def test_version_1_from_three_ranks_keeps_the_mean_residual():
    job = load(FIXTURE, Job(hvd))
    expected = np.load(FIXTURE.with_suffix(".npz"))
    np.testing.assert_allclose(mean_over_ranks(job.residual()), expected["residual"], atol=1e-6)
    assert_equal(job.weights()[:1], [expected["weight"]])
    job.train(range(5, 8))
    assert job.optimizer.stats().step == 8


def test_full_disk_leaves_the_previous_checkpoint(tmp_path):
    job = Job(hvd)
    save(path := tmp_path / "checkpoint", job)
    before = job.everything()
    job.train(range(4))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Rank 0 could not write .* too large"):
            save(path, job)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] * (hvd.rank() == 0)
    assert_equal(load(path, job).everything(), before)


def with_manifest(**changes):
    def spoil(path):
        with zipfile.ZipFile(FIXTURE) as source, zipfile.ZipFile(path, "w") as target:
            for name in source.namelist():
                data = source.read(name)
                target.writestr(
                    name, json.dumps(json.loads(data) | changes) if "json" in name else data
                )

    return spoil


def flip_a_bit(path):
    data = bytearray(FIXTURE.read_bytes())
    data[500] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:-100]), "truncated"),
        (
            lambda path: path.write_bytes(FIXTURE.with_suffix(".npz").read_bytes()),
            "not written by save_checkpoint",
        ),
        (with_manifest(version=3), "format version 3"),
        (with_manifest(framework="jax"), "saved from jax"),
        (flip_a_bit, "CRC"),
        (with_manifest(), "in the file, but"),
    ],
)
def test_bad_file_is_an_error_on_every_rank_and_changes_nothing(spoil, message, tmp_path):
    spoil(path := tmp_path / "checkpoint")
    job = Job(hvd, width=31 if "file, but" in message else 30)
    before = job.everything()
    with pytest.raises(CheckpointError, match=message):
        load(path, job)
    assert_equal(job.everything(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rampup_begin_step": 0}, "sparsity schedule"),
        ({"width": 31}, r"parameter 0 is .*30.* on rank 0, but .*31"),
    ],
)
def test_difference_between_ranks_is_named(options, message):
    with pytest.raises(ExchangeError, match=message):
        Job(hvd, **options if hvd.rank() == 1 else {}).train([0])
