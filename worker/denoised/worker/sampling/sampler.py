"""From the logits of a pass to every job's decisions, in one batched function on the device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from denoised.worker.errors import OrderError
from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.reference.scores import Scores
from denoised.worker.sampling.distribution import Distribution
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.logits_processor import LogitsProcessor, apply_temperature
from denoised.worker.sampling.logprobs import score_rows
from denoised.worker.sampling.metadata import AcceptRules, RowParams, SamplingMetadata
from denoised.worker.sampling.step import Decision
from denoised.worker.sampling.unmask import ORDERS, Confidence, entropy_quota, factor_quota

_PINNED_LOGIT = 1e4  # leaves the other tokens no probability
_UNREAD = cast(Tensor, None)  # a field of `Confidence` that no order of the batch reads

_T = TypeVar("_T")


class RowStats(NamedTuple):
    """What each row's distribution gives, as [rows]. None if no job of the pass needs it."""

    tokens: Tensor  # as drawn
    best: Tensor  # the most likely token
    probability: Tensor  # of the token drawn
    entropy: Tensor | None
    margin: Tensor | None  # between the two highest probabilities
    deferred: Tensor | None  # the token is an end token, and the job has `end_tokens_last`
    probabilities: Tensor | None  # [rows, vocabulary]


class ReadBack(NamedTuple, Generic[_T]):
    """A step's one read from the device: these fields, flattened and joined in float32."""

    tokens: _T  # [rows]
    best: _T  # [rows]
    probability: _T  # [rows]
    entropy: _T  # [rows] under an entropy bound, else empty
    accepted: _T  # [candidates, positions]
    logprobs: _T  # [scored, columns of `score_rows`], or empty


class SamplerOutput(NamedTuple):
    packed: Tensor  # a `ReadBack`, for `read_decisions`
    logits: Tensor  # [rows, vocabulary], after classifier-free guidance
    probabilities: Tensor | None  # [rows, vocabulary]


@dataclass
class Sampler:
    kernels: Kernels
    draws: Draws
    mask_id: int | None
    end_ids: Tensor
    logit_cap: float | None

    def __post_init__(self) -> None:
        self._empty = self.end_ids.new_empty(0, dtype=torch.float32)
        self._orders = dict(ORDERS)

    def sample(
        self,
        logits: Tensor,
        metadata: SamplingMetadata,
        inputs: dict[str, Tensor],
        *,
        with_probabilities: bool = False,
    ) -> SamplerOutput:
        """Draw a token for each row, and accept some. Nothing here waits for the device.

        `logits` is [rows + guided, vocabulary], and `inputs` is `metadata.arrays` on the device.
        """
        params = RowParams(*inputs["row_params"].unbind())
        if metadata.any_guided:
            logits = _apply_guidance(logits, inputs["guided"], params.cfg_scale)
        if "pinned" in inputs:
            _pin(logits, *inputs["pinned"])
        banned = -1 if self.mask_id is None else self.mask_id
        scores = Scores(logits, params.scale, banned, self.logit_cap)
        drawn = replace(scores, scale=params.draw_scale) if metadata.any_temperature else scores
        keys = inputs["keys"] if metadata.any_sampled else None
        stats = self._sample_rows(
            scores,
            drawn,
            metadata,
            params,
            keys,
            processor=None,
            with_probabilities=with_probabilities,
        )
        for chunk in metadata.chunks:  # rows with penalties, biases or masks are sampled again
            processor = LogitsProcessor(**{field: inputs[name] for field, name in chunk.items()})
            self._sample_processed(stats, scores, metadata, inputs, processor)
        entropy = stats.entropy if metadata.any_entropy_bound else None
        read_back = ReadBack(
            stats.tokens,
            stats.best,
            stats.probability,
            self._empty if entropy is None else entropy,
            self._accept(stats, metadata, inputs).flatten(),
            _logprobs(scores, stats, metadata, inputs) if metadata.with_logprobs else self._empty,
        )
        return SamplerOutput(torch.cat(read_back), logits, stats.probabilities)

    def _sample_rows(
        self,
        scores: Scores,
        drawn: Scores,
        metadata: SamplingMetadata,
        params: RowParams[Tensor],
        keys: Tensor | None,
        processor: LogitsProcessor | None,
        with_probabilities: bool,
    ) -> RowStats:
        """Tokens come from `drawn`, at the job's temperature, and all else from `scores`.

        Otherwise a low temperature or `top_k` 1 would make every position look certain, and a step
        would accept guesses that the model is not sure of.
        """
        with_entropy = "entropy" in metadata.confidence_fields
        distribution = Distribution(scores, self.kernels, entropy=with_entropy)
        best, probability = distribution.best()
        tokens = best
        if keys is not None:
            source = distribution if drawn is scores else Distribution(drawn, self.kernels)
            if metadata.any_top_k_or_top_p:
                source = source.filtered(params.top_k, params.top_p)
            if processor and (truncated := processor.truncate(source.scores)):
                source = Distribution(truncated, self.kernels)
            tokens = torch.where(params.sampled > 0, self.draws.tokens(source, keys), best)
            probability = distribution.probability(tokens[:, None])[:, 0]
        deferred = None
        if metadata.any_end_tokens_last:
            asked = params.end_tokens_last > 0
            deferred, probability = self._defer_ends(distribution, tokens, probability, asked)
        entropy = distribution.entropy() if with_entropy else None
        margin = distribution.margin() if "margin" in metadata.confidence_fields else None
        probabilities = distribution.probabilities() if with_probabilities else None
        return RowStats(tokens, best, probability, entropy, margin, deferred, probabilities)

    def _sample_processed(
        self,
        stats: RowStats,
        scores: Scores,
        metadata: SamplingMetadata,
        inputs: dict[str, Tensor],
        processor: LogitsProcessor,
    ) -> None:
        """Sample one chunk's rows again from their processed logits, and overwrite their stats."""
        rows, with_probabilities = processor.rows, stats.probabilities is not None
        params = RowParams(*inputs["row_params"].index_select(1, rows).unbind())
        keys = inputs["keys"][rows] if metadata.any_sampled else None
        values, drawn = processor.process(scores), None
        if metadata.any_temperature:
            drawn = apply_temperature(values.clone(), params.draw_scale, scores.banned)
        processed = apply_temperature(values, params.scale, scores.banned)
        own = self._sample_rows(
            processed, drawn or processed, metadata, params, keys, processor, with_probabilities
        )
        own.probability.add_(stats.probability[rows] * 0)  # a ban must not hide a NaN
        for field, part in zip(stats, own, strict=True):
            if field is not None and part is not None:
                field[rows] = part.to(field.dtype)

    def _defer_ends(
        self, distribution: Distribution, tokens: Tensor, probability: Tensor, asked: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The rows that drew an end token, and probabilities without end tokens, as in LLaDA."""
        deferred = asked & (tokens[:, None] == self.end_ids).any(1)
        ending = distribution.probability(self.end_ids.expand(len(tokens), -1)).sum(1)
        others = (probability / (1 - ending).clamp(min=1e-30)).clamp(max=1)
        return deferred, torch.where(asked, others, probability) * ~deferred

    def _accept(
        self, stats: RowStats, metadata: SamplingMetadata, inputs: dict[str, Tensor]
    ) -> Tensor:
        """Accept the first `quota` positions by the unmask order, and all above the threshold.

        The result is [candidates, positions].
        """
        # `cells` is [candidates, positions]: each position's row of `stats`, padded with -1.
        rules, cells = AcceptRules(*inputs["accept_rules"].unbind()), inputs["cells"]
        confidence = Confidence(
            stats.probability[cells],
            _UNREAD if stats.margin is None else stats.margin[cells],
            _UNREAD if stats.entropy is None else stats.entropy[cells],
            inputs["positions"][cells] if "position" in metadata.confidence_fields else _UNREAD,
            inputs["random"][cells] if "random" in metadata.confidence_fields else _UNREAD,
        )
        priority = self._priority(metadata.orders[0], confidence)
        for index, name in enumerate(metadata.orders[1:], 1):
            priority = torch.where(rules.order == index, self._priority(name, confidence), priority)
        if priority.dtype != torch.float32:
            priority = priority.float()
        if stats.deferred is not None:
            priority = priority.masked_fill(stats.deferred[cells], torch.finfo(torch.float32).min)
        padding, quota = cells < 0, rules.quota
        ordered, indices = priority.masked_fill(padding, -torch.inf).sort(
            dim=1, descending=True, stable=True
        )
        places = torch.arange(cells.shape[1], device=cells.device).expand_as(indices)
        ranks = torch.empty_like(indices).scatter_(1, indices, places)
        if metadata.any_factor:
            by_factor = factor_quota(confidence.probability, padding, rules.factor)
            quota = quota.maximum(by_factor * (rules.factor > 0))
        if metadata.any_entropy_bound:  # the priority is then minus the entropy
            quota = entropy_quota(-ordered, rules.entropy_bound)
        return (ranks < quota) | (confidence.probability > rules.threshold)

    def _priority(self, order: str, confidence: Confidence) -> Tensor:
        try:
            priority = self._orders[order](confidence)
            assert priority.shape == confidence.probability.shape, "its result has the wrong shape"
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a plugin's order can raise anything
            raise OrderError(order) from error
        return priority


def _apply_guidance(logits: Tensor, guided: Tensor, cfg_scale: Tensor) -> Tensor:
    """Classifier-free guidance, from [rows + guided, vocabulary] to [rows, vocabulary]."""
    own, unconditional = logits[: len(cfg_scale)].float(), logits[len(cfg_scale) :]
    return own.index_add_(0, guided, cfg_scale[guided, None] * (own[guided] - unconditional))


def _pin(logits: Tensor, rows: Tensor, tokens: Tensor) -> None:
    """Make each of these rows certain of its token, in place."""
    logits.index_fill_(0, rows, -_PINNED_LOGIT)
    logits[rows, tokens] = logits.new_full((), _PINNED_LOGIT)


def _logprobs(
    scores: Scores, stats: RowStats, metadata: SamplingMetadata, inputs: dict[str, Tensor]
) -> Tensor:
    pieces = []
    for rows, which, given in inputs["scored"].split(metadata.chunk_rows, 1):
        by_kind = torch.stack([stats.tokens[rows], stats.best[rows], given])  # as in ScoredToken
        tokens = by_kind.gather(0, which[None])[0]
        pieces.append(score_rows(scores, rows, tokens, alternatives=metadata.any_alternatives))
    return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).flatten()


def read_decisions(
    packed: NDArray[np.float32], metadata: SamplingMetadata
) -> list[Decision | None]:
    """One decision for each request, or None if its logits were not finite."""
    rows, cells = metadata.arrays["row_params"].shape[1], metadata.arrays["cells"]
    cells_at = (4 if metadata.any_entropy_bound else 3) * rows
    flags = packed[cells_at : cells_at + cells.size].reshape(cells.shape)
    read_back = ReadBack(
        tokens=packed[:rows].astype(int),
        best=packed[rows : 2 * rows].astype(int),
        probability=packed[2 * rows : 3 * rows],
        entropy=packed[3 * rows : cells_at],
        accepted=flags[: len(metadata.ranges)].astype(bool),  # the rest is a graph's padding
        logprobs=packed[cells_at + cells.size :],
    )
    tokens, best, probability, entropy, accepted = map(np.ndarray.tolist, read_back[:-1])
    logprobs: Iterator[list[float]] = iter(())
    if metadata.with_logprobs:
        logprobs = iter(read_back.logprobs.reshape(metadata.arrays["scored"].shape[1], -1).tolist())

    decisions: list[Decision | None] = []
    for its_rows, kept in zip(metadata.ranges, accepted, strict=True):
        own, size = slice(its_rows.start, its_rows.stop), len(its_rows)
        decision = Decision(
            tokens[own], kept[:size], best[own], sum(entropy[own]) / size, own.start
        )
        decision.confidences = probability[own]
        if own.start in metadata.with_logprobs:
            decision.scores = list(islice(logprobs, size))
        decisions.append(decision if math.isfinite(sum(decision.confidences)) else None)
    return decisions
