"""The one transformer that serves every decoder family."""

import torch
from torch import Tensor

from denoised.worker.errors import LoadError
from denoised.worker.kernels.batch import PAGE, Batch
from denoised.worker.kernels.reference.fp8 import FP8, quantize
from denoised.worker.kernels.reference.rowwise import Linear
from denoised.worker.kernels.self_test import TOLERANCE, Inputs, relative_error
from denoised.worker.models.embedding_products import narrow_head
from denoised.worker.models.gemma import GemmaLayer, SelfConditioning
from denoised.worker.models.int4 import is_int4
from denoised.worker.models.layer import ALL_ROWS, Delta, Layer, Norm
from denoised.worker.models.lora import LowRank, Projection
from denoised.worker.models.self_test import check_fused
from denoised.worker.models.vision import Vision
from denoised.worker.models.weights import (
    FP8_MULTIPLE,
    LARGEST_COPY,
    Piece,
    Weights,
    build_layer,
    build_linear,
    read_stored,
)


class LayerStack:
    """A network's layers and their KV cache, or one rank's part of them.

    Call `allocate` before the first forward pass.
    """

    def __init__(self, weights: Weights) -> None:
        network = weights.network
        self._device, self.dtype = weights.device, weights.dtype
        self.hidden_size, self._all_reduce = network.hidden_size, weights.partition.all_reduce
        self.window = max(shape.window or 0 for shape in network.layers) or None  # the widest
        rotaries = {shape.rotary for shape in network.layers}
        frequencies = {rotary: rotary.frequencies().to(self._device) for rotary in rotaries}
        kind = GemmaLayer if network.gemma else Layer
        self._layers = [
            kind(weights, index, frequencies[shape.rotary])
            for index, shape in enumerate(network.layers)
        ]
        self._caches: list[Tensor] = []
        check_fused([layer for layer in self._layers if isinstance(layer, Layer)], weights)

    @property
    def slot_bytes(self) -> int:
        """The bytes that one position takes in the KV cache, over all layers."""
        return sum(
            layer.attention.allocate_cache(1, torch.device("meta")).nbytes for layer in self._layers
        )

    @property
    def window_slot_bytes(self) -> int:
        """The part of `slot_bytes` that is in sliding layers."""
        sliding = [layer.attention for layer in self._layers if layer.attention.heads.window]
        return sum(each.allocate_cache(1, torch.device("meta")).nbytes for each in sliding)

    def allocate(self, slots: int, window_slots: int | None = None) -> None:
        """Allocate a KV cache for this many positions, in place of any earlier one.

        Sliding layers get `window_slots` positions, if that is given.
        """
        self._caches = []  # free the old cache before allocating the new one
        for layer in self._layers:
            size = (layer.attention.heads.window and window_slots) or slots
            self._caches.append(layer.attention.allocate_cache(size, self._device))

    def run_layers(
        self,
        x: Tensor,
        batch: Batch,
        rows: Tensor | slice,
        outputs: dict[int, Tensor] | None = None,
    ) -> tuple[Tensor, Delta]:
        """Run the layers on `x`, [rows, hidden]. Ranks other than 0 give zeros, and get rank 0's.

        The output is the sum of the results. The last layer computes it at `rows` alone. Each
        layer whose index is a key of `outputs` leaves its own output there.
        """
        # The residual stream, and a layer's output yet to be added.
        delta: Delta = None
        x = self._all_reduce(x)
        for index, (layer, cache) in enumerate(zip(self._layers, self._caches, strict=True)):
            own = batch.sliding if batch.sliding and layer.attention.heads.window else batch
            x, delta = layer(x, delta, cache, own, rows if layer is self._layers[-1] else ALL_ROWS)
            if outputs and index in outputs:
                assert isinstance(delta, Tensor)  # as no drafter is for DiffusionGemma
                outputs[index] = x + delta
        return x, delta

    def reductions(self, rows: int, wanted: int) -> list[int]:
        """The size of each all-reduce of `run_layers`, on `rows` rows of which some are wanted."""
        *earlier, last = self._layers
        counts = [rows, *(count for layer in earlier for count in layer.reduced_rows(rows, rows))]
        return [count * self.hidden_size for count in (*counts, *last.reduced_rows(rows, wanted))]


class Transformer(LayerStack):
    """A decoder network: the layers, with the embedding before them and the head after."""

    has_drafter = False

    def __init__(self, weights: Weights) -> None:
        network = weights.network
        self.vocab_size, self.context_length = network.vocab_size, network.context_length
        self.logit_cap = network.logit_cap
        # The largest tensors load first, when their temporary copies cannot raise the peak memory.
        self._embedding, head = _load_vocabulary(weights)
        self.head = Projection(head, _adapt_head(weights))
        self.has_adapters = bool(weights.adapters)
        self.conditioning = SelfConditioning(weights, self._embedding) if network.gemma else None
        self.vision: Vision | None = None  # the loader adds it
        super().__init__(weights)
        self._norm = Norm(weights, "model.norm")
        weights.check_all_used()

    def hidden(self, batch: Batch, rows: Tensor | slice = ALL_ROWS) -> Tensor:
        """The final hidden states, [len(rows), hidden]."""
        x = self._embedding[batch.tokens].to(self.dtype)
        if self.conditioning is not None:
            x = self.conditioning(x, batch)
        if self.vision is not None:
            self.vision.fill(x, batch.images)
        return self._norm.add_and_norm(*self.run_layers(x, batch, rows))[1]

    def logits(self, batch: Batch, rows: Tensor) -> Tensor:
        """The logits, [len(rows), vocabulary], at the given indices of the batch's rows."""
        return self.head(self.hidden(batch, rows), batch.adapters_at(rows))


def _load_vocabulary(weights: Weights) -> tuple[Tensor, Linear]:
    """Load the embedding table, [vocabulary, hidden], and build the head."""
    network, name = weights.network, "model.embed_tokens.weight"
    shape = network.vocab_size, network.hidden_size
    # A table that is only looked up can stay in its stored dtype, if that is narrower.
    narrow = min(weights.dtype, weights.read(name, *shape).dtype, key=lambda t: t.itemsize)
    if network.tied:
        weights.skip("lm_head.weight")
    if weights.quantization.fp8_head:
        head = _fp8_head(weights, "model.embed_tokens" if network.tied else "lm_head")
        return weights.take(name, *shape, dtype=None if network.gemma else narrow), head
    if network.tied:
        copy = weights.share(name) * narrow.itemsize / weights.dtype.itemsize
        if weights.device.type == "cpu" and network.gemma and narrow != weights.dtype:
            table = weights.take(name, *shape, dtype=narrow)
            return table, narrow_head(weights.kernels, table)
        if weights.device.type != "cpu" or network.gemma or copy > LARGEST_COPY:
            table = weights.take(name, *shape)
            return table, weights.kernels.tied_linear(table, None)  # packing would copy it
    elif is_int4(weights, "lm_head"):
        head = build_linear(weights, [Piece.whole("lm_head", *shape)], None)
        return weights.take(name, *shape, dtype=narrow), head
    weight = read_stored(weights, name if network.tied else "lm_head.weight", *shape)
    # Under `--quantize`, any head is built as a tied one is, which is never in 4 bits.
    operation = "tied_linear" if weights.kernels.backend("linear").quantizes else "linear"
    head = build_layer(weights, operation, [weight], None)
    del weight
    return weights.take(name, *shape, dtype=narrow), head


def _fp8_head(weights: Weights, module: str) -> Linear:
    """The head under `--fp8-head`. A tied head is a copy. Raises LoadError."""
    shape = weights.network.vocab_size, weights.network.hidden_size
    if is_int4(weights, module):
        raise LoadError("--fp8-head does not apply to a head that is stored in 4 bits.")
    if any(side % FP8_MULTIPLE for side in shape):
        raise LoadError(
            f"--fp8-head needs a head whose sides are multiples of {FP8_MULTIPLE}, and this "
            f"model's is {shape[0]} by {shape[1]}."
        )
    stored = weights.take(f"{module}.weight", *shape)
    head = weights.kernels.fp8_linear(quantize(stored), None)
    x = Inputs(weights.device, weights.dtype).normal(PAGE, shape[1])
    error = float(relative_error(head(x).cpu(), (x @ stored.T).cpu()))
    if not error <= TOLERANCE[FP8]:  # true for NaN
        raise LoadError(f"--fp8-head cannot be used, as its logits are off by {error:.2g}.")
    return head


def _adapt_head(weights: Weights) -> LowRank | None:
    network = weights.network
    name = "model.embed_tokens.weight" if network.tied else "lm_head.weight"
    for adapter in [] if is_int4(weights, "lm_head") else weights.adapters:
        adapter.check_copy("lm_head", weights.read(name, network.vocab_size, network.hidden_size))
    return weights.low_rank({"lm_head": network.vocab_size}, network.hidden_size)
