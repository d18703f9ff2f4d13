import io
import sys
import tarfile

import pytest

from hvd_dgc import cli, environment, horovod_build
from hvd_dgc.errors import BuildError
from hvd_dgc.horovod_build.edits import Edit
from hvd_dgc.horovod_build.recipe import Recipe


def test_check_reports_a_whole_installation(capsys):
    assert cli.main(["check"]) == 0
    report = capsys.readouterr().out
    assert "0.28.1+dgc" in report
    assert "libdgc_" in report
    assert "Missing       nothing" in report


def test_upgraded_framework_asks_for_a_new_horovod(monkeypatch, capsys):
    monkeypatch.setattr(environment, "framework_versions", lambda: {"torch": "99.0"})
    assert cli.main(["check"]) == 1
    assert "hvd-dgc install-horovod" in capsys.readouterr().out


def test_front_end_without_horovod_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod", None)
    monkeypatch.delitem(sys.modules, "hvd_dgc.torch", raising=False)
    with pytest.raises(ImportError, match="hvd-dgc install-horovod"):
        import hvd_dgc.torch  # noqa: F401


def test_wheel_dir_gets_the_cached_wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cached = environment.cache_folder("horovod", Recipe.detect().label) / "horovod-0.28.1.whl"
    cached.write_bytes(b"wheel")
    assert cli.main(["install-horovod", "--wheel-dir", str(tmp_path / "for hosts")]) == 0
    assert (tmp_path / "for hosts" / cached.name).read_bytes() == b"wheel"


def test_source_with_another_hash_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    with tarfile.open(tmp_path / "horovod-0.28.1.tar.gz", "w:gz") as archive:
        entry = tarfile.TarInfo("horovod-0.28.1/setup.py")
        entry.size = len(script)
        archive.addfile(entry, io.BytesIO(script))
    (work := tmp_path / "work").mkdir()
    with pytest.raises(BuildError, match="HASHES"):
        horovod_build._fetch(work, {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)})
    assert not (tmp_path / "ran").exists()


def test_library_that_is_asked_for_must_be_present(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BuildError, match="mpicxx"):
        Recipe.detect(mpi=True)


def test_nccl_is_found_and_linked(tmp_path, monkeypatch):
    for file in ("bin/nvcc", "include/nccl.h", "lib/libnccl.so.2"):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).touch()
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path))
    recipe = Recipe.detect()
    assert recipe.variables(tmp_path)["HOROVOD_GPU_OPERATIONS"] == "NCCL"
    assert (tmp_path / "libnccl.so").resolve() == tmp_path / "lib/libnccl.so.2"
    assert recipe.label != Recipe.detect(nccl=False).label


def test_edit_needs_exactly_one_match(tmp_path):
    (tmp_path / "file").write_text("a a")
    with pytest.raises(RuntimeError, match="2 times"):
        Edit("file", "a", "b").apply(tmp_path)
