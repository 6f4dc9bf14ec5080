"""One job's output as text: what is final, and drafts of the rest."""

from collections.abc import Collection, Sequence
from itertools import groupby, takewhile

from denoised.protocol.events import TokenDetail
from denoised.worker.text.detokenizer import Detokenizer
from denoised.worker.text.vocabulary import Vocabulary

_MASK_SIGN = "▨"


class Output:
    """The final tokens and their text. With no vocabulary, all text is empty."""

    def __init__(
        self, vocabulary: Vocabulary | None, *, skip_special: bool, space_moved: bool
    ) -> None:
        self.ids: list[int] = []
        self._vocabulary = vocabulary
        self._detokenizer = (
            Detokenizer(vocabulary, skip_special=skip_special) if vocabulary else None
        )
        # The caller's prompt already has this space, so prompt + text must not get it twice.
        self._known_start = " " if space_moved else ""
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def extend(self, ids: Sequence[int], *, last: bool = False) -> str:
        """Add final tokens, and return the text that they settle."""
        self.ids += ids
        if self._detokenizer is None:
            return ""
        piece = self._detokenizer.push(ids) + (self._detokenizer.finish() if last else "")
        if piece:
            self._pieces.append(piece if self._pieces else piece.removeprefix(self._known_start))
        return self._pieces[-1] if piece else ""

    def spell(self, ids: Sequence[int]) -> str:
        """Any ids as the tokenizer spells them, special tokens included."""
        return self._vocabulary.decode(ids) if self._vocabulary else ""

    def detail(self, token_id: int) -> TokenDetail:
        if self._vocabulary is None:
            return TokenDetail(id=token_id, token="", bytes=b"")
        return self._vocabulary.detail(token_id)

    def draft(self, canvas: Sequence[int], end_ids: Collection[int]) -> str:
        """The canvas for display: up to the first end token, with a sign for each mask."""
        if (vocabulary := self._vocabulary) is None:
            return ""
        parts: list[str] = []
        shown = takewhile(lambda token: token not in end_ids, canvas)
        for masked, group in groupby(shown, lambda token: token == vocabulary.mask_id):
            run = list(group)
            decode = vocabulary.decode_continuation if parts else vocabulary.decode
            if masked:
                parts.append(_MASK_SIGN * len(run))
            else:
                parts.append(decode(vocabulary.visible(run, skip_special=True)))
        return "".join(parts).removeprefix(self._known_start)
