import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest

from examples import image_data
from tests.end_to_end.launch import horovodrun, pytest_on_ranks


def test_three_ranks():
    pytest_on_ranks(3, "ranks_torch.py")


def test_imagenet_style_script_trains_and_resumes(tmp_path):
    script = Path(__file__).with_name("imagenet_style.py")
    for epochs in (4, 6):
        horovodrun(2, script, tmp_path, epochs)
    records = [json.loads((tmp_path / f"epoch{n}.json").read_text()) for n in range(1, 7)]
    assert [record["step"] for record in records] == [57 * n for n in range(1, 7)]
    assert records[4]["sparsity"] == 0.999
    assert all(len(set(record["sums"])) == 1 for record in records)
    assert records[4]["loss"] < 1.1 * records[3]["loss"] < 0.2 * records[0]["loss"]


def test_demo_on_eight_ranks():
    output = horovodrun(8, "examples/torch_mnist.py", "--epochs", 16)
    dense, compressed = (
        float(re.search(rf"{name} +([\d.]+)%", output)[1]) for name in ("dense", "DGC")
    )
    assert min(dense, compressed) > 96
    assert int(re.search(r"At 99\.9% sparsity, DGC sent (\d+) times", output)[1]) > 50


def write_mnist(folder, name=lambda stem: stem, encode=bytes):
    images, labels = (
        np.arange(5 * 6 * 6, dtype=np.uint8).reshape(5, 6, 6),
        np.arange(5, dtype=np.uint8),
    )
    for split in ("train", "t10k"):
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / name(f"{split}-{kind}-ubyte")).write_bytes(encode(header + array.tobytes()))


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"name": "{}.gz".format, "encode": gzip.compress},
        {"name": lambda n: n.replace("-idx", ".idx")},
    ],
)
def test_demo_reads_mnist_files(form, tmp_path):
    write_mnist(tmp_path, **form)
    train, test = image_data.load(tmp_path)
    assert (train.images.shape, test.labels.tolist()) == ((5, 6, 6), [0, 1, 2, 3, 4])


def test_demo_names_a_damaged_file(tmp_path):
    write_mnist(tmp_path, encode=lambda data: data[:-1])
    with pytest.raises(SystemExit, match="train-images-idx3-ubyte is not a whole"):
        image_data.load(tmp_path)


@pytest.mark.parametrize(
    ("example", "last_words"),
    [("language_model.py", "times fewer bytes"), ("torch_large_batch.py", "LARS with DGC")],
)
def test_other_examples_run(example, last_words):
    assert last_words in horovodrun(2, f"examples/{example}", "--steps", 20)
