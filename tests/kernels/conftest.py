import pytest
import torch

from hvd_dgc import native

BACK_ENDS = [*native.cpu_builds(), *["cuda"] * torch.cuda.is_available()]


@pytest.fixture(params=BACK_ENDS)
def device(request, monkeypatch):
    """Routes the kernels to one back end, and returns the device of its tensors."""
    library = native.Library(request.param)
    monkeypatch.setattr(native, "library", lambda _: library)
    return "cuda" if request.param == "cuda" else "cpu"
