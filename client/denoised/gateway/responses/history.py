"""Assembling a response's conversation: earlier responses, item references, and truncation."""

import re
from bisect import bisect_left
from typing import Any

from pydantic_core import to_json

from denoised.client import ModelInfo, SubmitOptions
from denoised.gateway.caller import Caller
from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError, invalid, redis_unavailable
from denoised.gateway.memory import COPIES, charge, offload, temporary_charge
from denoised.gateway.queue import Queue
from denoised.gateway.registry import Model, ModelRegistry
from denoised.gateway.responses.events import read_so_far
from denoised.gateway.responses.protocol import Item, check_size, messages_of
from denoised.gateway.responses.store import StoredResponse, load, read
from denoised.gateway.tokenizer import run_tokenizer
from denoised.gateway.web.request import RequestContext
from denoised.protocol.commands import ChatInput
from denoised.protocol.limits import MAX_IMAGES
from denoised.protocol.records import quoted

MAX_RESPONSES = 1024

# An item id, as `OutputItem` builds it: the hex digits of the job's id, then the item's index.
_ITEM_ID = re.compile(r"(?:msg|rs|fc)_([0-9a-f]{32})[0-9a-f]{2,}")

Messages = list[dict[str, Any]]

_SPARE_TOKENS = 16  # a worker may add a few to the template's, such as an empty thought
_MAX_CHARS_PER_TOKEN = 64


async def previous_turns(
    gateway: Gateway, ctx: RequestContext, response_id: str
) -> list[dict[str, Any]]:
    """Return a previous response's conversation, with its output as the last turn."""
    param = "previous_response_id"
    stored = await load(gateway.registry, ctx.caller, response_id, param)
    response = (await read_so_far(stored)).response()
    if response["status"] in ("queued", "in_progress"):
        raise invalid("The previous response has not ended. Wait for it, or cancel it.", param)
    return stored.record.messages + messages_of(map(Item.model_validate, response["output"]))


async def resolve_references(
    registry: ModelRegistry, caller: Caller, items: list[Item], max_body_bytes: int
) -> list[Item]:
    """Replace each item reference with the stored output item. Raises GatewayError.

    An item of another API key is reported as not found.
    """
    names, rids = await offload(lambda: _references(items))
    if not names:
        return items
    if len(rids) > MAX_RESPONSES:
        message = f"input refers to {len(rids)} responses; the limit is {MAX_RESPONSES}."
        raise invalid(f"{message} Send the items' contents.", "input")
    outputs: dict[str, dict[str, Any]] = {}
    wanted, home = set(names), None
    for rid in rids:
        with temporary_charge():
            if (stored := await _find(registry, caller, rid, home)) is None:
                break
            home, output = stored.queue, (await read_so_far(stored)).response()["output"]
        kept = {item["id"]: _without_logprobs(item) for item in output if item["id"] in wanted}
        charge(COPIES * len(to_json(kept)))
        outputs |= kept
    return await offload(lambda: _replace_references(items, names, outputs, max_body_bytes))


def _references(items: list[Item]) -> tuple[list[str], dict[str, None]]:
    """Return the ids of the referenced items, and the ids of the jobs that made them."""
    names = [name for item in items if (name := item.reference()) is not None]
    return names, {f"resp_{id_[1]}": None for name in names if (id_ := _ITEM_ID.fullmatch(name))}


def _without_logprobs(item: dict[str, Any]) -> dict[str, Any]:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def _replace_references(
    items: list[Item], names: list[str], outputs: dict[str, dict[str, Any]], max_body_bytes: int
) -> list[Item]:
    """Substitute the items that were found, by id, for their references. Raises GatewayError."""
    for name in names:
        if name not in outputs:
            message = f"There is no item {quoted(name, 240)}. Its response may have expired."
            raise GatewayError("not_found", f"{message} Send the item's contents.", "input")
        if outputs[name]["status"] == "in_progress":
            raise invalid(f"The item {name} is still being written. Wait for it.", "input")
    # Charge for every reference, since an item may be referenced many times.
    charge(COPIES * check_size((outputs[name] for name in names), max_body_bytes))
    found = {name: Item.model_validate(item) for name, item in outputs.items()}
    return [found.get(item.reference() or "", item) for item in items]


async def _find(
    registry: ModelRegistry, caller: Caller, rid: str, likeliest: Queue | None
) -> StoredResponse | None:
    """Search every queue for a stored response, since an item's id does not name its queue."""
    for is_fresh in (False, True):
        if is_fresh:
            await registry.refresh()
        for queue in sorted(registry.queues(), key=lambda queue: queue is not likeliest):
            if stored := await read(queue, caller, rid, "input"):
                return stored
    if not registry.all_shards_up:
        raise redis_unavailable()
    return None


async def truncate(model: Model, messages: Messages, options: SubmitOptions) -> Messages:
    """Drop the oldest turns until the prompt fits, for `truncation: "auto"`.

    If even the shortest conversation is too long, it is returned, and a worker refuses it.
    """
    tokenizer, limit = await model.tokenizer(), _prompt_limit(model.info, options)
    fields: dict[str, Any] = {k: v for k, v in options.items() if k in ChatInput.model_fields}
    if (thinking := options.get("thinking")) is not None:
        fields["chat_template_kwargs"] = fields["chat_template_kwargs"] | {
            "enable_thinking": thinking
        }

    def fits(cut: int) -> bool:
        kept = _kept_from(messages, cut)
        # A cheap lower bound: a template may drop reasoning and more, but not the user's text.
        said = (message["content"] for message in kept if message["role"] == "user")
        if sum(map(len, said)) > _MAX_CHARS_PER_TOKEN * limit:
            return False
        chat = ChatInput.model_validate({"messages": [*map(_without_pixels, kept)], **fields})
        text, room = tokenizer.render(chat), limit - model.info.image_tokens * len(chat.images)
        if len(text) > _MAX_CHARS_PER_TOKEN * room or len(chat.images) > MAX_IMAGES:
            return False
        try:
            return tokenizer.count(text, room + 1, add_special_tokens=False) <= room
        except GatewayError:  # it is too long to be tokenized
            return False

    def search() -> Messages:
        cuts = _cuts(messages)
        high, step = len(cuts) - 1, 1
        is_short = sum(len(message["content"]) for message in messages) <= 8 * limit
        if high == 0 or (is_short and fits(0)):
            return messages
        # Search from the end in doubling steps, so that the cost depends only on what is kept.
        while high > 0 and fits(cuts[max(high - step, 0)]):
            high, step = max(high - step, 0), 2 * step
        low = min(max(high - step, 0) + 1, high)
        return _kept_from(messages, cuts[bisect_left(cuts, True, low, high, key=fits)])

    return await run_tokenizer(search)


def _without_pixels(message: dict[str, Any]) -> dict[str, Any]:
    """The template needs only an image's place, so its data is not decoded for each try."""
    if isinstance(parts := message["content"], str):
        return message
    blank = {"type": "image_url", "image_url": {"url": b""}}
    return message | {"content": [blank if "image_url" in part else part for part in parts]}


def _prompt_limit(model: ModelInfo, options: SubmitOptions) -> int:
    """Return the most tokens for a prompt that leave room for the output.

    An output whose length is left to the worker, or could never fit, gets at most half the context.
    """
    context, wanted = model.context_length, options.get("max_tokens")
    output = min(wanted or model.default_max_tokens, model.max_output_tokens or context)
    if not wanted or output >= context:
        output = min(output, context // 2)
    block = (model.output_block > 1 and options.get("block_size")) or model.output_block
    return context - context % block - (output + -output % block) - _SPARE_TOKENS


def _cuts(messages: Messages) -> list[int]:
    """Return the indexes at which a truncated conversation may start.

    Those are user messages and, after the last of them, assistant messages. No cut separates a tool
    result from its call.
    """
    cuts, awaited, role = [], set[str](), "assistant"
    for index in range(len(messages) - 1, 0, -1):
        message = messages[index]
        if answered := message.get("tool_call_id"):
            awaited.add(answered)
        awaited -= {call["id"] for call in message.get("tool_calls") or ()}
        if message["role"] == "user":
            role = "user"
        if message["role"] == role and not awaited:
            cuts.append(index)
    return [0, *reversed(cuts)]


def _kept_from(messages: Messages, cut: int) -> Messages:
    """Keep the messages from `cut` on, every system message, and the last user message."""
    last = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=None)
    return [m for n, m in enumerate(messages) if n >= cut or n == last or m["role"] == "system"]
