"""Masked LMs such as ModernBERT, which transformers runs for us."""

import inspect
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from denoised.worker.errors import LoadError, first_line
from denoised.worker.kernels.batch import Batch
from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.reference import rowwise
from denoised.worker.models.checkpoint import Source
from denoised.worker.models.lora import Adapter, AdapterSwitch
from denoised.worker.models.quiet import quiet_transformers
from denoised.worker.models.weights import LARGEST_COPY

# Heads for other pretraining tasks, and index tables that older versions saved.
_UNUSED = r"pooler|seq_relationship|sop_classifier|position_ids|token_type_ids"


class Encoder:
    """A masked LM, behind the interface of `Transformer`."""

    logit_cap = None
    conditioning = None
    window = vision = None
    slot_bytes = window_slot_bytes = 0  # it has no cache

    def __init__(
        self,
        path: Path,
        source: Source,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
        adapters: Sequence[Adapter],
    ) -> None:
        with quiet_transformers():
            model = self._model = _load(path, source, device, dtype)
            _tune_linears(model, kernels)
        self._adapters = AdapterSwitch(model, adapters, device, dtype)
        self.vocab_size: int = model.config.vocab_size
        self.context_length = int(model.config.max_position_embeddings - _first_position(model))
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._rows: Tensor | None = None
        model.base_model.register_forward_hook(self._keep_rows)

    def allocate(self, slots: int, window_slots: int | None = None) -> None:
        """Do nothing, since there is no KV cache."""

    def logits(self, batch: Batch, rows: Tensor) -> Tensor:
        """The float32 logits, [len(rows), vocabulary], at the given indices of the batch's rows.

        Sequences of the same length and adapter share a call, so that none is padded.
        """
        groups, positions = defaultdict(list), batch.positions.tolist()
        for segment in batch.segments:
            own = torch.arange(segment.rows.start, segment.rows.stop)
            skips = positions[segment.rows.stop - 1] >= segment.keys  # under `suffix_window`
            groups[segment.keys, segment.adapter, skips].append(own)
        logits = torch.empty(len(rows), self.vocab_size, device=rows.device)
        for (_, adapter, skips), group in groups.items():
            self._adapters.choose(adapter)
            members = torch.stack(group).to(rows.device)
            wanted = torch.isin(rows, members)
            self._rows = torch.searchsorted(members.flatten(), rows[wanted])
            inputs = {"input_ids": batch.tokens[members]}
            if skips and self._takes_positions:
                inputs["position_ids"] = batch.positions[members] + _first_position(self._model)
                # With no mask, transformers takes a jump in positions for a new sequence.
                inputs["attention_mask"] = torch.ones_like(members)
            logits[wanted] = self._model(**inputs).logits[0].float()
        return logits

    def _keep_rows(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        """A forward hook that passes only the wanted rows on to the head."""
        output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[None, self._rows]
        return output


def _load(path: Path, source: Source, device: torch.device, dtype: torch.dtype) -> Any:
    import transformers  # slow to import, and only needed here

    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        kind: Any = transformers.MODEL_FOR_MASKED_LM_MAPPING[type(config)]
        model, report = kind.from_pretrained(
            None,
            config=config,
            # Our own copies: views of the file would stay resident beside the packed weights.
            state_dict={name: _copy(source.read(name), device, dtype) for name in source.shapes},
            dtype=dtype,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a bad config value can fail anywhere in a model's constructor
        cause = first_line(error)
        raise LoadError(f"transformers cannot load this as a masked LM: {cause}") from error
    _check_report(report)
    return model.to(device).eval().requires_grad_(False)


def _copy(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


def _check_report(report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise LoadError(f"The checkpoint lacks the tensor {missing[0]}.")
    if misshapen := sorted(report["mismatched_keys"]):
        name, found, implied = misshapen[0]
        raise LoadError(
            f"The tensor {name} has shape {tuple(found)}; config.json implies {tuple(implied)}."
        )
    if extra := sorted(name for name in report["unexpected_keys"] if not re.search(_UNUSED, name)):
        raise LoadError(f"The checkpoint has the tensor {extra[0]}, which nothing uses.")


def _tune_linears(model: Any, kernels: Kernels) -> None:
    """Replace each linear layer with the chosen kernel's, and keep only one copy of its weight."""
    table = model.get_input_embeddings().weight
    copy_is_small = table.numel() <= LARGEST_COPY * model.num_parameters()
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear]
    weights = {layer: layer.weight for layer in layers}
    for layer in layers:
        vars(layer)["forward"] = rowwise.linear(weights[layer], layer.bias)
        layer.weight = _placeholder(weights[layer])
    # A few models read a weight instead of calling its layer. The NaN shows which,
    # and they keep the reference kernel.
    reads_weights = model(input_ids=table.new_zeros(1, 8, dtype=torch.long)).logits.isnan().any()
    if reads_weights and kernels.backend("linear").quantizes:
        raise LoadError(
            f"--quantize does not apply to {type(model).__name__}, "
            "which reads its layers' weights directly."
        )
    head = model.get_output_embeddings() if kernels.backend("linear").quantizes else None
    for layer in layers:
        if reads_weights:
            layer.weight = weights[layer]
        elif layer is head or (weights[layer] is table and not copy_is_small):
            vars(layer)["forward"] = kernels.tied_linear(weights.pop(layer), layer.bias)
        else:
            vars(layer)["forward"] = kernels.linear(weights.pop(layer), layer.bias)


def _placeholder(weight: Tensor) -> nn.Parameter:
    """A parameter of the weight's shape, dtype and device that is all NaN and takes no memory."""
    return nn.Parameter(weight.new_full((), torch.nan).expand_as(weight), requires_grad=False)


def _first_position(model: Any) -> int:
    # RoBERTa and its kin number positions from just after the padding id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1
