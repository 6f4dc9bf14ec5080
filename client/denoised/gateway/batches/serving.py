"""The routes under /v1/files and /v1/batches."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.responses import StreamingResponse

from denoised.gateway.batches.files import is_id, no_file
from denoised.gateway.batches.protocol import (
    BATCH_PREFIX,
    FILE_PREFIX,
    WINDOW_S,
    BatchList,
    BatchObject,
    BatchRequest,
    CreateBatch,
    DeletedFile,
    ExpiresAfter,
    FileList,
    FileObject,
    new_id,
)
from denoised.gateway.batches.scheduler import BatchScheduler
from denoised.gateway.batches.storage import PIECE_BYTES
from denoised.gateway.caller import Caller
from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError, invalid, unsupported
from denoised.gateway.idempotency import KEY_DOCS, Idempotency, Made
from denoised.gateway.memory import COPIES, charge, offload
from denoised.gateway.web.middleware import too_large
from denoised.gateway.web.request import (
    IDEMPOTENCY_KEY,
    RequestContext,
    get_context,
    read_body,
    read_json,
    request_docs,
)
from denoised.gateway.web.response import NO_STORE, HttpError, JsonResponse, response_docs
from denoised.protocol.records import explain, quoted
from denoised.store.files import PAGE, BatchRecord

_MAX_OPEN_BATCHES = 256  # of one tenant
_MAX_FILENAME = 255

_FileId = Annotated[str, Path(description="The id of a file.")]
_BatchId = Annotated[str, Path(description="The id of a batch.")]
_After = Annotated[str | None, Query(description="The list goes on after the entry with this id.")]
_FileLimit = Annotated[int, Query(ge=1, le=10_000, description="The most files to give.")]
_BatchLimit = Annotated[int, Query(ge=1, le=100, description="The most batches to give.")]
_Order = Annotated[Literal["asc", "desc"], Query(description="desc gives the newest first.")]
_Purpose = Annotated[str | None, Query(description="Give only batch or only batch_output files.")]

_EXPIRY_FIELDS = {f"expires_after[{name}]": name for name in ExpiresAfter.model_fields}
_UPLOAD_SCHEMA = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary", "description": "One request a line."},
        "purpose": {"type": "string", "enum": ["batch"], "description": "What the file is for."},
        **{
            field: ExpiresAfter.model_json_schema()["properties"][name]
            for field, name in _EXPIRY_FIELDS.items()
        },
    },
}

_Stored = TypeVar("_Stored")


def files_router(gateway: Gateway, scheduler: BatchScheduler) -> APIRouter:
    routes, files = APIRouter(prefix="/v1/files", tags=["Files"]), scheduler.files
    content = {"multipart/form-data": {"schema": _UPLOAD_SCHEMA}}

    @routes.post(
        "",
        openapi_extra={"requestBody": {"required": True, "content": content}},
        responses=response_docs(FileObject),
    )
    async def upload_file(request: Request) -> Response:
        """Upload the input of a batch."""
        ctx = get_context(request)
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise invalid("The body should be multipart/form-data, with `file` and `purpose`.")
        charge(COPIES * PIECE_BYTES)
        # Starlette keeps the file on disk, since the fields that may refuse it can follow it.
        async with request.form(max_files=1, max_fields=16, max_part_size=1024) as form:
            upload, filename = _checked_upload(form, gateway.settings.max_file_bytes)
            ttl_s = _read_fields(ctx, form).seconds
            await files.check_room(ctx.caller.tenant, upload.size or 0)
            file = await files.write(_pieces_of(upload), filename, "batch", ttl_s)
        await files.add(ctx.caller.tenant, file)
        return _json(file)

    @routes.get("", responses=response_docs(FileList))
    async def list_files(
        request: Request,
        after: _After = None,
        limit: _FileLimit = 10_000,
        order: _Order = "desc",
        purpose: _Purpose = None,
    ) -> Response:
        """List the tenant's files."""
        tenant = _tenant(request, "after", "limit", "order", "purpose")

        def wanted(record: bytes) -> FileObject | None:
            file = FileObject.model_validate_json(record)
            return file if purpose in (None, file.purpose) else None

        read = partial(files.store.page, tenant, ascending=order == "asc")
        return await _list(gateway, read, wanted, _checked_cursor(after, FILE_PREFIX), limit)

    @routes.get("/{file_id}", responses=response_docs(FileObject))
    async def retrieve_file(request: Request, file_id: _FileId) -> Response:
        """Describe a file."""
        return _json(await files.find(_tenant(request), file_id))

    @routes.get(
        "/{file_id}/content",
        responses={**response_docs(None), 200: {"content": {"application/octet-stream": {}}}},
    )
    async def download_file(request: Request, file_id: _FileId) -> Response:
        """Download a file."""
        file = await files.find(_tenant(request), file_id)
        charge(COPIES * min(file.bytes, PIECE_BYTES))
        rest = files.storage.read(file.id, file.bytes)
        first = await anext(rest, b"")  # before the status line, so that a failure is a 503

        async def pieces() -> AsyncIterator[bytes]:
            yield first
            async for piece in rest:
                yield piece

        headers = {"content-length": str(file.bytes), "content-disposition": "attachment"}
        return StreamingResponse(pieces(), 200, headers | NO_STORE, "application/octet-stream")

    @routes.delete("/{file_id}", responses=response_docs(DeletedFile))
    async def delete_file(request: Request, file_id: _FileId) -> Response:
        """Delete a file. A batch that reads it goes on."""
        await files.delete(_tenant(request), file_id)
        scheduler.wake()
        return _json(DeletedFile(id=file_id))

    return routes


def batches_router(gateway: Gateway, scheduler: BatchScheduler) -> APIRouter:
    routes, store = APIRouter(prefix="/v1/batches", tags=["Batches"]), scheduler.store

    async def answer(
        act: Callable[[str, str], Awaitable[BatchRecord | None]], tenant: str, batch_id: str
    ) -> Response:
        call = partial(act, tenant, batch_id)
        if is_id(batch_id, BATCH_PREFIX) and (record := await gateway.call_promptly(call)):
            return _json(BatchObject.of(record))
        message = f"There is no batch {quoted(batch_id)}. It may have expired."
        raise GatewayError("not_found", message)

    async def create(caller: Caller, body: CreateBatch, made: Made, source: FileObject) -> None:
        tenant = caller.tenant
        request = BatchRequest(
            id=made.id,
            key_id=caller.key_id,
            created_at=made.created_at,
            endpoint=body.endpoint,
            input_file_id=source.id,
            input_bytes=source.bytes,
            metadata=body.metadata,
            output_ttl_s=body.output_expires_after.seconds,
        ).model_dump_json()
        call = partial(
            store.create, tenant, made.id, source.id, request, WINDOW_S, _MAX_OPEN_BATCHES
        )
        match await gateway.call_promptly(call):
            case "no_input":
                raise no_file(source.id, "input_file_id")
            case "too_many":
                message = f"This tenant has {_MAX_OPEN_BATCHES} open batches, the limit."
                raise GatewayError("overloaded", f"{message} Wait for one to end, or cancel one.")

    @routes.post(
        "",
        openapi_extra=request_docs(CreateBatch) | KEY_DOCS,
        responses=response_docs(BatchObject),
    )
    async def create_batch(request: Request) -> Response:
        """Start a batch, which waits for workers if its model has none now."""
        ctx, tenant = get_context(request), _tenant(request)
        given = await offload(lambda: read_json(ctx))
        body = await offload(lambda: read_body(ctx, CreateBatch, given))
        ctx.ignore(f"output_expires_after.{n}" for n in body.output_expires_after.model_extra or ())
        key = await Idempotency.of(gateway, request, given)
        ctx.ignored.pop(IDEMPOTENCY_KEY, None)
        if key and (earlier := await key.earlier()):
            read = partial(store.read, tenant, earlier.id)
            if record := await gateway.call_promptly(read):
                return _json(BatchObject.of(record))
        source = await scheduler.files.find(tenant, body.input_file_id, "input_file_id")
        if source.purpose != "batch":
            raise invalid("The file is a batch's result, and not an upload.", "input_file_id")
        await scheduler.files.check_room(tenant, 0)  # its results are never refused
        made = Made(id=new_id(BATCH_PREFIX), created_at=int(time.time()))
        async with key.reserved(made) if key else nullcontext(made) as made:
            await create(ctx.caller, body, made, source)
        response = await answer(store.read, tenant, made.id)
        scheduler.wake()
        return response

    @routes.get("", responses=response_docs(BatchList))
    async def list_batches(
        request: Request, after: _After = None, limit: _BatchLimit = 20
    ) -> Response:
        """List the tenant's batches, newest first."""
        read = partial(store.page, _tenant(request, "after", "limit"))
        return await _list(
            gateway, read, BatchObject.of, _checked_cursor(after, BATCH_PREFIX), limit
        )

    @routes.get("/{batch_id}", responses=response_docs(BatchObject))
    async def retrieve_batch(request: Request, batch_id: _BatchId) -> Response:
        """Get a batch's current state."""
        return await answer(store.read, _tenant(request), batch_id)

    @routes.post("/{batch_id}/cancel", responses=response_docs(BatchObject))
    async def cancel_batch(request: Request, batch_id: _BatchId) -> Response:
        """Stop a batch, and keep the answers so far. One that has ended is returned unchanged."""
        response = await answer(store.cancel, _tenant(request), batch_id)
        scheduler.wake()
        return response

    return routes


def _tenant(request: Request, *known: str) -> str:
    """The request's tenant. Query parameters that are not `known` are reported as ignored."""
    ctx = get_context(request)
    ctx.ignore(name for name in request.query_params if name not in known)
    return ctx.caller.tenant


def _json(value: BaseModel) -> Response:
    return JsonResponse(value.model_dump(), headers=NO_STORE)


def _checked_upload(form: FormData, max_bytes: int) -> tuple[UploadFile, str]:
    if not isinstance(upload := form.get("file"), UploadFile):
        raise invalid("The body should have a whole `file`, with a file name.", "file")
    if (upload.size or 0) > max_bytes:
        raise HttpError(413, too_large(max_bytes))
    if not upload.size:
        raise invalid("The file is empty.", "file")
    if len(filename := upload.filename or "upload") > _MAX_FILENAME:
        raise invalid(f"The file's name has over {_MAX_FILENAME} characters, the limit.", "file")
    return upload, filename


def _read_fields(ctx: RequestContext, form: FormData) -> ExpiresAfter:
    """Check an upload's other fields, and return its expiry."""
    if form.get("purpose") != "batch":
        raise unsupported("purpose should be batch: no other route reads files.", "purpose")
    ctx.ignore(name for name in form if name not in ("file", "purpose", *_EXPIRY_FIELDS))
    given = {name: form[field] for field, name in _EXPIRY_FIELDS.items() if field in form}
    try:
        return ExpiresAfter.model_validate(given, strict=False)
    except ValidationError as error:
        raise invalid(f"expires_after.{explain(error, given).message}", "expires_after") from None


async def _pieces_of(upload: UploadFile) -> AsyncIterator[bytes]:
    while piece := await upload.read(PIECE_BYTES):
        yield piece


def _checked_cursor(after: str | None, prefix: str) -> str | None:
    if after and not is_id(after, prefix):
        raise invalid(f"after should be an id from the list, which starts with {prefix}.", "after")
    return after or None


async def _list(
    gateway: Gateway,
    read: Callable[[str | None], Awaitable[list[tuple[str, _Stored | None]]]],
    convert: Callable[[_Stored], FileObject | BatchObject | None],
    after: str | None,
    limit: int,
) -> Response:
    """One page of a list. `convert` gives None for an entry that is not wanted."""
    found: list[dict[str, Any]] = []
    while len(found) <= limit:
        page = await gateway.call_promptly(partial(read, after))
        entries = filter(None, (convert(record) for _, record in page if record))
        found += [entry.model_dump() for entry in islice(entries, limit + 1 - len(found))]
        if len(page) < PAGE:
            break
        after = page[-1][0]
    data = found[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(found) > limit}
    return JsonResponse({"object": "list", "data": data, **ends}, headers=NO_STORE)
