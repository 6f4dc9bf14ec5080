"""One forward pass for a list of jobs, from their feeds to their decisions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from denoised.worker.decoding.ballot import Ballot
from denoised.worker.decoding.decide import Decider, read_decisions
from denoised.worker.decoding.strategy import Decision
from denoised.worker.engine.layout import PER_ROW, Layout, Member, lay_out
from denoised.worker.kernels.batch import Batch
from denoised.worker.models.load import Model


class Runner:
    def __init__(self, model: Model, decider: Decider, device: torch.device) -> None:
        self.model, self.decider, self.device = model, decider, device

    @torch.inference_mode()
    def run(self, jobs: Sequence[Member]) -> list[Decision | None]:
        """One decision for each choice of each job, in order."""
        layout = lay_out(jobs)
        # Triton launches on the calling thread's current GPU, wherever its tensors are.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            if not layout.entries:  # only prefills: nothing to decide, but the pass must finish
                self.forward(layout, {"rows": np.zeros(1, np.int64)})[0][0, :1].cpu()
                return []
            ballot = Ballot(layout.entries, self.model.vocab_size)
            return read_decisions(self.launch(layout, ballot), ballot)

    def launch(self, layout: Layout, ballot: Ballot) -> Tensor:
        """Queue all of a step's work on the device, without waiting for any of it."""
        remembered = {"remembered": np.array(layout.remembered)} if layout.remembered else {}
        logits, inputs = self.forward(layout, ballot.arrays | remembered)
        verdicts, distribution = self.decider.decide(logits, ballot, inputs)
        if self.model.conditioning is not None:
            self.model.conditioning.remember(distribution.probabilities(), inputs["remembered"])
        return verdicts

    def forward(
        self, layout: Layout, arrays: dict[str, NDArray[Any]]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits at `arrays["rows"]`, and the arrays on the device."""
        arrays = layout.arrays | arrays
        inputs = {
            name: torch.from_numpy(np.ascontiguousarray(array)).to(self.device)
            for name, array in arrays.items()
        }
        return self.model.logits(batch_of(layout, inputs), inputs["rows"]), inputs


def batch_of(layout: Layout, inputs: dict[str, Tensor]) -> Batch:
    tensors: dict[str, Any] = dict(zip(PER_ROW, inputs["per_row"], strict=True))
    tensors |= {"tiles": inputs["tiles"], "pages": inputs["pages"]}
    return Batch(**tensors, segments=layout.segments, store=layout.store)
