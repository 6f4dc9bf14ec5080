"""Masked LMs such as ModernBERT, which transformers runs for us."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from denoised.worker.errors import LoadError
from denoised.worker.kernels.batch import Batch
from denoised.worker.kernels.set import Kernels


class Encoder:
    logit_cap = None
    conditioning = None
    slot_bytes = 0  # it has no cache

    def __init__(
        self, path: Path, kernels: Kernels, device: torch.device, dtype: torch.dtype
    ) -> None:
        model = self._model = _load(path, dtype).to(device)
        self.vocab_size: int = model.config.vocab_size
        self.context_length = _context_length(model)
        self._rows: Tensor | None = None
        model.base_model.register_forward_hook(self._keep_rows)
        for module in model.modules():
            if type(module) is nn.Linear:
                # The weight stays too: some models read it instead of calling the layer.
                vars(module)["forward"] = kernels.linear(module.weight, module.bias)

    def allocate(self, slots: int) -> None:
        """There is nothing to keep between passes."""

    def logits(self, batch: Batch, rows: Tensor) -> Tensor:
        """Sequences of one length share a call, so that none is padded."""
        by_length = defaultdict(list)
        for segment in batch.segments:
            by_length[segment.keys].append(torch.arange(segment.rows.start, segment.rows.stop))
        logits = torch.empty(len(rows), self.vocab_size, device=rows.device)
        for group in by_length.values():
            members = torch.stack(group).to(rows.device)
            wanted = torch.isin(rows, members)
            self._rows = torch.searchsorted(members.flatten(), rows[wanted])
            logits[wanted] = self._model(input_ids=batch.tokens[members]).logits[0].float()
        return logits

    def _keep_rows(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        """Hand the head only the rows that can be decided."""
        output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[None, self._rows]
        return output


def _load(path: Path, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForMaskedLM  # slow to import, and only needed here

    try:
        model, report = AutoModelForMaskedLM.from_pretrained(
            path,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise LoadError(f"transformers cannot load this as a masked LM: {cause}") from error
    if missing := sorted(report["missing_keys"]):
        raise LoadError(f"The checkpoint lacks the tensor {missing[0]}.")
    return model.eval().requires_grad_(False)


def _context_length(model: Any) -> int:
    # RoBERTa and its kin number positions from just after the padding id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return int(model.config.max_position_embeddings - (0 if padding is None else padding + 1))
