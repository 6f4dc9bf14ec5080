"""Checks what a plugin's strategy asks of a pass, before it joins other jobs' rows.

On the device, an index out of range would stop the engine, or read another job's data.
"""

from collections.abc import Sequence

from denoised.worker.config.card import ModelCard
from denoised.worker.config.params import ResolvedParams
from denoised.worker.errors import JobError
from denoised.worker.sampling.step import Candidates, Span, StepInput
from denoised.worker.strategies.base import Strategy


def is_from_plugin(strategy: Strategy) -> bool:
    """The built-in strategies are checked by the tests, which spares every step the time."""
    return not type(strategy).__module__.startswith("denoised.worker.")


def check_step_input(step_input: StepInput, params: ResolvedParams, card: ModelCard) -> None:
    """Raises JobError."""
    spans, context = step_input.spans, card.context_for(params.cfg_scale)
    _require(bool(spans), "no spans")
    _require(step_input.rows == sum(len(span.tokens) for span in spans), "a stale count of rows")
    _require_within("StepInput.reach", [step_input.reach], 1, context)
    _require(
        step_input.drafts_with != "drafter" or card.drafter is not None,
        "a pass for a drafter, and none is loaded",
    )
    for span in spans:
        _require_within("Span.sequence", [span.sequence], 0, int(bool(params.cfg_scale)))
        _check_span(span, step_input.reach, card)
    # Under classifier-free guidance, each row is read again, one span further on.
    rows = step_input.rows - (len(spans[0].tokens) if spans[-1].sequence else 0)
    for candidates in step_input.candidates:
        _check_candidates(candidates, rows, card)
    if card.decoding.traits.random_canvas:
        # Each job has one block of the self-conditioning buffer, which its logits fill.
        sizes = [len(span.tokens) for span in spans if span.canvas]
        _require(
            (sizes, step_input.logit_rows) in (([], 0), ([card.block_size], card.block_size)),
            "a canvas Span and Candidates that are not both one whole block",
        )


def _check_candidates(candidates: Candidates, rows: int, card: ModelCard) -> None:
    count = len(candidates.rows)
    _require(0 < count == len(candidates.positions), "Candidates without one row per position")
    _require_within("Candidates.rows", candidates.rows, 0, rows - 1)
    if controls := candidates.controls:
        _require(len(controls.pinned) <= count, "more Controls.pinned than positions")
        _require_within("Controls.pinned", controls.pinned, 0, card.vocab_size - 1)
        _require_within("Controls.given", controls.given, 0, card.vocab_size - 1)


def _check_span(span: Span, reach: int, card: ModelCard) -> None:
    size = len(span.tokens)
    _require(0 < size == len(span.ends), "a Span without one end per token")
    _require(len(span.anchors) in (0, size), "a Span without one anchor per token")
    _require(
        card.decoding.traits.random_canvas or not span.canvas,
        "a canvas Span, without the trait random_canvas",
    )
    _require(span.canvas or not span.conditioned, "a conditioned Span that is not a canvas")
    _require_within("Span.tokens", span.tokens, 0, card.vocab_size - 1)
    _require_within("Span.start", [span.start], 0, reach - size)
    _require_within("Span.ends", span.ends[-1:], 1, reach)
    _require_within("Span.ends", span.ends, 1, span.ends[-1])
    _require_within("Span.anchors", span.anchors, 0, reach - 1)
    _require(span.stop + len(span.skipped) <= card.context_length, "a Span past the context")


def _require_within(name: str, values: Sequence[int], least: int, most: int) -> None:
    if len(values):
        for value in (min(values), max(values)):
            _require(least <= value <= most, f"{value} in {name}, outside {least} to {most}")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise JobError("internal", f"The job's strategy gave {fault}.")
