import pytest
import torch

from hvd_dgc import DGC, ExchangeError
from tests.pytorch.helpers import noise


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_a_name_holds_back_arrives_later(quantize, dtype):
    dgc = DGC(0.75, min_size=10, quantize=quantize)
    tensor = noise(0, 30, 40).to(dtype).t()
    parts = []
    for step in range(12):
        dgc.compress(torch.ones(50), "another")
        parts.append(dgc.decompress(*dgc.compress(tensor * (step == 0), "name")))
    assert parts[0].count_nonzero() == 300
    torch.testing.assert_close(sum(parts), tensor, atol=1e-3 * quantize, rtol=0)


def test_joined_payloads_give_their_mean():
    ranks = [
        DGC(0.9, min_size=10, quantize=False).compress(torch.eye(10)[r].half(), "x") for r in (2, 5)
    ]
    payloads, contexts = zip(*ranks, strict=True)
    mean = DGC().decompress(torch.cat(payloads), contexts[0])
    assert (mean.dtype, mean.tolist()) == (torch.float16, [0, 0, 0.5, 0, 0, 0.5, 0, 0, 0, 0])


def test_misuse_is_explained():
    dgc = DGC(0.9)
    payload, context = dgc.compress(torch.ones(5), "x")
    with pytest.raises(ValueError, match=r"import hvd_dgc\.torch as hvd"):
        dgc.compress(torch.ones(5))
    with pytest.raises(ValueError, match="'x' has a residual for"):
        dgc.compress(torch.ones(6), "x")
    with pytest.raises(TypeError, match="int64"):
        dgc.compress(torch.arange(5), "integers")
    with pytest.raises(ExchangeError):
        dgc.decompress(payload + payload, context)
