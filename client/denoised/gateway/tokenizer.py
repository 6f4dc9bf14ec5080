"""A model's tokenizer, as its workers publish it."""

import asyncio
import json
from collections.abc import Callable, Sequence

from tokenizers import Encoding, Tokenizer

from denoised.gateway.errors import invalid
from denoised.protocol.commands import ChatInput
from denoised.protocol.template import ChatTemplate, render_plain

MAX_TEXT_CHARS = 2**21


class ModelTokenizer:
    """Slow to build, so make it on a thread."""

    def __init__(self, published: dict[str, object], mask_id: int | None) -> None:
        spec = json.loads(str(published["json"]))
        template, special = published["chat_template"], published["special_tokens"]
        self.chat_template = template if isinstance(template, str) else None
        self.special_tokens: dict[str, str] = special if isinstance(special, dict) else {}
        self.special_ids = {token["id"] for token in spec["added_tokens"] if token["special"]}
        # As in a worker, text may spell any special token but the mask.
        added = [token | {"special": token["id"] == mask_id} for token in spec["added_tokens"]]
        spec |= {"added_tokens": added, "truncation": None, "padding": None}
        self._tokenizer = Tokenizer.from_str(json.dumps(spec))
        self._tokenizer.encode_special_tokens = True
        self._render: Callable[[ChatInput], str] = render_plain
        if self.chat_template:
            self._render = ChatTemplate(self.chat_template, self.special_tokens).render
        self._turn = asyncio.Semaphore(2)  # a long text takes a hundred times its size in memory

    async def encode(self, text: str, *, add_special_tokens: bool = True) -> Encoding:
        """Ids, spellings and character offsets. Raises GatewayError."""
        if len(text) > MAX_TEXT_CHARS:
            raise invalid(f"The text has {len(text)} characters; the limit is {MAX_TEXT_CHARS}.")
        async with self._turn:
            # The batch calls let the event loop run meanwhile.
            encode = self._tokenizer.encode_batch
            found = await asyncio.to_thread(encode, [text], add_special_tokens=add_special_tokens)
            return found[0]

    async def render(self, chat: ChatInput) -> str:
        """The prompt that a worker makes of a conversation. Raises RecordError."""
        async with self._turn:
            return await asyncio.to_thread(self._render, chat)

    async def decode(self, ids: Sequence[int]) -> str:
        """The text of ids, special tokens included."""
        async with self._turn:
            decode = self._tokenizer.decode_batch
            return str((await asyncio.to_thread(decode, [ids], skip_special_tokens=False))[0])

    async def spellings(self, ids: Sequence[int]) -> list[str | None]:
        async with self._turn:
            return await asyncio.to_thread(lambda: [*map(self.spelling, ids)])

    def piece(self, ids: Sequence[int]) -> str:
        """The text of a few tokens from mid-document, without special ones."""
        # After an anchor, since a decoder drops the space at a document's start.
        anchor = self._tokenizer.encode("a", add_special_tokens=False).ids
        shown = [token for token in ids if token not in self.special_ids]
        text: str = self._tokenizer.decode([*anchor, *shown])
        return text.removeprefix(self._tokenizer.decode(anchor))

    def spelling(self, token_id: int) -> str | None:
        spelling: str | None = self._tokenizer.id_to_token(token_id)
        return spelling
