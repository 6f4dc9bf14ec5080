"""The feed-forward half of a layer: a gated MLP, or a mixture of them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.worker.kernels.plain import Activation
from denoised.worker.models.architecture import Mixture
from denoised.worker.models.matrices import load_experts, load_linear
from denoised.worker.models.weights import Weights


class Mlp:
    def __init__(
        self, weights: Weights, name: str, width: int, activation: Activation = "silu"
    ) -> None:
        hidden = weights.network.hidden_size
        parts = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._gate_up = load_linear(weights, parts, hidden)
        self._down = load_linear(weights, {f"{name}.down_proj": hidden}, width)
        self._gate = weights.kernels.gate
        self._activation: Activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gate(self._gate_up(x), self._activation))


class RoutedMlp:
    def __init__(self, weights: Weights, name: str, mixture: Mixture) -> None:
        hidden, count = weights.network.hidden_size, mixture.experts
        self._mixture = mixture
        self._router = weights.take(f"{name}.gate.weight", count, hidden, dtype=torch.float32)
        self._bias = None
        if mixture.scoring == "sigmoid":
            self._bias = weights.take(f"{name}.gate.expert_bias", count, dtype=torch.float32)
        self._experts = load_experts(weights, f"{name}.experts", mixture, "silu")
        self._shared = None
        if mixture.shared_width:
            self._shared = Mlp(weights, f"{name}.shared_experts", mixture.shared_width)

    def __call__(self, x: Tensor) -> Tensor:
        logits = F.linear(x.float(), self._router)
        if self._bias is None:
            chosen, shares = route_softmax(logits, self._mixture)
        else:
            chosen, shares = route_sigmoid(logits, self._bias, self._mixture)
        output = self._experts(x, chosen, shares)
        return output if self._shared is None else output + self._shared(x)


def route_softmax(logits: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    if mixture.renormalise:
        best, chosen = logits.topk(mixture.chosen, sorted=False)
        return chosen, best.softmax(1, torch.float32)
    shares, chosen = logits.softmax(1, torch.float32).topk(mixture.chosen, sorted=False)
    return chosen, shares


def route_sigmoid(logits: Tensor, bias: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """The bias helps to choose the groups and the experts, but does not weight them."""
    scores = logits.sigmoid()
    grouped = (scores + bias).view(len(scores), mixture.groups, -1)
    worth = grouped.topk(2, sorted=False).values.sum(2)
    kept = worth.topk(mixture.chosen_groups, sorted=False).indices
    barred = torch.full_like(worth, -torch.inf).scatter_(1, kept, 0)
    chosen = (grouped + barred[:, :, None]).flatten(1).topk(mixture.chosen, sorted=False).indices
    shares = scores.gather(1, chosen)
    if mixture.chosen > 1:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return chosen, shares * mixture.scale
