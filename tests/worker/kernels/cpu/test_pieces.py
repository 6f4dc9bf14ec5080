"""The reference kernels bound their memory by working in pieces, which changes no result."""

import pytest
import torch

from denoised.worker.kernels import self_test
from denoised.worker.kernels.cpu import backends
from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.reference import attention, scores
from tests.support import cores, kinds


@pytest.mark.parametrize("operation", ["attend", "summarise", "probabilities", "floor"])
def test_small_pieces_give_what_one_piece_gives(operation, monkeypatch):
    def outputs():
        inputs = self_test.Inputs(torch.device("cpu"), torch.float32)
        return list(self_test.run_case(operation, Kernels().backend(operation), inputs))

    whole = outputs()
    monkeypatch.setattr(scores, "_PIECE", 3 * 1100)
    monkeypatch.setattr(attention, "_MOST_SCORES", 1000)
    torch.testing.assert_close(outputs(), whole)


def test_typical_p_gives_the_same_tokens_in_pieces(monkeypatch):
    core, own = kinds.setup("full")
    jobs = [
        (kinds.PROMPT, own | {"typical_p": p, "seed": 1, "max_tokens": 8}) for p in (0.2, 1, 0.9)
    ]
    whole = [outcome.tokens for outcome in cores.run(core, jobs)]
    monkeypatch.setattr(scores, "_PIECE", 3 * core.card.vocab_size)
    assert [outcome.tokens for outcome in cores.run(core, jobs)] == whole


def test_a_tied_bfloat16_head_is_widened_in_pieces():
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((3, 24), (2500, 24), (2500,)))
    exact = x.double() @ weight.double().T + bias
    torch.testing.assert_close(backends.widening_linear(weight, bias)(x), exact.bfloat16())
