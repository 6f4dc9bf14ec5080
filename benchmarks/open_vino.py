"""Timing OpenVINO, on static graphs of a dense workload's step.

OpenVINO has no diffusion pipeline, so the graphs are exported from the module below. They skip
all that our engine skips. They choose no tokens, and the cached one does not store its keys.
"""

import importlib
import logging
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.workloads import BLOCK, MASK, OUTPUT, PROMPT

LENGTH = PROMPT + OUTPUT
QUANTIZED_TYPES = ("int8", "int8 without attention", "8-bit weights", "4-bit weights")


class Step(torch.nn.Module):
    """The logits of `decided`, a slice of the rows. `stored` has each layer's keys and values."""

    def __init__(self, llama, positions, decided):
        super().__init__()
        self.network, self.head, self.decided = llama.model, llama.lm_head, decided
        self.cos, self.sin = self.network.rotary_emb(torch.zeros(1), positions[None])

    def forward(self, ids, *stored):
        x, new = self.network.embed_tokens(ids), []
        for index, layer in enumerate(self.network.layers):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            queries, keys, values = (
                each(normed).unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
                for each in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            queries, keys = self._rotate(queries), self._rotate(keys)
            if stored:
                new += keys, values
                keys, values = stored[2 * index : 2 * index + 2]
            if layer is self.network.layers[-1]:
                x, queries = x[:, self.decided], queries[:, :, self.decided]
            x = x + attention.o_proj(_attend(queries, keys, values).transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.head(self.network.norm(x)), *new

    def _rotate(self, x):
        first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
        return x * self.cos + torch.cat([-second, first], -1) * self.sin


def _attend(queries, keys, values):
    """Query heads that share keys are stacked, so that the keys need no copy."""
    stacked = queries.reshape(1, keys.shape[1], -1, queries.shape[3])
    return F.scaled_dot_product_attention(stacked, keys, values).reshape(queries.shape)


class OpenVino:
    """`packages` is a folder that holds openvino and nncf."""

    def __init__(self, packages, workload, prompt, cached_masks):
        sys.modules["openvino_telemetry"] = None  # both packages then send nothing
        sys.path.append(packages)
        self._ov, self._nncf = map(importlib.import_module, ("openvino", "nncf"))
        self._nncf.set_log_level(logging.ERROR)
        self._core, self._workload = self._ov.Core(), workload
        self.version = self._ov.__version__.partition("-")[0]
        ids, config = torch.tensor([prompt + [MASK] * OUTPUT]), workload.config
        shape = 1, config.num_key_value_heads, LENGTH, config.head_dim
        stored = [torch.randn(shape) for _ in range(2 * config.num_hidden_layers)]
        block = slice(PROMPT, PROMPT + BLOCK)
        self._steps = {  # by rows: the inputs, their positions, and the rows that are decided
            LENGTH: ((ids,), torch.arange(LENGTH), block),
            BLOCK: ((ids[:, block], *stored), torch.arange(LENGTH)[block], slice(cached_masks)),
        }

    @property
    def float_types(self):
        native = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return "float32", "16-bit weights", *["bfloat16"] * native

    def compile(self, kind, rows):
        """Returns a function that runs one step, and returns its logits and its time."""
        settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
        settings["ENABLE_HYPER_THREADING"] = True  # or it would leave some of the threads unused
        if kind == "float32":  # the default is bfloat16, where the CPU has it
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        path = self._convert("float32" if kind == "bfloat16" else kind, rows)
        request = self._core.compile_model(path, "CPU", settings).create_infer_request()
        for index, given in enumerate(self._steps[rows][0]):
            request.set_input_tensor(index, self._ov.Tensor(given.numpy()))

        def run():
            started = time.perf_counter()
            logits = request.infer(share_outputs=True)[0]
            return torch.from_numpy(logits[0]), time.perf_counter() - started

        return run

    def _convert(self, kind, rows):
        path = self._workload.folder / f"openvino {kind} {rows}.xml"
        if not path.exists():
            self._ov.save_model(self._build(kind, rows), path, kind == "16-bit weights")
        return path

    def _build(self, kind, rows):
        inputs, positions, decided = self._steps[rows]
        nncf = self._nncf
        if kind == "float32":
            step = Step(self._workload.peer(torch.float32), positions, decided)
            return self._ov.convert_model(torch.export.export(step.requires_grad_(False), inputs))
        model = self._core.read_model(self._convert("float32", rows))
        sample = nncf.Dataset([[each.numpy() for each in inputs]])  # the very input that is timed
        quantize = partial(nncf.quantize, model, sample, model_type=nncf.ModelType.TRANSFORMER)
        if kind == "int8":
            return quantize()
        if kind == "int8 without attention":  # and without the corrections that add operations
            plain = nncf.AdvancedQuantizationParameters(
                disable_bias_correction=True,
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1),
            )
            ignored = nncf.IgnoredScope(types=["ScaledDotProductAttention"])
            return quantize(ignored_scope=ignored, advanced_parameters=plain)
        if kind == "8-bit weights":
            return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
        if kind == "4-bit weights":
            mode = nncf.CompressWeightsMode.INT4_SYM
            return nncf.compress_weights(model, mode=mode, group_size=-1, all_layers=True)
        return model
