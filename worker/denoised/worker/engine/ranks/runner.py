"""Rank 0's runner, which has every rank run each pass and hold its part of the KV pool."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from denoised.worker.engine.forward_batch import ForwardBatch
from denoised.worker.engine.model_runner import ModelRunner
from denoised.worker.engine.ranks.leader import Leader
from denoised.worker.engine.ranks.messages import Allocate, Forward, MeasurePool
from denoised.worker.models.transformer import Transformer
from denoised.worker.sampling.sampler import Sampler


class GroupRunner(ModelRunner):
    """If any rank runs out of memory, it raises as if this one had, with all ranks in step."""

    model: Transformer

    def __init__(
        self, model: Transformer, sampler: Sampler, device: torch.device, leader: Leader
    ) -> None:
        super().__init__(model, sampler, device)
        self.leader = leader

    def forward(
        self, batch: ForwardBatch, arrays: dict[str, NDArray[Any]]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if batch.drafter:  # rank 0 holds all of it
            return super().forward(batch, arrays)
        leader, model, rows = self.leader, self.model, arrays["rows"]
        sizes = model.reductions(batch.rows, len(rows))
        with leader.in_step():
            leader.send(Forward(replace(batch, sampling=None, images=()), rows))
            work = partial(super().forward, batch, arrays)
            result = leader.group.run_pass(work, sizes, model.dtype)
            # On a GPU a follower answers once it has launched its kernels, so this is no wait for
            # the device. It must come before sampling, which changes the self-conditioning.
            had_memory = leader.answers()
        _require_memory([result is not None, *had_memory])
        assert result is not None
        return result

    def allocate(self, *sizes: int) -> None:
        with self.leader.in_step():
            self.leader.send(Allocate(sizes))
            had_memory = self.leader.answers()
        _require_memory([True, *had_memory])
        super().allocate(*sizes)

    def pool_bytes(self, share: float | None, step_bytes: int) -> int:
        """The least that any rank can spare. No rank needs more for a page than rank 0."""
        with self.leader.in_step():
            self.leader.send(MeasurePool(share, step_bytes))
            others: list[int] = self.leader.answers()
        own = super().pool_bytes(share, step_bytes) // self.leader.group.sharers
        return min([own, *others])


def _require_memory(had_memory: list[bool]) -> None:
    if not all(had_memory):
        raise torch.OutOfMemoryError(f"Rank {had_memory.index(False)} ran out of memory")
