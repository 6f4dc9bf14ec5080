"""What a job's deltas add up to."""

from collections.abc import Sequence
from typing import Any

from denoised.protocol.events import ChatOutput, Delta, ToolCall


def joined(deltas: Sequence[Delta]) -> dict[str, Any]:
    """The `text`, `logprobs` and `chat` of a reply that ends after these deltas."""
    scored = [delta.logprobs for delta in deltas if delta.logprobs is not None]
    parts = [delta.chat for delta in deltas if delta.chat is not None]
    chat = whole_chat(
        "".join(part.content or "" for part in parts),
        "".join(part.reasoning or "" for part in parts),
        [call for part in parts for call in part.tool_calls],
    )
    return {
        "text": "".join(delta.text for delta in deltas),
        "logprobs": [detail for details in scored for detail in details] if scored else None,
        "chat": chat if parts else None,
    }


def whole_chat(content: str, reasoning: str, calls: list[ToolCall]) -> ChatOutput:
    """A reply has content, if only an empty one, unless it has calls in its place."""
    return ChatOutput(
        content=content or (None if calls else ""), reasoning=reasoning or None, tool_calls=calls
    )
