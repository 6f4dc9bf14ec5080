"""Chat templates, rendered in a Jinja sandbox to the same text that transformers gives.

Only the template may write control tokens; a message that spells one must stay plain text. So
before rendering, each control token in the template is tagged: its first character is replaced by a
lone surrogate, which valid text cannot hold. Only tagged tokens are then encoded as tokens,
wherever a caller's text ends up, and however the template cuts and joins it.
"""

import json
import re
import secrets
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Encoding, Tokenizer

from denoised.protocol.commands import ChatInput, Message
from denoised.protocol.content import merged
from denoised.protocol.records import RecordError, is_text
from denoised.protocol.scan import check_json_counts
from denoised.tokenizer import markers
from denoised.tokenizer.vocabulary import Vocabulary

_FIRST_TAG = 0xD800
_TAG = re.compile("[\ud800-\udfff]")
_PIECE_CHARS = 2**16

NO_TEMPLATE = (
    "The model has no chat template, so it cannot take messages. "
    "Send a plain prompt, or start its workers with --chat-template."
)

# Put after the final message to find where it ends. The space shows whether the template trims.
_END_MARK = "DENOISED_FINAL_MESSAGE_ENDS_HERE "
_OWN_FIELDS = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
_OPEN_THOUGHT = markers.CHANNEL_OPEN + markers.CHANNEL_LABEL
# Limits on rendering. A template's output or time can be quadratic in the number of messages.
_MAX_CHARS, _MAX_CPU_S = 2**25, 10


@dataclass(frozen=True)
class RenderedChat:
    """A chat template's output, and where in it the template wrote control tokens."""

    text: str
    control_tokens: dict[int, str]  # character offset -> token

    def __len__(self) -> int:
        return len(self.text)

    def part(self, start: int, stop: int) -> "RenderedChat":
        """Return a slice of the text, with the control tokens that lie wholly inside it."""
        tokens = self.control_tokens.items()
        inside = {at - start: token for at, token in tokens if start <= at <= stop - len(token)}
        return RenderedChat(self.text[start:stop], inside)


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches the longest of the spellings, as a tokenizer does."""
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Tags:
    """Tags control tokens, and finds them again in the rendered text."""

    def __init__(self, whole: Collection[str], built: Collection[str] = ()) -> None:
        """The template holds the `whole` tokens as they are, and joins the `built` from parts."""
        self._whole = any_of(whole)
        starts = {token[:n] for token in built for n in range(1, len(token))}
        self._start = re.compile(rf"(?:{any_of(starts).pattern})\Z")
        meanings = {token: [token] for token in whole}
        meanings |= {start: [t for t in built if t.startswith(start)] for start in starts}
        self._tags = {part: chr(_FIRST_TAG + n) for n, part in enumerate(meanings)}
        self._patterns = {tag: any_of(meanings[part]) for part, tag in self._tags.items()}
        self._untagged = {tag: part[0] for part, tag in self._tags.items()}

    def tag(self, text: str, only: re.Pattern[str] | None = None) -> str:
        """Tag the whole tokens in the text, or `only` some of them."""
        return (only or self._whole).sub(self._tagged, text)

    def tag_literal(self, literal: str) -> str:
        """Tag a string of the template. Its end may begin a token, as in `'<|' + role + '|>'`."""
        return self._start.sub(self._tagged, self.tag(literal))

    def untag(self, text: str) -> RenderedChat:
        """Restore the rendered text, and record where its tagged tokens are."""
        # In pieces, because a regex search holds the GIL.
        starts = range(0, len(text), _PIECE_CHARS)
        pieces = (text[at : at + _PIECE_CHARS] for at in starts)
        plain = "".join(_TAG.sub(self._plain, piece) for piece in pieces)
        tags = (tag for at in starts for tag in _TAG.finditer(text, at, at + _PIECE_CHARS))
        known = (tag for tag in tags if tag[0] in self._patterns)
        found = (self._patterns[tag[0]].match(plain, tag.start()) for tag in known)
        return RenderedChat(plain, {token.start(): token[0] for token in found if token})

    def _plain(self, tag: re.Match[str]) -> str:
        return self._untagged.get(tag[0], tag[0])

    def _tagged(self, found: re.Match[str]) -> str:
        return self._tags[found[0]] + found[0][1:]


class ChatEncoder:
    """Encodes a rendered chat. A control token that the template did not write is plain text."""

    def __init__(self, vocabulary: Vocabulary, control: Collection[str]) -> None:
        self._vocabulary = vocabulary
        self._control = {vocabulary.added_ids[token]: token for token in control}
        self._alias = "\0" + secrets.token_hex(16)  # prefixed to each real control token

    def encode(self, chat: RenderedChat) -> list[int]:
        encoding = self._vocabulary.encode_with_offsets(chat.text)
        if self._is_faithful(encoding, chat):
            return self._vocabulary.without_mask(encoding.ids)
        places = [0, *chat.control_tokens, len(chat.text)]
        aliased = self._alias.join(chat.text[a:b] for a, b in pairwise(places))
        tokenizer, real_ids = self._aliased_tokenizer
        ids = []
        for token in tokenizer.encode_batch_fast([aliased], add_special_tokens=False)[0].ids:
            if token in real_ids:
                ids.append(real_ids[token])
            elif token in self._control and token != self._vocabulary.unknown_id:
                ids += self._vocabulary.letters(token)  # the vocabulary has it as a piece too
            else:
                ids.append(token)
        return self._vocabulary.without_mask(ids)

    def _is_faithful(self, encoding: Encoding, chat: RenderedChat) -> bool:
        """Whether the template wrote every control token that the usual encoding has."""
        for index, token in enumerate(encoding.ids):
            if (spelling := self._control.get(token)) is None:
                continue
            start, end = encoding.token_to_chars(index) or (0, 0)
            if token == self._vocabulary.unknown_id and spelling not in chat.text[start:end]:
                continue  # it stands for a character that the vocabulary lacks
            if spelling not in map(chat.control_tokens.get, range(start, end)):
                return False
        return True

    @cached_property
    def _aliased_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that matches control tokens only by their aliases, and a map to the real ids.

        It shares the model, which is the large part. Encoding the text between the tokens piece by
        piece would give other ids, as a tokenizer may treat the start of a text differently.
        """
        usual = self._vocabulary.backend
        tokenizer = Tokenizer(usual.model)
        tokenizer.normalizer, tokenizer.pre_tokenizer = usual.normalizer, usual.pre_tokenizer
        added = {}
        for token_id, token in usual.get_added_tokens_decoder().items():
            if token_id in self._control:
                sides = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                added[token_id] = AddedToken(self._alias + token.content, normalized=False, **sides)
            elif token_id != self._vocabulary.mask_id:
                added[token_id] = token
        tokenizer.add_tokens(list(added.values()))
        ids = {token.content: n for n, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {ids[token.content]: real for real, token in added.items()}


@dataclass(frozen=True)
class _Compiled:
    template: Template  # its control tokens are tagged
    tags: Tags
    assistant_markers: re.Pattern[str]
    encoder: ChatEncoder


class ChatTemplate:
    """Turns a chat into text, and that into token ids. Threads may share it."""

    def __init__(self, source: str, special_tokens: dict[str, str], vocabulary: Vocabulary) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self._vocabulary = vocabulary
        channel = markers.CHANNEL_OPEN
        self._has_thought_channel = channel in source or channel in vocabulary.added_ids

    def reads(self, variable: str) -> bool:
        """Whether the template's source mentions this variable."""
        return variable in self._source

    def render(self, chat: ChatInput, thinking: bool | None = None) -> RenderedChat:
        """Render a chat. `thinking` overrides its `enable_thinking` kwarg. Raises RecordError."""
        _check(chat)
        try:
            compiled = self._compiled
        except Exception as error:  # a template is a program, and can raise anything
            raise _failure(str(error)) from error
        tags = compiled.tags
        messages = [_as_dict(message, compiled) for message in chat.messages]
        variables = {
            **self._variables(tags),
            **chat.chat_template_kwargs,
            **({} if thinking is None else {"enable_thinking": thinking}),
            "messages": messages,
            # A model that is shown tools will call them.
            "tools": None if chat.tool_choice == "none" else chat.tools or None,
            "add_generation_prompt": _wants_generation_prompt(chat),
        }
        final_content = messages[-1]["content"]
        if chat.continue_final_message:
            if not isinstance(final_content, str):
                message = "The final message has an image, so it cannot be continued."
                raise RecordError(message, "continue_final_message")
            messages[-1]["content"] += _END_MARK
        try:
            text = _rendered(compiled.template, variables)
        except RecordError:
            raise
        except Exception as error:
            raise _failure(tags.untag(str(error)).text) from error
        if chat.continue_final_message:
            text = _cut_at_mark(text, final_content)
        elif variables["add_generation_prompt"] and not variables.get("enable_thinking"):
            text += self._empty_thought(text, tags)
        return tags.untag(text)

    def encode(self, chat: RenderedChat) -> list[int]:
        """Encode a rendered chat. No special tokens are added, since the template writes them."""
        return self._compiled.encoder.encode(chat)

    def _empty_thought(self, text: str, tags: Tags) -> str:
        """Return the empty thought that Gemma's prompt needs with thinking off, if it lacks one.

        The model would otherwise begin its output with it.
        """
        if not self._has_thought_channel:
            return ""
        if text.rstrip().endswith((tags.tag(markers.CHANNEL_CLOSE), tags.tag(_OPEN_THOUGHT))):
            return ""
        if markers.GEMMA_THINKING_ON in tags.untag(text).control_tokens.values():
            return ""  # this template thinks by default
        return tags.tag(f"{_OPEN_THOUGHT}\n{markers.CHANNEL_CLOSE}")

    def _variables(self, tags: Tags) -> dict[str, Any]:
        named = {name: tags.tag(token) for name, token in self._special_tokens.items()}
        return {**named, "documents": None}

    @cached_property
    def _compiled(self) -> _Compiled:
        """Compile on first use, so that a model with a broken template still serves plain prompts.

        Control tokens are the special tokens, and those added tokens that the template writes.
        """
        vocabulary = self._vocabulary
        candidates = vocabulary.control_candidates
        possible = {t for t in candidates if len(t) > 1 and t.strip() and t not in _ROLES}
        pattern = any_of(possible)
        literals = [getattr(*place) for place in _literals(_environment().parse(self._source))]
        literals += self._special_tokens.values()
        whole = {token for literal in literals for token in pattern.findall(literal)}
        if self._has_thought_channel:
            whole |= possible & {markers.CHANNEL_OPEN, markers.CHANNEL_CLOSE}
        built = set(pattern.findall(self._sample(Tags(whole))))
        special = {t for t in possible if vocabulary.added_ids[t] in vocabulary.special_ids}
        control = special | whole | built
        allowed = control.intersection(markers.ASSISTANT_MARKERS)
        tags = Tags(whole | allowed, built)
        return _Compiled(
            self._tagged(tags), tags, any_of(allowed), ChatEncoder(vocabulary, control)
        )

    def _tagged(self, tags: Tags) -> Template:
        environment = _environment()
        tree = environment.parse(self._source)
        for node, field in _literals(tree):
            setattr(node, field, tags.tag_literal(getattr(node, field)))
        return environment.from_string(tree)

    def _sample(self, tags: Tags) -> str:
        """Render short chats with each role, to find the tokens that are built from parts."""
        template, text = self._tagged(tags), ""
        variables = self._variables(tags) | {"tools": None, "add_generation_prompt": True}
        for role in _ROLES:
            for roles in ((role, "user"), ("user", "assistant", role)):
                messages = [{"role": each, "content": "a"} for each in roles]
                with suppress(Exception):  # most templates refuse some roles, or some orders
                    text += template.render(variables, messages=messages)
        return text


def _rendered(template: Template, variables: dict[str, Any]) -> str:
    pieces, size, deadline = [], 0, time.thread_time() + _MAX_CPU_S
    for piece in template.generate(variables):
        pieces.append(piece)
        size += len(piece)
        if size > _MAX_CHARS:
            raise _failure(f"it wrote over {_MAX_CHARS:,} characters, the limit.")
        if len(pieces) % 16 == 0 and time.thread_time() > deadline:
            raise _failure(f"it took over {_MAX_CPU_S} s, the limit. Send fewer messages.")
    return "".join(pieces)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "strftime_now": _strftime_now}
    return environment


def _literals(tree: nodes.Template) -> Iterator[tuple[nodes.Node, str]]:
    """Yield each node that holds literal text, with the name of the field that holds it."""
    yield from ((node, "data") for node in tree.find_all(nodes.TemplateData))
    yield from ((n, "value") for n in tree.find_all(nodes.Const) if isinstance(n.value, str))


def _check(chat: ChatInput) -> None:
    if not chat.messages:
        raise RecordError("The chat has no messages.", "messages")
    if chat.continue_final_message and chat.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt cannot both be true."
        raise RecordError(message, "continue_final_message")
    for name in _OWN_FIELDS:
        if name in chat.chat_template_kwargs:
            message = f"{name} belongs in the input itself, not in chat_template_kwargs."
            raise RecordError(message, "chat_template_kwargs")
    messages = [dict(message, content=message.text) for message in chat.messages]
    given = [messages, chat.tools, chat.chat_template_kwargs]
    if not _is_unicode(given):
        raise RecordError("The text is not valid Unicode.", "messages")
    _check_past_arguments(chat)


def _check_past_arguments(chat: ChatInput) -> None:
    """Limit the tool call arguments that are given as JSON text, since they will be parsed."""
    calls = (call for message in chat.messages for call in message.tool_calls or ())
    functions = (call.get("function", call) for call in calls)
    given = (function.get("arguments") for function in functions if isinstance(function, dict))
    try:
        check_json_counts(*(text.encode() for text in given if isinstance(text, str)))
    except RecordError as error:
        message = f"The arguments of the earlier tool calls are too large. {error.message}"
        raise RecordError(message, "messages") from None


def _is_unicode(value: Any) -> bool:
    """Whether no text in the value has a lone surrogate, which would pass for a tag."""
    if isinstance(value, dict):
        return all(map(_is_unicode, chain(value, value.values())))
    if isinstance(value, list | tuple):
        return all(map(_is_unicode, value))
    return not isinstance(value, str) or is_text(value)


def _failure(cause: str) -> RecordError:
    message = f"The model's chat template failed on these messages: {cause:.300}"
    return RecordError(message, "messages")


def _wants_generation_prompt(chat: ChatInput) -> bool:
    if chat.add_generation_prompt is None:
        return not chat.continue_final_message
    return chat.add_generation_prompt


def _as_dict(message: Message, compiled: _Compiled) -> dict[str, Any]:
    """Convert a message for the template. An assistant's own markers stay control tokens."""

    def tagged(text: str) -> str:
        is_own = message.role == "assistant"
        return compiled.tags.tag(text, compiled.assistant_markers) if is_own else text

    fields = message.model_dump()
    parts = [] if isinstance(message.content, str) else merged(message.content)
    if all(isinstance(part, str) for part in parts):
        fields["content"] = tagged(message.text)
    else:  # in transformers' format
        fields["content"] = [
            {"type": "text", "text": tagged(part)} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
    if message.reasoning_content is not None:
        # The second is the name that some templates read.
        fields["reasoning_content"] = fields["thinking"] = tagged(message.reasoning_content)
    if message.tool_calls:
        fields["tool_calls"] = [_past_call(call) for call in message.tool_calls]
    return fields


def _past_call(call: dict[str, Any]) -> dict[str, Any]:
    """Convert a tool call to OpenAI's format, with its arguments as the map templates expect."""
    function = call.get("function", call)  # a reply's own calls have no such wrapper
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise RecordError("A message has a tool call with no name.", "messages")
    arguments = _as_map(function.get("arguments"))
    return {"type": "function", **call, "function": {"name": name, "arguments": arguments}}


def _as_map(arguments: Any) -> dict[str, Any]:
    """Parse tool call arguments. Invalid ones go under one key, so the model sees its mistake."""
    value = arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments.strip() or "null")
            value = parsed if _is_unicode(parsed) else arguments
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"invalid_arguments": arguments}


def _cut_at_mark(text: str, final_content: str) -> str:
    """End the text where the final message's content ends, for `continue_final_message`."""
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark or final_content.strip() not in before:
        message = "The model's chat template changes the final message, so it cannot be continued."
        raise RecordError(message, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **rest: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **rest)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
