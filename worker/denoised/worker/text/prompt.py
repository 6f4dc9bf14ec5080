"""Templates and tokenizes a command's input: the ids before the output, and any after it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from denoised.protocol.commands import ChatInput, PromptInput
from denoised.protocol.records import RecordError, is_text
from denoised.tokenizer.template import NO_TEMPLATE, ChatTemplate, RenderedChat
from denoised.tokenizer.vocabulary import Vocabulary
from denoised.worker.config.card import ModelCard
from denoised.worker.errors import JobError
from denoised.worker.messages import PromptImage
from denoised.worker.text.images import ImageFile, check_images, with_placeholders

# Encoding takes about 300 bytes a character, however few tokens come of it.
_MAX_CHARS, _MAX_CHARS_PER_TOKEN = 2**18, 16
_START_CHARS = 256  # of a chat: enough to see whether it has the tokenizer's start token


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    suffix: list[int] = field(default_factory=list)
    text: str | None = None  # after templating; None if the job gave ids, or they were truncated
    space_moved: bool = False  # the text's last space was left for the output's first token
    images: dict[int, ImageFile] = field(default_factory=dict)  # by their first placeholder


class PromptOptions(NamedTuple):
    """What the sampling parameters ask of the prompt."""

    thinking: bool | None
    keep: int | None  # if it will be truncated, the most tokens that may be kept
    keep_space: bool  # leave a trailing space in the prompt, as a grammar might forbid it


class PromptBuilder:
    def __init__(self, card: ModelCard, vocabulary: Vocabulary | None) -> None:
        self._card = card
        self._vocabulary = vocabulary
        self._max_chars = _MAX_CHARS + _MAX_CHARS_PER_TOKEN * card.context_length
        self.template = None
        if vocabulary and (files := card.tokenizer) and files.chat_template:
            self.template = ChatTemplate(files.chat_template, files.special_tokens, vocabulary)

    def build(self, source: PromptInput | ChatInput, options: PromptOptions) -> Prompt:
        """Tokenize the input. With `options.keep`, pass it to `truncated`. Raises JobError."""
        if isinstance(source, ChatInput):
            prompt, param = self._from_chat(source, options), "messages"
        else:
            prompt, param = self._from_prompt(source, options), "prompt"
        _refuse_empty(prompt.ids, param)
        self._check_ids(prompt.ids, param)
        self._check_ids(prompt.suffix, "suffix")
        return prompt

    def truncated(self, prompt: Prompt, keep: int) -> Prompt:
        """Keep the last tokens, with the tokenizer's start token in place of the first of them."""
        if len(prompt.ids) <= keep:
            return prompt
        head = self._vocabulary.head[:keep] if self._vocabulary else []
        if prompt.ids[: len(head)] != head:
            head = []
        cut = len(prompt.ids) - keep + len(head)
        for start, file in prompt.images.items():
            if (
                start <= cut <= start + file.tokens
            ):  # an image stays whole or goes, with its markers
                cut = start + file.tokens + 1
        kept = {at - cut + len(head): file for at, file in prompt.images.items() if at > cut}
        _refuse_empty(ids := head + prompt.ids[cut:], "messages")
        return replace(prompt, ids=ids, text=None, images=kept)

    def decode_images(self, prompt: Prompt) -> list[PromptImage]:
        """This is slow, so call it once nothing else can refuse the job. Raises JobError."""
        vision = self._card.vision
        return [file.decode(at, vision) for at, file in prompt.images.items()] if vision else []

    def _from_prompt(self, source: PromptInput, options: PromptOptions) -> Prompt:
        if source.suffix and not self._card.decoding.traits.fills_gaps:
            message = f"{self._card.name} cannot see text after its output, so it takes no suffix."
            raise JobError("unsupported", message, "suffix")
        if isinstance(source.prompt, str):
            return self._from_text(source.prompt, source.suffix, options)
        return Prompt(list(source.prompt), self._suffix_ids(source.suffix) if source.suffix else [])

    def _from_chat(self, chat: ChatInput, options: PromptOptions) -> Prompt:
        files = check_images(chat.images, self._card)
        if (template := self.template) is None:
            self._vocabulary_for(
                "", "messages"
            )  # a template would not help a model with no tokenizer
            raise JobError("unsupported", NO_TEMPLATE, "messages")
        try:
            rendered = template.render(chat, options.thinking)
        except RecordError as error:
            raise JobError("invalid_request", error.message, error.param) from None
        text, skipped = rendered.text, 0

        def encode_from(start: int) -> list[int]:
            nonlocal skipped
            skipped = start
            return template.encode(rendered.part(start, len(text)) if start else rendered)

        ids = self._ids(text, "messages", options.keep, encode_from)
        first = template.encode(rendered.part(0, _START_CHARS)) if skipped else []
        if not (files and (vision := self._card.vision)):
            return Prompt(first + ids, text=text)
        self._check_places(rendered, vision.image_id, len(files))
        ids, placed = with_placeholders(ids, files, vision)
        return Prompt(first + ids, text=text, images={len(first) + n: f for n, f in placed.items()})

    def _check_places(self, rendered: RenderedChat, image_id: int, images: int) -> None:
        """A template that leaves an image out would move the later ones to the wrong places."""
        ids = self._vocabulary_for("", "messages").added_ids
        places = sum(ids[token] == image_id for token in rendered.control_tokens.values())
        if places != images:
            message = (
                f"The chat has {images} images, but the chat template of {self._card.name} wrote "
                f"places for {places}. Put images in user messages."
            )
            raise JobError("invalid_request", message, "messages")

    def _from_text(self, text: str, suffix: str | None, options: PromptOptions) -> Prompt:
        vocabulary = self._vocabulary_for(text, "prompt")
        fills_gaps = self._card.decoding.traits.fills_gaps
        after = self._suffix_ids(suffix or "") if fills_gaps else []
        # A word's token starts with its space, so a lone space before a gap would rule out
        # every word that could fill it.
        space_moved = bool(after) and text.endswith(" ") and bool(text[-2:-1].strip())
        space_moved &= not options.keep_space
        read = text[:-1] if space_moved else text
        own = self._ids(read, "prompt", options.keep, lambda at: vocabulary.encode(read[at:]))
        if not suffix:
            _refuse_empty(own, "prompt")
        ids = vocabulary.head + own + ([] if fills_gaps else vocabulary.tail)
        # A gap at the start needs a token before it. In training, a text follows another's end.
        return Prompt(ids or list(self._card.end_ids[:1]), after, text, space_moved)

    def _suffix_ids(self, suffix: str) -> list[int]:
        """The ids after the output: the suffix, then the tokenizer's closing tokens."""
        vocabulary = self._vocabulary_for(suffix, "suffix")
        self._refuse_long(vocabulary, suffix, "suffix")
        return vocabulary.encode_continuation(suffix) + vocabulary.tail

    def _ids(
        self, text: str, param: str, keep: int | None, encode_from: Callable[[int], list[int]]
    ) -> list[int]:
        """All of the text's ids, or with `keep` at least that many of the last."""
        vocabulary = self._vocabulary_for(text, param)
        if keep is None or keep > self._card.context_length:  # then it must fit as it is
            self._refuse_long(vocabulary, text, param)
            return encode_from(0)
        if (ids := vocabulary.last_ids(text, keep, self._max_chars, encode_from)) is None:
            message = (
                f"The text cannot be truncated: its last {self._max_chars} characters, the most "
                f"that {self._card.name} reads, have no {keep} tokens after the end of a word. "
                "Shorten it."
            )
            raise JobError("context_length_exceeded", message, param)
        return ids

    def _vocabulary_for(self, text: str, param: str) -> Vocabulary:
        """Return the vocabulary, or raise JobError if it cannot encode this text."""
        if self._vocabulary is None:
            message = f"{self._card.name} has no tokenizer, so it takes token ids and no text."
            raise JobError("invalid_request", message, param)
        if not is_text(text):
            raise JobError("invalid_request", "The text is not valid Unicode.", param)
        return self._vocabulary

    def _refuse_long(self, vocabulary: Vocabulary, text: str, param: str) -> None:
        card = self._card
        if vocabulary.surely_exceeds(text[: self._max_chars], card.context_length):
            limit = f"{card.context_length} tokens"
        elif len(text) > self._max_chars:
            limit = f"{self._max_chars} characters"
        else:
            return
        message = (
            f"The text, of {len(text)} characters, has more than the {limit} "
            f"that {card.name} takes. Shorten it."
        )
        raise JobError("context_length_exceeded", message, param)

    def _check_ids(self, ids: list[int], param: str) -> None:
        card = self._card
        if (largest := max(ids, default=0)) >= card.vocab_size:
            message = (
                f"Token id {largest} is outside the vocabulary: "
                f"{card.name} has ids 0 to {card.vocab_size - 1}."
            )
            raise JobError("invalid_request", message, param)
        if card.mask_id in ids:
            message = f"Token id {card.mask_id} is the mask, which a prompt cannot hold."
            raise JobError("invalid_request", message, param)


def _refuse_empty(ids: list[int], param: str) -> None:
    if not ids:
        raise JobError("invalid_request", "The prompt is empty.", param)
