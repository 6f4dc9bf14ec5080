"""Experts that hold only one rank's part of a layer."""

import pytest
import torch
import torch.nn.functional as F

from denoised.worker.kernels.reference.experts import experts


@pytest.mark.parametrize(("rows", "held"), [(1, 0), (40, 0), (3, 2), (300, 2)])
def test_a_choice_of_another_ranks_expert_adds_nothing(kernels, rows, held):
    gate_up, down, x = torch.randn(2, 2 * 21, 70) / 8, torch.randn(2, 70, 21), torch.randn(rows, 70)
    shares, chosen = torch.randn(rows, 16).softmax(1).topk(5)
    wanted = torch.zeros_like(x)
    for expert in range(held):
        gates, ups = (x @ gate_up[expert].T).chunk(2, 1)
        share = (shares * (chosen == expert)).sum(1, keepdim=True)
        wanted += share * (F.silu(gates) * ups) @ down[expert].T
    torch.set_num_threads(3)
    for build in (experts, kernels.experts):
        got = build(gate_up, down, "silu")(x, torch.where(chosen < held, chosen, 2), shares)
        torch.testing.assert_close(got, wanted, atol=2e-5, rtol=1e-5)
