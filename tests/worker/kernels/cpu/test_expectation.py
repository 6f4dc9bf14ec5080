"""DiffusionGemma's self-conditioning under `--quantize int8`."""

import pytest
import torch

from denoised.worker.kernels.platform import choose_platform, use_int8
from denoised.worker.models.embedding_products import cpu_product


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_row_is_near_the_exact_product(kind, dtype):
    use_int8(platform := choose_platform("cpu", "float32"))
    table = (torch.randn(10_000, 64) + 0.3).bfloat16()  # its last piece is shorter
    spreads = torch.tensor([0, 1, 3, 5, 8, 30, 1])[:, None]
    probabilities = (torch.randn(7, len(table)) * spreads).softmax(1).to(dtype)
    probabilities[-1, 9_000] = torch.nan
    exact = probabilities.double() @ table.double()
    found = cpu_product(platform.kernels, table)(probabilities, table)
    errors = (found - exact).norm(dim=1) / exact.norm(dim=1)
    assert found.dtype == dtype and (errors[:-1] < 0.025).all() and found[-1].isnan().all()
    assert errors[2] > 1e-3  # it was rounded, and not computed in float32
