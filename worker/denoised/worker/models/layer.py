"""One transformer layer: its norms, attention, and a dense or mixture-of-experts MLP.

Activations are [rows, hidden]. A layer leaves its last residual addition to the next norm, which
fuses the two, so layers pass on a pair: the residual `x` and the `delta` still to be added.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.worker.kernels.autotune import mark_for_tuning
from denoised.worker.kernels.batch import Batch, Heads
from denoised.worker.kernels.interface import FusedLayer, Kernels
from denoised.worker.kernels.reference.fused import Blend, FusedExperts, Input, exact
from denoised.worker.kernels.reference.rowwise import Activation, FusedGateLinear, Linear
from denoised.worker.models.architecture import LayerShape, Mixture
from denoised.worker.models.weights import Weights, load_experts, load_linear

ALL_ROWS = slice(None)
Delta = Tensor | Blend | None  # a `Blend` is how a DiffusionGemma layer ends


class Norm:
    """RMS norm."""

    def __init__(self, weights: Weights, name: str) -> None:
        self.weight = weights.take(f"{name}.weight", weights.network.hidden_size)
        self._kernels, self._eps = weights.kernels, weights.network.eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.norm(x, self.weight, self._eps)

    def add_and_norm(self, x: Tensor, delta: Delta) -> tuple[Tensor, Tensor]:
        """Return `x + delta` and its norm."""
        if delta is None:
            return x, self(x)
        if isinstance(delta, Blend):
            return self._kernels.blend_norm(x, delta, self.weight, self._eps)
        return self._kernels.add_norm(x, delta, self.weight, self._eps)

    def add_for_layer(self, x: Tensor, delta: Delta, fp8: bool) -> tuple[Tensor, Input]:
        """`add_and_norm`, which with `fp8` may also quantize the norm for the layer after it."""
        if delta is None or not fp8:
            return self.add_and_norm(x, delta)
        kernels = self._kernels
        run = kernels.fp8_blend_norm if isinstance(delta, Blend) else kernels.fp8_add_norm
        return run(x, delta, self.weight, self._eps)


class Attention:
    """Self-attention, with its projections. A rank holds only its own heads."""

    def __init__(self, weights: Weights, name: str, shape: LayerShape, frequencies: Tensor) -> None:
        network, size = weights.network, shape.head_size
        queries, keys = shape.heads * size, shape.key_heads * size
        own_queries, own_keys = weights.partition.heads(shape)
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys}
        rows = [_dimensions(own_queries, size), _dimensions(own_keys, size, queries)]
        if not shape.values_from_keys:
            parts[f"{name}.v_proj"] = keys
            rows.append(_dimensions(own_keys, size, queries + keys))
        if network.fused_qkv:
            parts = {f"{name}.qkv_proj": sum(parts.values())}
        self._qkv = load_linear(weights, parts, network.hidden_size, network.qkv_bias, rows=rows)
        output = {f"{name}.o_proj": network.hidden_size}
        self._output = load_linear(weights, output, queries, network.output_bias, columns=rows[0])
        self._all_reduce = weights.partition.all_reduce
        self.linears = self._qkv.linear, self._output.linear
        self._attend, self._dtype = weights.kernels.attend, weights.dtype
        self._allocate_cache = weights.kernels.backend("attend").allocate_cache
        self.heads = Heads(
            len(own_queries),
            len(own_keys),
            size,
            scale=1.0 if network.gemma else size**-0.5,
            frequencies=frequencies,
            eps=network.eps,
            query_norm=weights.take(f"{name}.q_norm.weight", size) if network.qk_norm else None,
            key_norm=weights.take(f"{name}.k_norm.weight", size) if network.qk_norm else None,
            window=shape.window,
            value_norm=network.gemma,
            values_from_keys=shape.values_from_keys,
            amplitude=shape.rotary.amplitude,
        )
        self.query_scaling, self.takes_fp8 = network.query_scaling, self._qkv.takes_fp8
        mark_for_tuning(self._attend, self.heads)

    def __call__(self, x: Input, cache: Tensor, batch: Batch, rows: Tensor | slice) -> Tensor:
        """Store every row's key and value, and return the output at `rows` only."""
        qkv = self._qkv(x, batch.adapters)
        if scaling := self.query_scaling:
            if scaling not in batch.shared:
                batch.shared[scaling] = scaling.at(batch.positions)[:, None]
            qkv[:, : self.heads.queries * self.heads.size].mul_(batch.shared[scaling])
        attended = self._attend(qkv, self.heads, cache, batch)
        return self._all_reduce(self._output(attended[rows], batch.adapters_at(rows)))

    def allocate_cache(self, slots: int, device: torch.device) -> Tensor:
        return self._allocate_cache(slots, self.heads, device, self._dtype)


def _dimensions(heads: range, size: int, first: int = 0) -> range:
    return range(first + heads.start * size, first + heads.stop * size)


class Mlp:
    """A gated MLP, with the gate and up projections fused.

    Unless it is `whole`, a rank holds some of its columns, and the caller sums the ranks' outputs.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        width: int,
        activation: Activation = "silu",
        *,
        whole: bool = False,
    ) -> None:
        hidden = weights.network.hidden_size
        own = range(width) if whole else weights.partition.columns(width)
        parts = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._gate_up = load_linear(weights, parts, hidden, rows=[own, _dimensions(own, 1, width)])
        self._down = load_linear(weights, {f"{name}.down_proj": hidden}, width, columns=own)
        first = self._gate_up.linear
        self._gate: Callable[[Tensor, Activation], Input] = weights.kernels.gate
        self._fused: FusedGateLinear | None = None
        # The layer's gate is the tuned one's code, so it must not run if that has failed its test.
        if isinstance(first, FusedGateLinear) and "gate" in weights.kernels.tuned:
            self._fused, self._gate = first, first.gate
            mark_for_tuning(first, activation)
        elif self._down.takes_fp8:
            self._gate = weights.kernels.fp8_gate
        self._activation: Activation = activation
        self.linears, self.takes_fp8 = (first, self._down.linear), self._gate_up.takes_fp8

    def __call__(self, x: Input, adapters: Tensor | None) -> Tensor:
        if adapters is None and self._fused:
            return self._down(self._fused.gated(exact(x), self._activation), None)
        return self._down(self._gate(self._gate_up(x, adapters), self._activation), adapters)


class RoutedMlp:
    """A mixture of experts, with its router and any shared expert. Ranks' outputs are summed."""

    def __init__(self, weights: Weights, name: str, mixture: Mixture) -> None:
        hidden, count = weights.network.hidden_size, mixture.experts
        self._mixture, self._route = mixture, weights.kernels.route
        self._router = weights.take(f"{name}.gate.weight", count, hidden, dtype=torch.float32)
        self._bias = None
        if mixture.scoring == "sigmoid":
            self._bias = weights.take(f"{name}.gate.expert_bias", count, dtype=torch.float32)
        self._experts = load_experts(weights, f"{name}.experts", mixture, "silu")
        self._shared = None
        if mixture.shared_width:
            self._shared = Mlp(weights, f"{name}.shared_experts", mixture.shared_width)
        self.takes_fp8 = isinstance(self._experts, FusedExperts) and self._experts.takes_fp8

    def __call__(self, x: Input, adapters: Tensor | None) -> Tensor:
        output = self._routed(x)
        return output if self._shared is None else output + self._shared(x, adapters)

    def _routed(self, x: Input) -> Tensor:
        logits, mixture = F.linear(exact(x).float(), self._router), self._mixture
        if self._bias is None:
            routes = self._route(logits, mixture.chosen, mixture.renormalise, None)
        else:
            routes = route_sigmoid(logits, self._bias, mixture)
        if isinstance(self._experts, FusedExperts):
            return self._experts(x, *routes)
        return self._experts(exact(x), *routes)


def route_sigmoid(logits: Tensor, bias: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Choose experts by sigmoid scores, among those open to each row. Returns what `route` does.

    `logits` is [rows, experts]. `bias`, [experts], affects the choice but not the weights.
    """
    scores = logits.sigmoid()
    if mixture.capacity is None:
        candidates = _in_best_groups(scores + bias, mixture)
    else:
        candidates = _open_in_window(scores + bias, mixture.window, mixture.capacity)
    chosen = candidates.topk(mixture.chosen, sorted=False).indices
    shares = scores.gather(1, chosen)
    if mixture.chosen > 1:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return chosen, shares * mixture.scale


def _in_best_groups(ranks: Tensor, mixture: Mixture) -> Tensor:
    """Set the ranks, [rows, experts], to -inf outside each row's best groups."""
    grouped = ranks.view(len(ranks), mixture.groups, -1)
    best = _keep_best(grouped.topk(2, sorted=False).values.sum(2), mixture.chosen_groups)
    return (grouped + best[:, :, None]).flatten(1)


def _open_in_window(ranks: Tensor, window: int, capacity: int) -> Tensor:
    """Set the ranks to -inf outside the `capacity` experts that rank highest in each window.

    Every sequence feeds whole windows, so they lie end to end from row 0. A CUDA graph's padding
    follows in windows of its own, and only the last of those can be short.
    """
    rows, experts = ranks.shape
    windows = F.pad(ranks, (0, 0, 0, -rows % window), value=-torch.inf).view(-1, window, experts)
    return (windows + _keep_best(windows.amax(1), capacity)[:, None]).flatten(0, 1)[:rows]


def _keep_best(scores: Tensor, count: int) -> Tensor:
    """0 at each row's `count` highest scores, and -inf at the others."""
    kept = scores.topk(count, sorted=False).indices
    return torch.full_like(scores, -torch.inf).scatter_(1, kept, 0)


class Layer:
    """A Llama layer, with a norm before attention and before the MLP."""

    def __init__(self, weights: Weights, index: int, frequencies: Tensor) -> None:
        name, shape = f"model.layers.{index}", weights.network.layers[index]
        self._attention_norm = Norm(weights, f"{name}.input_layernorm")
        self.attention = Attention(weights, f"{name}.self_attn", shape, frequencies)
        self._mlp_norm = Norm(weights, f"{name}.post_attention_layernorm")
        self._mlp = (
            Mlp(weights, f"{name}.mlp", shape.width)
            if shape.mixture is None
            else RoutedMlp(weights, f"{name}.mlp", shape.mixture)
        )
        self._routes_by_window = shape.mixture is not None and shape.mixture.window > 1
        norms = self._attention_norm.weight, self._mlp_norm.weight
        linears = self.attention.linears + (self._mlp.linears if isinstance(self._mlp, Mlp) else ())
        self._all_reduce = weights.partition.all_reduce
        alone = weights.partition.size == 1  # the fused call has no all-reduce
        self.fused = fuse(weights.kernels, self.attention.heads, norms, linears) if alone else None

    def __call__(
        self, x: Tensor, delta: Delta, cache: Tensor, batch: Batch, rows: Tensor | slice
    ) -> tuple[Tensor, Tensor | None]:
        """Run the layer on `x + delta`. The output is the sum of the results, at `rows` only."""
        if self.fused and rows is ALL_ROWS and self._can_fuse(batch):
            assert not isinstance(delta, Blend)
            x, delta = self.fused(x, delta, cache, batch)
            return x, delta if self.fused.has_mlp else self._mlp(delta, None)
        x, normed = self._attention_norm.add_for_layer(x, delta, self.attention.takes_fp8)
        kept: Tensor | slice = ALL_ROWS
        if self._routes_by_window:  # a row's experts depend on the other rows of its window
            rows, kept = ALL_ROWS, rows
        attended = self.attention(normed, cache, batch, rows)
        x, normed = self._mlp_norm.add_for_layer(x[rows], attended, self._mlp.takes_fp8)
        output = self._all_reduce(self._mlp(normed, batch.adapters_at(rows)))
        return (x, output) if kept is ALL_ROWS else (x[kept], output[kept])

    def reduced_rows(self, rows: int, wanted: int) -> tuple[int, int]:
        """The rows of each all-reduce, in a call on `rows` rows that returns `wanted` of them."""
        return (rows, rows) if self._routes_by_window else (wanted, wanted)

    def _can_fuse(self, batch: Batch) -> bool:
        """The fused call has neither LoRA nor a scale for each query."""
        scaling = self.attention.query_scaling
        scaled = scaling and max(each.keys for each in batch.segments) > scaling.original_context
        return batch.adapters is None and not scaled


def fuse(
    kernels: Kernels, heads: Heads, norms: Sequence[Tensor], linears: Sequence[Linear]
) -> FusedLayer | None:
    """Build the layer as one call, if the attention backend can."""
    fuse_layer = kernels.backend("attend").fuse_layer
    return None if fuse_layer is None else fuse_layer(heads, norms, linears)
