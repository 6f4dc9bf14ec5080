"""What DiffusionGemma adds to the transformer: its own layer, and self-conditioning."""

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.worker.kernels.batch import Batch
from denoised.worker.kernels.reference.fused import Blend, FusedExperts, Input, exact
from denoised.worker.models.embedding_products import cpu_product
from denoised.worker.models.layer import Attention, Delta, Mlp, Norm
from denoised.worker.models.weights import Weights, load_experts


class GemmaLayer:
    """A dense MLP beside the experts, with a norm before and after each part. See `Layer`."""

    def __init__(self, weights: Weights, index: int, frequencies: Tensor) -> None:
        name, shape = f"model.layers.{index}", weights.network.layers[index]
        self._attention_norm = Norm(weights, f"{name}.input_layernorm")
        self.attention = Attention(weights, f"{name}.self_attn", shape, frequencies)
        self._mlp = Mlp(weights, f"{name}.mlp", shape.width, "gelu")
        self._experts, self._partition = _Experts(weights, index), weights.partition
        kernels, self._eps = weights.kernels, weights.network.eps
        takes_fp8 = self._mlp.takes_fp8 or self._experts.takes_fp8
        self._branch = kernels.fp8_branch if takes_fp8 else kernels.branch
        self._branch_norms = (
            Norm(weights, f"{name}.post_attention_layernorm").weight,
            Norm(weights, f"{name}.pre_feedforward_layernorm").weight,
            self._experts.router_scale,
            Norm(weights, f"{name}.pre_feedforward_layernorm_2").weight,
        )
        norms = [f"{name}.post_feedforward_layernorm{end}.weight" for end in ("_1", "_2", "")]
        self._norms = weights.join(dict.fromkeys(norms, weights.network.hidden_size)).view(3, -1)
        owners = (f"encoder.layers.{index}", name)
        self._scalars = weights.join({f"{owner}.layer_scalar": 1 for owner in owners})

    def __call__(
        self, x: Tensor, delta: Delta, cache: Tensor, batch: Batch, rows: Tensor | slice
    ) -> tuple[Tensor, Blend]:
        x, normed = self._attention_norm.add_for_layer(x, delta, self.attention.takes_fp8)
        attended = self.attention(normed, cache, batch, rows)
        x, normed, to_route, routed_in = self._branch(
            x[rows], attended, self._branch_norms, self._eps
        )
        dense = self._mlp(normed, batch.adapters_at(rows))
        routed = self._experts(routed_in, to_route)
        if self._partition.size > 1:  # each has a norm of its own, so they cannot be added first
            dense, routed = self._partition.all_reduce(torch.stack([dense, routed]))
        return x, Blend(dense, routed, self._norms, self._scalars, batch.roles[rows])

    def reduced_rows(self, rows: int, wanted: int) -> tuple[int, int]:
        return wanted, 2 * wanted


class _Experts:
    """DiffusionGemma's experts and their router."""

    def __init__(self, weights: Weights, index: int) -> None:
        name, mixture = f"model.layers.{index}", weights.network.layers[index].mixture
        assert mixture is not None
        hidden, count = weights.network.hidden_size, mixture.experts
        self._mixture, self._alone = mixture, weights.partition.size == 1
        self.router_scale = weights.take(f"{name}.router.scale", hidden) * hidden**-0.5
        self._router = weights.take(f"{name}.router.proj.weight", count, hidden)
        self._scales = weights.take(f"{name}.router.per_expert_scale", count)
        self._route = weights.kernels.route
        self._experts = load_experts(weights, f"{name}.experts", mixture, "gelu")
        self.takes_fp8 = isinstance(self._experts, FusedExperts) and self._experts.takes_fp8

    def __call__(self, x: Input, to_route: Tensor) -> Tensor:
        """The output, as `Blend.routed`. The router has an input with a norm of its own."""
        logits = F.linear(to_route, self._router)
        routes = self._route(logits, self._mixture.chosen, self._mixture.renormalise, self._scales)
        if self._alone and isinstance(self._experts, FusedExperts):
            return self._experts.unsummed(x, *routes)
        return self._experts(exact(x), *routes)


class SelfConditioning:
    """Adds the last step's expected embedding to each of the decoder's token embeddings."""

    def __init__(self, weights: Weights, embedding: Tensor) -> None:
        network, name = weights.network, "model.self_conditioning"
        self._embedding, self._eps, self._norm = embedding, network.eps, weights.kernels.norm
        self._scale = float(torch.tensor(network.hidden_size**0.5, dtype=weights.dtype))
        self._memory_norm = Norm(weights, f"{name}.pre_norm")
        self._mlp = Mlp(weights, name, network.layers[0].width, "gelu", whole=True)
        self._memory = embedding.new_zeros(1, network.hidden_size, dtype=weights.dtype)
        self._product = weights.kernels.expectation
        if embedding.is_cpu and "expectation" not in weights.kernels.tuned:
            self._product = cpu_product(weights.kernels, embedding)

    def allocate(self, rows: int) -> None:
        """Make room for this many rows, between row 0, which stays zero, and `spare_row`."""
        self._memory = self._memory.new_zeros(2 + rows, self._memory.shape[1])

    @property
    def spare_row(self) -> int:
        """A row that nothing reads, for the padding of a CUDA graph."""
        return len(self._memory) - 1

    def recall(self, rows: Tensor) -> Tensor:
        return self._memory[rows]

    def remember(self, probabilities: Tensor, rows: Tensor) -> None:
        """Store the expected embeddings of `probabilities`, [n, vocabulary], at `rows`, [n]."""
        expected = self._product(probabilities, self._embedding)
        self._memory.index_copy_(0, rows, expected * self._scale)

    def __call__(self, embedded: Tensor, batch: Batch) -> Tensor:
        x = embedded * self._scale
        expected = self._mlp(self._memory_norm(self.recall(batch.memories)), batch.adapters)
        return torch.where(batch.roles[:, None] > 0, self._norm(x + expected, None, self._eps), x)
