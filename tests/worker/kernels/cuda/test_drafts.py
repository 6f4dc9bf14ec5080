"""Drafts through the Triton kernels, under the interpreter and from a graph's static buffers."""

import pytest

from tests.support import golden
from tests.worker.kernels.cuda.test_triton import check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name"), [("dflash", "one_token_prompt"), ("nemotron", "speculation_lora")]
)
def test_a_golden_case_has_its_first_draft(model, name):
    (case,) = [case for case in golden.cases(model) if case.name == name]
    result = check("interpret_golden", model, name, interpret=True)
    assert result["kernels"]["attend"] == "triton-paged"
    assert result["kernels"]["step"] == "cuda-graph"
    assert result["canvases"][1] == [case.tokens[0], *case.rounds[0]["draft"]]
