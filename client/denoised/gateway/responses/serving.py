"""The routes under /v1/responses, which start, read, cancel and delete a response."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Annotated, Self

from fastapi import APIRouter, Path, Query, Request, Response

from denoised.client import Conflict, DenoisedError, InvalidRequest
from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError, invalid
from denoised.gateway.group import JobGroup, JobRequest
from denoised.gateway.idempotency import KEY_DOCS, Idempotency, Made
from denoised.gateway.memory import offload
from denoised.gateway.queue import promptly
from denoised.gateway.registry import Model
from denoised.gateway.responses.events import (
    ResponseEventBuilder,
    ResponseStream,
    read_so_far,
    read_to_end,
)
from denoised.gateway.responses.history import (
    previous_turns,
    resolve_references,
    truncate,
)
from denoised.gateway.responses.protocol import (
    ResponsesRequest,
    check_call_ids,
    check_size,
    messages_of,
)
from denoised.gateway.responses.response_models import DeletedResponse, ResponseObject
from denoised.gateway.responses.store import ResponseRecord, StoredResponse, load, read
from denoised.gateway.web.request import (
    IDEMPOTENCY_KEY,
    RequestContext,
    get_context,
    read_json,
    request_docs,
)
from denoised.gateway.web.response import NO_STORE, JsonResponse, json_response, response_docs
from denoised.gateway.web.sampling import read_request
from denoised.protocol.commands import WEBHOOKS_ONLY

_ABORT_WAIT_S = 2.0  # an abort takes a worker one step, but there may be no worker

_Id = Annotated[str, Path(description="The id of a stored response.")]
_Stream = Annotated[bool, Query(description="Replay its events as a stream, and follow it.")]
_After = Annotated[int, Query(ge=-1, description="A stream starts after this `sequence_number`.")]


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(prefix="/v1/responses", tags=["Responses"])
    keep_alive_s = gateway.settings.keep_alive_s

    async def find(request: Request, response_id: str) -> StoredResponse:
        return await load(gateway.registry, get_context(request).caller, response_id)

    async def current(
        ctx: RequestContext, stored: StoredResponse, stream: bool, after: int = -1
    ) -> Response:
        if stream:
            following = gateway.follow(stored.queue, stored.rid)
            events = ResponseStream(stored, ctx, after)
            return events.stream(following, keep_alive_s, foreground=False)
        builder = await read_so_far(stored)
        return await json_response(builder.response, NO_STORE)

    @routes.post(
        "",
        openapi_extra=request_docs(ResponsesRequest) | KEY_DOCS,
        responses=response_docs(ResponseObject, streams=True),
    )
    async def create_response(request: Request) -> Response:
        """Answer an input, now or in the background."""
        ctx = get_context(request)
        body, key = await _read(gateway, request)
        if key:
            return await current(ctx, await create_once(gateway, ctx, body, key), body.stream)
        new = await NewResponse.prepare(gateway, ctx, body)
        if body.background and not body.stream:
            await new.submit()
            return await json_response(ResponseEventBuilder(new.stored).response)
        events = ResponseStream(new.stored, ctx)
        running = (
            new.submit_and_follow()
            if body.background
            else new.run(store=body.store, is_announced=events.has_begun)
        )
        if body.stream:
            return events.stream(running, keep_alive_s, foreground=not body.background)
        return await json_response((await read_to_end(new.stored, running, ctx)).response)

    @routes.get("/{response_id}", responses=response_docs(ResponseObject, streams=True))
    async def get_response(
        request: Request, response_id: _Id, stream: _Stream = False, starting_after: _After = -1
    ) -> Response:
        """Get a response's current state. With `stream=true`, replay its events and follow it."""
        ctx, stored = get_context(request), await find(request, response_id)
        known = {"stream", "starting_after"} if stream else {"stream"}
        ctx.ignore(name for name in request.query_params if name not in known)
        return await current(ctx, stored, stream, starting_after)

    @routes.post("/{response_id}/cancel", responses=response_docs(ResponseObject))
    async def cancel_response(request: Request, response_id: _Id) -> Response:
        """Abort a background response. One that has ended is returned unchanged."""
        return await json_response(
            (await cancel_stored(gateway, await find(request, response_id))).response
        )

    @routes.delete("/{response_id}", responses=response_docs(DeletedResponse))
    async def delete_response(request: Request, response_id: _Id) -> Response:
        """Erase a response, and abort it if it is running."""
        await delete_stored(gateway, await find(request, response_id))
        return JsonResponse({"id": response_id, "object": "response", "deleted": True})

    return routes


async def _read(gateway: Gateway, request: Request) -> tuple[ResponsesRequest, Idempotency | None]:
    """A request's body and, if it is for the background, any idempotency key."""
    ctx = get_context(request)
    given = await offload(lambda: read_json(ctx)) if IDEMPOTENCY_KEY in request.headers else None
    body = await offload(lambda: read_request(ctx, ResponsesRequest, given))
    key = None if given is None else await Idempotency.of(gateway, request, given)
    if key and not body.background:
        await key.earlier()  # it raises if the key has made a background response
        return body, None
    ctx.ignored.pop(IDEMPOTENCY_KEY, None)
    return body, key


async def create_once(
    gateway: Gateway, ctx: RequestContext, body: ResponsesRequest, key: Idempotency
) -> StoredResponse:
    """The background response that this key stands for, started if need be. Raises GatewayError.

    A failure erases no job, since another request with the key may have been given the response.
    """
    if made := await key.earlier():
        queue = gateway.registry.queue_named(made.queue)
        if stored := await read(queue, ctx.caller, made.id, None):
            await key.confirm(made)
            return stored
        if made.is_confirmed:
            message = "The response that this Idempotency-Key made was deleted, or has expired."
            raise GatewayError("not_found", message)
    new = await NewResponse.prepare(gateway, ctx, body)
    (job_request,) = await gateway.admit(new.model, ctx.caller, [new.job_request])
    submission, record = await offload(job_request.submission), new.stored.record
    own = Made(id=new.stored.rid, created_at=record.created_at, queue=new.model.queue.name)
    async with key.reserved(own) as made:
        if made.id != own.id:
            job_request.options["rid"] = made.id
            submission = await offload(job_request.submission)
        queue = gateway.registry.queue_named(made.queue)
        with suppress(Conflict):  # the job is there, as another version of the gateway built it
            await queue.submit(submission)
    stored = StoredResponse(queue, made.id, replace(record, created_at=made.created_at))
    await stored.save()
    await key.confirm(made)
    return stored


@dataclass(frozen=True)
class NewResponse:
    """A validated request for a response: its job, and the record to store beside it."""

    gateway: Gateway
    ctx: RequestContext
    model: Model
    job_request: JobRequest
    stored: StoredResponse

    @classmethod
    async def prepare(cls, gateway: Gateway, ctx: RequestContext, body: ResponsesRequest) -> Self:
        """Assemble the conversation, and choose the queue. Raises GatewayError."""
        options = await offload(lambda: body.options(ctx))
        max_bytes = gateway.settings.max_body_bytes
        items = await resolve_references(gateway.registry, ctx.caller, body.items(), max_bytes)
        messages = await offload(lambda: messages_of(items))
        if body.previous_response_id is not None:
            messages = await previous_turns(gateway, ctx, body.previous_response_id) + messages
        if not messages:
            raise invalid("input should not be empty.", "input")
        await offload(lambda: check_size(messages, max_bytes))
        await offload(lambda: check_call_ids(messages))
        model = await gateway.find(ctx.caller, body.model, may_wait=body.background)
        body.resolve_tier(await gateway.default_priority(ctx.caller, model))
        settings = {"model": model.name} | await offload(body.echo)
        record = ResponseRecord(owner=ctx.caller.owner, settings=settings, messages=messages)
        options["rid"] = rid = f"resp_{ctx.id}"
        if body.background:
            options["notify"] = WEBHOOKS_ONLY
        prompt = body.instructed(messages)
        if body.truncation == "auto":
            prompt = await truncate(model, prompt, options)
        job_request = JobRequest(prompt, options)
        return cls(gateway, ctx, model, job_request, StoredResponse(model.queue, rid, record))

    @asynccontextmanager
    async def run(
        self, *, store: bool, is_announced: Callable[[], bool]
    ) -> AsyncIterator[JobGroup]:
        """Run the job in the foreground. Leaving the block aborts it.

        On a failure, the record is erased unless `is_announced()`: a caller that never got the
        response's id could not delete it.
        """
        async with self.gateway.run(
            self.model, self.ctx.caller, [self.job_request], keep=store
        ) as group:
            try:
                if store:
                    await self.stored.save()
                yield group
            except BaseException:
                if store and not is_announced():
                    self.gateway.spawn(_erase(self.stored, has_left=not group.ended))
                raise

    async def submit(self) -> None:
        """Start the job in the background, and store its record."""
        await self.gateway.submit(self.model, self.ctx.caller, self.job_request)
        try:
            await self.stored.save()
        except BaseException:  # nobody has the id, so nobody else could delete it
            self.gateway.spawn(_discard(self.stored))
            raise

    @asynccontextmanager
    async def submit_and_follow(self) -> AsyncIterator[JobGroup]:
        """Start the job in the background, and follow it. Leaving the block does not abort it."""
        await self.submit()
        following = self.gateway.follow(self.stored.queue, self.stored.rid)
        async with AsyncExitStack() as stack:
            try:
                group = await stack.enter_async_context(following)
            except GatewayError:  # this gateway is full, and the caller will try again
                self.gateway.spawn(_discard(self.stored))
                raise
            yield group


async def cancel_stored(gateway: Gateway, stored: StoredResponse) -> ResponseEventBuilder:
    """Abort a background response, and return its state. Raises GatewayError."""
    if not stored.background:
        raise invalid("Only a background response can be cancelled. Close its connection instead.")
    job = stored.queue.client.job(stored.rid)

    async def stop() -> None:
        if await stored.mark_cancelled():
            await job.abort()

    # Shielded, or a response marked as cancelled could keep running.
    await promptly(asyncio.shield(gateway.spawn(stop())))
    with suppress(DenoisedError):
        await job.result(_ABORT_WAIT_S)
    return await read_so_far(stored)


async def delete_stored(gateway: Gateway, stored: StoredResponse) -> None:
    """Erase a response. If its job is still running, abort that too."""
    try:
        # Try this first: a needless abort counts as backlog, and wakes idle workers.
        await stored.forget()
    except InvalidRequest:
        gateway.spawn(_discard(stored))
        await stored.erase()


async def _erase(stored: StoredResponse, *, has_left: bool) -> None:
    """Erase the record and, if the caller has disconnected, the job once it ends."""
    with suppress(DenoisedError, TimeoutError):  # it expires anyway
        await stored.erase()
        if has_left:
            await stored.queue.client.job(stored.rid).forget(when_ended=True)


async def _discard(stored: StoredResponse) -> None:
    """Abort the job, and erase it once it ends."""
    job = stored.queue.client.job(stored.rid)
    with suppress(DenoisedError):  # what is left expires
        await job.abort()
        await job.forget(when_ended=True)
