"""One batched function from logits to decisions, on the device, for every job of a pass."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from denoised.worker.decoding import unmask
from denoised.worker.decoding.ballot import Ballot, Order
from denoised.worker.decoding.distribution import Distribution
from denoised.worker.decoding.draws import Draws
from denoised.worker.decoding.strategy import Decision
from denoised.worker.kernels.scores import Scores
from denoised.worker.kernels.set import Kernels


@dataclass
class Decider:
    kernels: Kernels
    draws: Draws
    mask_id: int | None
    end_ids: Tensor
    logit_cap: float | None

    def decide(
        self, logits: Tensor, ballot: Ballot, inputs: dict[str, Tensor]
    ) -> tuple[Tensor, Distribution]:
        """The verdicts, in one tensor for `read_decisions`. Nothing here waits for the device."""
        scale, sampled, top_k, top_p, guidance, ends_last = inputs["sampling"]
        if ballot.guided:
            logits = _guide(logits, inputs["guided"], guidance)
        banned = -1 if self.mask_id is None else self.mask_id
        scores = Scores(logits, scale, banned, self.logit_cap)
        distribution = Distribution(scores, self.kernels, entropy=Order.entropy in ballot.orders)
        best, confidence = distribution.best()
        tokens = best
        if ballot.sampled:
            source = distribution
            if ballot.filtered:
                source = distribution.filtered(top_k, top_p)
            tokens = torch.where(sampled > 0, self.draws.tokens(source, inputs["keys"]), best)
            # From before the filters, or top_k 1 would make every position look certain.
            confidence = distribution.probability(tokens[:, None])[:, 0]
        last = None
        if ballot.ends_last:
            last, confidence = self._defer_ends(distribution, tokens, confidence, ends_last > 0)
        entropy = distribution.entropy() if Order.entropy in ballot.orders else confidence * 0
        accepted = _accept(ballot, inputs, distribution, confidence, entropy, last)
        by_row = torch.stack([tokens.float(), best.float(), entropy, confidence])
        return torch.cat([by_row[:, inputs["cells"]], accepted[None]]), distribution

    def _defer_ends(
        self, distribution: Distribution, tokens: Tensor, confidence: Tensor, asked: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As LLaDA does it: confidence comes from a softmax without the end tokens."""
        last = asked & (tokens[:, None] == self.end_ids).any(1)
        ending = distribution.probability(self.end_ids.expand(len(tokens), -1)).sum(1)
        others = (confidence / (1 - ending).clamp(min=1e-30)).clamp(max=1)
        return last, torch.where(asked, others, confidence) * ~last


def read_decisions(verdicts: Tensor, ballot: Ballot) -> list[Decision | None]:
    """The step's one read from the device. None marks logits that were not finite."""
    decisions: list[Decision | None] = []
    for entry, *padded in zip(ballot.entries, *verdicts.tolist(), strict=True):
        size = len(entry.choice.rows)
        tokens, best, entropy, confidence, accepted = (values[:size] for values in padded)
        if math.isfinite(sum(confidence)):
            drawn, likeliest = list(map(int, tokens)), list(map(int, best))
            kept = list(map(bool, accepted))
            decisions.append(Decision(drawn, kept, likeliest, sum(entropy) / size))
        else:
            decisions.append(None)
    return decisions


def _guide(logits: Tensor, guided: Tensor, guidance: Tensor) -> Tensor:
    """The unprompted twins of the guided rows come last."""
    own, twins = logits[: len(guidance)].float(), logits[len(guidance) :]
    return own.index_add_(0, guided, guidance[guided, None] * (own[guided] - twins))


def _accept(
    ballot: Ballot,
    inputs: dict[str, Tensor],
    distribution: Distribution,
    confidence: Tensor,
    entropy: Tensor,
    last: Tensor | None,
) -> Tensor:
    quota, threshold, order, factor, bound = inputs["rules"]
    cells = inputs["cells"]
    valid = cells >= 0
    score = confidence = confidence[cells]
    if Order.margin in ballot.orders:
        score = torch.where(order == Order.margin, distribution.margin()[cells], score)
    if Order.entropy in ballot.orders:
        score = torch.where(order == Order.entropy, -entropy[cells], score)
    if Order.left_to_right in ballot.orders:
        score = score.masked_fill(order == Order.left_to_right, 0)
    if last is not None:
        score = score.masked_fill(last[cells], torch.finfo(score.dtype).min)
    if ballot.factored:
        quota = quota.maximum(unmask.factor_quota(confidence, valid, factor) * (factor > 0))
    if ballot.bounded:
        quota = unmask.entropy_quota(entropy[cells], valid, bound)
    return unmask.ranks(score, valid).lt(quota) | confidence.gt(threshold)
