"""Events as Diffulex's HTTP front end spells them. Our additions are not part of this form."""

import json
from typing import Any

from denoised.protocol.events import Delta, Error, Reply, ServingEvent

_METRICS = ("engine_decode_time_s", "engine_decode_tokens", "engine_decode_tps")
_OUTPUT = ("text", "token_ids", "nfe")


def http_form(event: ServingEvent) -> dict[str, Any]:
    if isinstance(event, Error):
        return {"event": "error", "id": event.rid, "message": event.message}
    if isinstance(event, Reply):
        form = _pick(event, *_OUTPUT, "finish_reason")
        form["full_text"] = event.text if event.full_text is None else event.full_text
        full_ids = event.full_token_ids
        form["full_token_ids"] = event.token_ids if full_ids is None else full_ids
    elif isinstance(event, Delta):
        form = {"event": "append"} | _pick(event, "token_offset", *_OUTPUT, "finished")
    else:
        window = ("token_offset", "absolute_start", "absolute_end")
        form = {"event": "buffer_snapshot"} | _pick(event, *window, *_OUTPUT, "finished")
    return form | {name: value for name in _METRICS if (value := getattr(event, name)) is not None}


def generate_sse(event: ServingEvent) -> str:
    """The frame that `POST /generate` streams for an event."""
    form = http_form(event)
    form.setdefault("event", "final")
    return f"data: {json.dumps(form, ensure_ascii=False)}\n\n"


def _pick(event: ServingEvent, *names: str) -> dict[str, Any]:
    return {"id": event.rid} | {name: getattr(event, name) for name in names}
