"""The playground, a page that shows a model denoising.

Its files are in `static/`. The routes under /playground are for the page alone, and may change.
"""

from collections.abc import AsyncGenerator
from importlib.resources import files
from itertools import takewhile
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from denoised.client import ModelInfo, Reply, Snapshot, SubmitOptions
from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError, invalid
from denoised.gateway.group import JobRequest
from denoised.gateway.memory import offload
from denoised.gateway.openai.protocol import Messages
from denoised.gateway.web.request import Body, RequestContext, get_context, read_body
from denoised.gateway.web.response import DONE, NO_STORE, EventStream, JsonResponse, frame
from denoised.gateway.web.unsupported import reject_unsupported
from denoised.tokenizer.vocabulary import Vocabulary

_BROKEN = "\ufffd"
_MAX_RUN_TOKENS = 8  # tokens may end inside a character several times in a row

Cell = str | None  # the text of one token; None for a mask

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (  # the page's Content-Security-Policy
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",  # the images that a user attaches
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # the browser then refuses to parse a string as markup
)
_HEADERS = {"content-security-policy": "; ".join(_POLICY), "cache-control": "no-cache"}


class RunRequest(Body):
    """The body of /playground/run."""

    model: str = ""
    messages: Messages | None = None
    prompt: str | None = None
    suffix: str | None = None
    max_tokens: int = Field(ge=1, le=1024)  # every step sends the whole canvas through the queue
    temperature: float | None = None
    accept_threshold: float | None = None
    json_schema: str | None = None


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    folder = files("denoised.gateway") / "static"
    assets = {
        file.name: (file.read_bytes(), kind)
        for file in folder.iterdir()
        if (kind := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return await asset("index.html")

    @routes.get("/static/{name}")
    async def asset(name: str) -> Response:
        if name not in assets:
            raise GatewayError("not_found", "There is no such file.")
        content, kind = assets[name]
        return Response(content, media_type=kind, headers=_HEADERS)

    async def list_models(request: Request) -> list[dict[str, Any]]:
        limits = await gateway.limits(get_context(request).caller.tenant)
        return [
            {
                "name": model.name,
                "chats": model.info.has_chat_template,
                "fills_gaps": model.info.fills_gaps,
                "takes_images": "image" in model.info.input_modalities,
            }
            for model in await gateway.registry.live_models()
            if limits.allows(model.name)
        ]

    @routes.get("/playground/models")
    async def models(request: Request) -> Response:
        return JsonResponse({"models": await list_models(request)}, headers=NO_STORE)

    @routes.get("/playground/fleet")
    async def fleet(request: Request) -> Response:
        get_context(request).caller.check_operator()
        answer = {"models": await list_models(request), "queues": gateway.registry.statuses()}
        return JsonResponse(answer, headers=NO_STORE)

    @routes.post("/playground/run")
    async def run(request: Request) -> Response:
        ctx = get_context(request)
        frames = _frames(gateway, ctx, await offload(lambda: read_body(ctx, RunRequest)))
        return EventStream(frames, gateway.settings.keep_alive_s)

    return routes


async def _frames(
    gateway: Gateway, ctx: RequestContext, run: RunRequest
) -> AsyncGenerator[bytes, None]:
    job_request = await offload(lambda: _job_spec(run))
    model = await gateway.find(ctx.caller, run.model)
    vocabulary = (await model.tokenizer()).vocabulary
    frames = FrameBuilder(vocabulary, model.info, run.max_tokens, run.prompt)
    async with gateway.run(model, ctx.caller, [job_request]) as group:
        async for _, event in group:
            if isinstance(event, Snapshot):
                yield frame(frames.draft(event))
            elif isinstance(event, Reply):
                yield frame(frames.last(event)) + DONE


def _job_spec(run: RunRequest) -> JobRequest:
    reject_unsupported(run.model_extra or {})
    if (run.messages is None) == (run.prompt is None):
        raise invalid("Give either messages or a prompt.")
    prompt: Any = [message.record() for message in run.messages] if run.messages else run.prompt
    options: SubmitOptions = {
        "stream_mode": "denoise",  # with deltas, so that a worker's death is only a pause
        "suffix": run.suffix,
        "max_tokens": run.max_tokens,
        "accept_threshold": run.accept_threshold,
        "structured_outputs": {"json": run.json_schema} if run.json_schema else None,
        "skip_special_tokens": True,
    }
    if run.temperature is not None:
        options["temperature"] = run.temperature
    return JobRequest(prompt, options)


class FrameBuilder:
    """Turns a job's events into the page's frames, each of which lists the cells that changed."""

    def __init__(
        self, vocabulary: Vocabulary, model: ModelInfo, max_tokens: int, prompt: str | None
    ) -> None:
        self._vocabulary = vocabulary
        self._model = model
        self._max_tokens = max_tokens
        # A worker moves the prompt's last space into the gap, and the page already shows it.
        self._known_start = " " if prompt and prompt.endswith(" ") else ""
        self._texts: dict[tuple[int, ...], str] = {}
        self._canvas: list[int] = []
        self._cells: list[Cell] = []
        self._kept = 0  # cells that can no longer change

    def draft(self, snapshot: Snapshot) -> dict[str, Any]:
        self._canvas[snapshot.token_offset :] = snapshot.token_ids
        ids = self._canvas[: self._max_tokens]
        ids = ids[
            : min((ids.index(end) for end in self._model.end_ids if end in ids), default=None)
        ]
        # On a model without masks, tokens that are not final are only guesses.
        settled = (snapshot.final_count or 0) if self._model.mask_id is None else len(ids)
        frame = self._frame(ids, snapshot.nfe, settled)
        # A token's text depends on the next few tokens, which may complete its character.
        kept = max(min(snapshot.final_count or 0, len(ids)) - _MAX_RUN_TOKENS, 0)
        while kept and self._cells[kept - 1] == "":  # inside a character of several tokens
            kept -= 1
        self._kept = kept
        return frame

    def last(self, reply: Reply) -> dict[str, Any]:
        ending = {
            "text": (reply.chat.content or "") if reply.chat else reply.text,
            "tokens": len(reply.token_ids),
            "steps": reply.nfe,
            "seconds": reply.timing.total_ms / 1000 if reply.timing else 0,
            "finish_reason": reply.finish_reason,
            "ignored": reply.warnings,
        }
        self._kept = 0  # a stop or an end token may cut the final tokens
        return self._frame(reply.token_ids, reply.nfe, len(reply.token_ids)) | {"ending": ending}

    def _frame(self, ids: list[int], step: int, settled: int) -> dict[str, Any]:
        old, cells = self._cells, self._decode_cells(ids)
        if cells and cells[0] and not self._kept:
            cells[0] = cells[0].removeprefix(self._known_start)
        self._cells = cells
        fresh = enumerate(cells[self._kept :], self._kept)
        changes = [(n, cell) for n, cell in fresh if old[n : n + 1] != [cell]]
        return {
            "step": step,
            "settled": settled,
            "length": len(cells),
            "changes": changes,
            "has_masks": self._model.mask_id is not None,
        }

    def _decode_cells(self, ids: list[int]) -> list[Cell]:
        """Decode a cell for each id. A character of several tokens goes in the last one's."""
        cells = self._cells[: min(self._kept, len(ids))]
        while (start := len(cells)) < len(ids):
            if ids[start] == self._model.mask_id:
                cells.append(None)
            else:
                run = self._whole_characters(ids[start : start + _MAX_RUN_TOKENS])
                cells += [""] * (len(run) - 1) + [self._text(run)]
        return cells

    def _whole_characters(self, ids: list[int]) -> tuple[int, ...]:
        """The fewest leading tokens that decode cleanly, or else just the first."""
        decided = tuple(takewhile(lambda token: token != self._model.mask_id, ids))
        runs = (decided[: count + 1] for count in range(len(decided)))
        return next((run for run in runs if _BROKEN not in self._text(run)), decided[:1])

    def _text(self, run: tuple[int, ...]) -> str:
        if run not in self._texts:
            visible = self._vocabulary.visible(run, skip_special=True)
            self._texts[run] = self._vocabulary.decode_continuation(visible)
        return self._texts[run]
