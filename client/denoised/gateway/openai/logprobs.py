"""Token details in the three forms that clients read."""

import codecs
from collections.abc import Sequence
from typing import Any

from denoised.protocol.events import Reply, TokenDetail

_FLOOR = -9999.0


def score(token: TokenDetail) -> float:
    return _FLOOR if token.logprob is None else max(token.logprob, _FLOOR)


def mean_score(reply: Reply) -> float:
    tokens = [*(reply.logprobs or ()), *filter(None, [reply.end_token])]
    return sum(map(score, tokens)) / len(tokens) if tokens else _FLOOR


def chat_logprobs(tokens: Sequence[TokenDetail] | None) -> dict[str, Any]:
    def entry(token: TokenDetail) -> dict[str, Any]:
        return {"token": _text(token), "logprob": score(token), "bytes": list(token.bytes) or None}

    content = [
        entry(token) | {"top_logprobs": [*map(entry, _with_chosen(token) if token.top else ())]}
        for token in tokens or ()
    ]
    return {"content": content, "refusal": None}


def prompt_scores(tokens: Sequence[TokenDetail] | None) -> list[dict[str, Any] | None]:
    """vLLM's `prompt_logprobs`."""

    def position(chosen: TokenDetail) -> dict[str, Any]:
        ranks = {token.id: n for n, token in enumerate(chosen.top or (), 1)}
        ranked = ranks | {chosen.id: chosen.rank}
        return {
            str(token.id): {
                "logprob": score(token),
                "rank": ranked[token.id],
                "decoded_token": _text(token),
            }
            for token in _with_chosen(chosen)
        }

    return [None if token.logprob is None else position(token) for token in tokens or ()]


class Columns:
    """The parallel lists of one completion. Offsets run on from one `take` to the next."""

    def __init__(self) -> None:
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows: list[tuple[TokenDetail, int]] = []

    def add_prompt(self, tokens: Sequence[TokenDetail], text: str) -> None:
        for token in tokens:
            self._rows.append((token, self._offset))
            piece = self._characters.decode(token.bytes)
            # The text lacks a start token, and perhaps the space that the tokenizer put first.
            found = (p for p in (piece, piece.lstrip(" ")) if text.startswith(p, self._offset))
            self._offset += len(next(found, ""))
        self._offset = len(text)

    def add(self, tokens: Sequence[TokenDetail]) -> None:
        for token in tokens:
            self._rows.append((token, self._offset))
            self._offset += len(self._characters.decode(token.bytes))

    def take(self) -> dict[str, Any]:
        rows, self._rows = self._rows, []
        tokens = [token for token, _ in rows]
        return {
            "tokens": [_key(token) for token in tokens],
            "token_logprobs": [None if t.logprob is None else score(t) for t in tokens],
            "top_logprobs": [None if t.logprob is None else _alternatives(t) for t in tokens],
            "text_offset": [offset for _, offset in rows],
        }


def _alternatives(chosen: TokenDetail) -> dict[str, float]:
    found: dict[str, float] = {}
    for token in _with_chosen(chosen):
        found.setdefault(_key(token), score(token))
    return found


def _with_chosen(chosen: TokenDetail) -> list[TokenDetail]:
    top = chosen.top or []
    return top if any(token.id == chosen.id for token in top) else [*top, chosen]


def _text(token: TokenDetail) -> str:
    return token.bytes.decode(errors="replace")


def _key(token: TokenDetail) -> str:
    """Parts of characters get OpenAI's spelling, as they would all share one key otherwise."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
