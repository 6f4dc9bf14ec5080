"""A model's vocabulary as llguidance needs it."""

from collections.abc import Iterable

from llguidance import LLTokenizer, TokenizerWrapper

from denoised.worker.config.card import ModelCard
from denoised.worker.errors import JobError, first_line
from denoised.worker.sampling.step import Mask, mask_of


class GrammarVocab:
    """llguidance's tokenizer for a model. Raises JobError if tokens cannot be read as bytes."""

    def __init__(self, card: ModelCard) -> None:
        if card.tokenizer is None:
            raise _unsupported(card, "it has no tokenizer")
        try:
            wrapper = TokenizerWrapper(_PlainText(card, card.tokenizer.json))
            self.tokenizer = LLTokenizer(wrapper)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # even a panic in Rust: the model still serves other jobs
            raise _unsupported(card, f"{first_line(error):.200}") from None
        self._vocab_size = card.vocab_size
        self.words = -(-card.vocab_size // 64)  # the int64 words in a mask

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        return mask_of(tokens, self._vocab_size)

    def all_but(self, tokens: Iterable[int]) -> Mask:
        return ~self.mask_of([*tokens, *range(self._vocab_size, 64 * self.words)])


class _PlainText:
    """The model's tokenizer, except that text never becomes a special token.

    Otherwise a grammar that forces the text `[MASK]` would force that token, and then refuse it.
    """

    bos_token_id = None

    def __init__(self, card: ModelCard, tokenizer_json: str) -> None:
        self._own = own = LLTokenizer(tokenizer_json, slices=[])
        known = range(own.vocab_size)
        # The library's end token is one that the model lacks: each job has end tokens of its own.
        self.eos_token_id = max(own.vocab_size, card.vocab_size)
        spare = range(own.vocab_size, self.eos_token_id + 1)
        self.tokens = [own.decode_bytes([token]) for token in known]
        self.tokens += [b"<[%d]>" % token for token in spare]
        self._special = {*filter(own.is_special_token, known), *spare, *card.end_ids}
        self._special |= set() if card.mask_id is None else {card.mask_id}
        self.special_token_ids = sorted(self._special)

    def __call__(self, text: str) -> list[int]:
        ids = self._own.tokenize_str(text)
        # A tokenizer may also change text as it reads it, as by lowering its case.
        if self._special.isdisjoint(ids) and self._own.decode_bytes(ids) == text.encode():
            return ids
        return self._own.greedy_tokenize(text)


def _unsupported(card: ModelCard, reason: str) -> JobError:
    message = f"{card.name} cannot follow a grammar: {reason}."
    return JobError("unsupported", message, "structured_outputs")
