"""The input of one forward pass: all the sequences' rows end to end, as arrays on the host."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from denoised.worker.config.params import ResolvedParams
from denoised.worker.kernels.batch import DRAFTING, PAGE, ImageRows, Segment, adapter_key, tiles_of
from denoised.worker.sampling.metadata import CHUNK_LOGITS, SamplingMetadata, SamplingRequest
from denoised.worker.sampling.step import Span, StepInput

# The fields of `ForwardBatch.per_row`. `Batch` in `kernels/batch.py` says what each holds.
ROW_FIELDS = ("tokens", "positions", "slots", "ends", "anchors", "roles", "memories", "adapters")


class ScheduledSequence(Protocol):
    """The part of a `Sequence` that a batch is built from. The profile run has dummies."""

    step_input: StepInput | None
    params: ResolvedParams
    page_tables: list[list[int]]
    window_table: list[int]
    batch_slot: int | None


@dataclass
class ForwardBatch:
    """Plain data, with no tensor and no reference to a job, so it can go to another process."""

    per_row: NDArray[np.int64]  # [len(ROW_FIELDS), rows]
    pages: NDArray[np.int64]  # [pages]: the segments' page tables, end to end
    segments: list[Segment]
    store: bool  # write the keys and values to the pages
    sequences: int = 1
    has_adapters: bool = False
    drafter: bool = False  # it is for the model's drafter, and not for the model
    sampling: SamplingMetadata | None = None  # None if the batch only prefills
    # DiffusionGemma: for each row of the logits, the row of the self-conditioning buffer to fill.
    conditioning_rows: NDArray[np.int64] | None = None
    window_slots: NDArray[np.int64] | None = None  # [rows]: `slots` for sliding layers
    images: Sequence[ImageRows] = ()

    def __post_init__(self) -> None:
        self.rows: int = self.per_row.shape[1]

    def model_arrays(self) -> dict[str, NDArray[Any]]:
        """What the model reads. `pages` is last, as only its size does not follow from `rows`."""
        arrays = {"per_row": self.per_row, "tiles": self._tiles(self.segments)}
        if self.window_slots is not None:
            arrays["window_slots"] = self.window_slots
            arrays["window_tiles"] = self._tiles(self.window_segments)
        return arrays | {"pages": self.pages}

    def sampling_arrays(self) -> dict[str, NDArray[Any]]:
        """What the head, the sampler and self-conditioning read."""
        assert self.sampling is not None
        if self.conditioning_rows is None:
            return self.sampling.arrays
        return self.sampling.arrays | {"conditioning_rows": self.conditioning_rows}

    @cached_property
    def window_segments(self) -> list[Segment]:
        """The segments with the page tables of the sliding layers."""
        return [replace(s, first_page=s.first_page + s.window_offset) for s in self.segments]

    def _tiles(self, segments: list[Segment]) -> NDArray[np.int64]:
        tiles, used = np.zeros(1 + 3 * self.rows, np.int64), tiles_of(segments)
        tiles[: len(used)] = used
        return tiles

    def padded(self, rows: int, adapter: int = 0) -> "ForwardBatch":
        """Add padding rows at the end, which write and read only the first slot of page 0."""
        if rows == self.rows:
            return self
        per_row = np.zeros((len(ROW_FIELDS), rows), np.int64)
        per_row[ROW_FIELDS.index("ends")] = 1
        per_row[:, : self.rows] = self.per_row
        padding = Segment(
            slice(self.rows, rows),
            keys=1,
            first_page=len(self.pages),
            pattern="full",
            whole=False,
            adapter=adapter,
        )
        slots = self.window_slots
        return replace(
            self,
            window_slots=None if slots is None else np.pad(slots, (0, rows - self.rows)),
            per_row=per_row,
            pages=np.append(self.pages, 0),
            segments=[*self.segments, padding],
            store=True,
            has_adapters=self.has_adapters or adapter > 0,
        )


def build_batch(
    seqs: Iterable[ScheduledSequence], vocab_size: int, chunk_logits: int = CHUNK_LOGITS
) -> ForwardBatch:
    """Join the sequences' step inputs into one batch.

    It works in plain lists: the GPU waits for this, and at these sizes a numpy call costs more.
    """
    fields: list[list[int]] = [[], [], [], [], [], [], [], []]  # ROW_FIELDS
    pages: list[int] = []
    segments: list[Segment] = []
    requests: list[SamplingRequest] = []
    conditioning_rows: list[int] = []
    window_slots: list[int] = []
    images: list[ImageRows] = []
    row = count = 0
    store = has_adapters = drafter = False
    for seq in seqs:
        step_input, params, adapter = seq.step_input, seq.params, 0
        assert step_input is not None
        count += 1
        # Under classifier-free guidance, the second span is the first one without its prompt.
        unconditional_offset = (
            len(step_input.spans[0].tokens) if step_input.spans[-1].sequence else 0
        )
        for candidates in step_input.candidates:
            requests.append(SamplingRequest(candidates, params, row, unconditional_offset))
        drafter = step_input.drafts_with == "drafter"  # the scheduler never mixes the two
        if params.adapter_id and not drafter:
            adapter, has_adapters = adapter_key(params.adapter_id), True
        if step_input.drafts_with == "adapter":
            adapter, has_adapters = adapter + DRAFTING, True
        for span in step_input.spans:
            rows, table = slice(row, row + len(span.tokens)), seq.page_tables[span.sequence]
            _append_rows(fields, span, table, seq, adapter)
            whole = span.start == 0 and span.ends[-1] == span.stop
            pattern = _attention_pattern(span)
            place = span.start, len(table) if seq.window_table else 0
            segments.append(
                Segment(rows, span.ends[-1], len(pages), pattern, whole, adapter, *place)
            )
            pages += table
            if seq.window_table:
                pages += seq.window_table
                window_slots += _kv_slots(span, seq.window_table)
            for image in span.images:
                images.append(ImageRows(row + image.start - span.start, image, adapter))
            store |= span.keep or not whole
            if span.canvas:
                conditioning_rows += _conditioning_rows(span, seq)
            row = rows.stop
    return ForwardBatch(
        per_row=np.array(fields, np.int64),
        pages=np.array(pages, np.int64),
        segments=segments,
        store=store,
        sequences=count,
        has_adapters=has_adapters,
        drafter=drafter,
        sampling=SamplingMetadata(requests, vocab_size, chunk_logits) if requests else None,
        conditioning_rows=np.array(conditioning_rows, np.int64) if conditioning_rows else None,
        window_slots=np.array(window_slots, np.int64) if window_slots else None,
        images=images,
    )


def _append_rows(
    fields: list[list[int]], span: Span, table: list[int], seq: ScheduledSequence, adapter: int
) -> None:
    tokens, positions, slots, ends, anchors, roles, memories, adapters = fields
    own, size = range(span.start, span.stop), len(span.tokens)
    tokens += span.tokens
    if skipped := span.skipped:
        positions += [at + len(skipped) * (at >= skipped.start) for at in own]
    else:
        positions += own
    slots += _kv_slots(span, table)
    ends += span.ends
    anchors += [span.start] * size if span.canvas else span.anchors or own
    roles += [int(span.canvas)] * size
    memories += _conditioning_rows(span, seq) if span.conditioned else [0] * size
    adapters += [adapter + span.canvas] * size


def _kv_slots(span: Span, table: list[int]) -> list[int]:
    first, skipped = divmod(span.start, PAGE)
    slots: list[int] = []
    for page in table[first : -(-span.stop // PAGE)]:
        slots += range(page * PAGE, (page + 1) * PAGE)
    return slots[skipped : skipped + len(span.tokens)]


def _conditioning_rows(span: Span, seq: ScheduledSequence) -> range:
    """Each batch slot owns one block of the self-conditioning buffer, whose row 0 is all zeros."""
    assert seq.batch_slot is not None
    size = len(span.tokens)
    return range(1 + seq.batch_slot * size, 1 + (seq.batch_slot + 1) * size)


def _attention_pattern(span: Span) -> Literal["full", "causal", "mixed"]:
    if span.ends[0] == span.ends[-1]:
        return "full"
    return "causal" if list(span.ends) == list(range(span.start + 1, span.stop + 1)) else "mixed"
