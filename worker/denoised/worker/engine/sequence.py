"""A job inside the engine: its decoder, its pages, its output and its progress reports."""

import hashlib
from array import array

from denoised.protocol.events import FinishReason
from denoised.worker.config.card import ModelCard
from denoised.worker.config.params import ResolvedParams
from denoised.worker.engine.step_check import check_step_input, is_from_plugin
from denoised.worker.grammar.work import Work
from denoised.worker.kernels.batch import PAGE
from denoised.worker.messages import Capture, Ending, Progress, Request, Score, is_snapshot_due
from denoised.worker.sampling.draws import Draws
from denoised.worker.sampling.step import Decision, StepInput
from denoised.worker.strategies.base import Strategy
from denoised.worker.strategies.decoder import Decoder
from denoised.worker.strategies.logprobs import PromptScorer


class SequenceOutput:
    """The final tokens so far, and why the output ended, if it has."""

    def __init__(self, params: ResolvedParams, card: ModelCard) -> None:
        self.tokens: list[int] = []
        self.reason: FinishReason | None = None
        self.end_token: int | None = None
        self._params = params
        self._end_ids = params.end_ids(card)
        self._repeats = 0  # the length of the last run of equal tokens

    def extend(self, final: list[int], *, complete: bool, nfe: int) -> None:
        """Append final tokens up to an end token or a limit. `complete`: they end the grammar."""
        params, tokens, sent = self._params, self.tokens, len(self.tokens)
        for token in final:
            if token in self._end_ids:
                self.reason, self.end_token = "eos_token_generated", token
                break
            self._repeats = self._repeats + 1 if tokens[-1:] == [token] else 1
            tokens.append(token)
            if len(tokens) >= params.max_tokens or self._repeats == params.max_repetition_run:
                break
        self.reason = self.reason or self._limit(complete and len(tokens) == sent + len(final), nfe)

    def _limit(self, complete: bool, nfe: int) -> FinishReason | None:
        params = self._params
        if complete:
            return "grammar_completed"
        if len(self.tokens) >= params.max_tokens:
            return params.length_reason
        if self._repeats == params.max_repetition_run:
            return "max_repetition_run_reached"
        return "max_nfe_reached" if params.max_nfe is not None and nfe >= params.max_nfe else None


class Sequence:
    """One job. Each pass calls `next_step_input`, then `advance`, then `report`."""

    def __init__(self, request: Request, card: ModelCard, draws: Draws) -> None:
        self.key, self.params, self.deadline_s = request.key, request.params, request.deadline_s
        self.decoder = Decoder(request, card, draws)
        self.output = SequenceOutput(self.params, card)
        # Classifier-free guidance has a second table, for the copy without the prompt.
        self.page_tables: list[list[int]] = [[], []] if self.params.cfg_scale else [[]]
        self.window_table: list[int] = []  # of sliding layers, if they have a `WindowPool`
        self.hashed_pages = 0  # how many of its leading pages the prefix cache has been offered
        self.reused_pages = False  # some of its pages came from the prefix cache
        self.waits_for_grammar = False  # its grammar has work to do before its next pass
        self.batch_slot: int | None = None  # below `max_batch`; it has one while it is running
        self.last_step = -1  # the last step in which it was scheduled
        self.cached_tokens: int | None = None  # of the prompt, when it was first scheduled
        self.step_input: StepInput | None = None  # the next pass, once the decoder has been asked
        self.scorer: PromptScorer | None = None  # until the prompt's scores are reported
        if self.params.prompt_logprobs is not None and not request.prompt_scored:
            self.scorer = PromptScorer(self.params.prompt_logprobs, self.strategy)
        self._snapshots, self._traced = request.snapshots, request.traced
        self._card, self._is_checked = card, is_from_plugin(self.strategy)
        self._reported = len(request.final)
        self._must_report = request.grammar is not None  # the service waits until it has compiled
        self._decoded = False  # its last pass was not a prefill
        cache_scope = self.params.adapter_id, request.cache_salt
        self._salt = hashlib.sha256(repr(cache_scope).encode()).digest()
        self._block_hashes: list[bytes] = []
        self._decode_time_s = 0.0
        self._decode_tokens = 0

    @property
    def strategy(self) -> Strategy:
        return self.decoder.strategy

    @property
    def waits_for_drafter(self) -> bool:
        """Whether its next pass is the drafter's."""
        return self.step_input is not None and self.step_input.drafts_with == "drafter"

    def next_step_input(self, chunk: int, logit_rows: int) -> StepInput:
        """The next pass. A long prompt is prefilled about `chunk` rows at a time.

        `logit_rows` is the most rows of a pass that may go through the model's head.
        """
        if self.scorer:  # every row of a prompt that is scored has logits
            step_input = self.scorer.step_input(self.strategy, min(chunk, logit_rows))
        else:
            if self.decoder.guide:
                self.params = self.decoder.guide.params
            step_input = self.decoder.step_input(chunk)
        if self._is_checked:
            check_step_input(step_input, self.params, self._card)
        return step_input

    def advance(self, decisions: list[Decision], seconds: float) -> Work[None] | None:
        """Apply a pass's decisions. If it returns a grammar's work, finish that before `report`."""
        assert self.step_input is not None
        step_input, self.step_input = self.step_input, None
        if self.scorer:
            self.scorer.apply(self.strategy, step_input, decisions)
            return None
        self._decoded = bool(step_input.candidates)
        self._decode_time_s += seconds if self._decoded else 0
        return self.decoder.apply(step_input, decisions)

    def report(self) -> Progress | None:
        """Move newly final tokens to the output, and return an update if there is any news."""
        must_report, self._must_report = self._must_report, False
        prompt_scores = self.scorer.take() if self.scorer else None
        if self.scorer and not self.scorer.done:
            return (
                self._progress([], prompt_scores=prompt_scores)
                if prompt_scores or must_report
                else None
            )
        self.scorer = None
        strategy, guide, output = self.strategy, self.decoder.guide, self.output
        final = strategy.tokens[strategy.origin + len(output.tokens) : strategy.settled]
        output.extend(
            final, complete=bool(guide and guide.complete), nfe=self.decoder.score_tracker.step
        )
        tokens, self._reported = output.tokens[self._reported :], len(output.tokens)
        self._decode_tokens += len(tokens) if self._decoded else 0
        snapshot = self._snapshots and (self._decoded or bool(tokens))
        if self._traced:  # the last update has a canvas too
            snapshot = snapshot or output.reason is not None
        elif snapshot and not output.reason:
            snapshot = is_snapshot_due(self.decoder.score_tracker.step, len(output.tokens))
        if tokens or snapshot or output.reason or prompt_scores or must_report:
            return self._progress(tokens, snapshot, prompt_scores)
        return None

    def end(self, reason: FinishReason) -> Progress:
        """End the output early, as for an abort, with the tokens that have been reported."""
        self.output.reason = reason
        return self._progress([])

    def block_hashes(self) -> list[bytes]:
        """For each page that can be shared, a hash of all that its keys and values depend on.

        "Block" has vLLM's meaning here: a KV page, and not a block of the canvas.
        """
        strategy, hashes = self.strategy, self._block_hashes
        reusable = strategy.reusable()
        while (start := len(hashes) * PAGE) + PAGE <= reusable:
            ends = [strategy.sees(position) for position in range(start, start + PAGE)]
            content = array("q", ends + strategy.tokens[start : ends[-1]]).tobytes()
            for image in strategy.images:  # all images have the same placeholders
                if image.start < ends[-1] and image.stop > start:
                    content += image.digest + image.start.to_bytes(8)
            before = hashes[-1] if hashes else self._salt
            hashes.append(hashlib.sha256(before + content).digest())
        return hashes

    def _progress(
        self,
        tokens: list[int],
        snapshot: bool = False,
        prompt_scores: list[Score | None] | None = None,
    ) -> Progress:
        strategy, score_tracker, output = self.strategy, self.decoder.score_tracker, self.output
        stop, scores = strategy.origin + len(output.tokens), None
        if score_tracker.alternatives is not None:
            scores = [score_tracker.take(at) for at in range(stop - len(tokens), stop)]
        canvas, confidences = strategy.canvas() if snapshot else None, None
        if self._traced and canvas is not None:
            confidences = score_tracker.confidences(canvas, strategy.origin, self._card.mask_id)
        return Progress(
            key=self.key,
            tokens=tokens,
            nfe=score_tracker.step,
            canvas=canvas,
            confidences=confidences,
            final_count=strategy.settled - strategy.origin,
            cached_tokens=self.cached_tokens or 0,
            decode_time_s=self._decode_time_s,
            decode_tokens=self._decode_tokens,
            ending=output.reason and self._ending(output.reason, stop),
            scores=scores,
            prompt_scores=prompt_scores,
            captures=self._captures(len(tokens)) if self.decoder.captures else (),
        )

    def _captures(self, new_tokens: int) -> list[Capture]:
        assert self.decoder.captures is not None
        tokens, reason = self.output.tokens, self.output.reason
        whole = reason in ("eos_token_generated", "grammar_completed")
        return self.decoder.captures.follow(
            tokens, new_tokens, last=reason is not None, whole=whole
        )

    def _ending(self, reason: FinishReason, stop: int) -> Ending:
        score_tracker, end_token = self.decoder.score_tracker, self.output.end_token
        scored = end_token is not None and score_tracker.alternatives is not None
        end_score = score_tracker.take(stop) if scored else None
        return Ending(reason, end_token, self.strategy.written(), end_score)
