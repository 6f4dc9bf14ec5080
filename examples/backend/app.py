"""A web backend for two tenants: it streams their jobs, hears of the endings, and reports usage.

    hooks=http://127.0.0.1:8080/webhooks
    export ACME_WEBHOOK_SECRET=$(denoised webhooks add $hooks/acme --tenant acme)
    export GLOBEX_WEBHOOK_SECRET=$(denoised webhooks add $hooks/globex --tenant globex)
    uvicorn --app-dir examples/backend app:app --port 8080

A browser that reconnects, even to another copy of the backend, goes on from its last event.
"""

import json
import math
import os
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Cookie, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel, Field
from standardwebhooks import Webhook, WebhookVerificationError

from denoised.client import (
    AsyncClient,
    AsyncJob,
    Delta,
    DenoisedError,
    Error,
    InvalidRequest,
    JobLost,
    RateLimited,
    Reply,
    UsageTotal,
)

Tenant = Literal["acme", "globex"]
# This stands for your login. Here anyone may pick a tenant, by a cookie.
SignedIn = Annotated[Tenant, Cookie()]

client = AsyncClient()
endings: dict[str, dict[str, Any]] = {}  # by event id. This stands for your database


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with client:
        yield


app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)


class Question(BaseModel):
    text: str = Field(min_length=1, max_length=10_000)
    max_tokens: int = Field(default=256, ge=1, le=4096)


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.post("/jobs", status_code=202)
async def submit(question: Question, tenant: SignedIn = "acme") -> dict[str, str]:
    job = await client.submit(
        [{"role": "user", "content": question.text}],
        rid=f"{tenant}.{uuid.uuid4().hex}",
        tenant=tenant,
        notify="denoised.webhooks",
        max_tokens=question.max_tokens,
        skip_special_tokens=True,
    )
    return {"id": job.id}


async def own_job(job_id: str, tenant: SignedIn = "acme") -> AsyncJob:
    """The client can read any job, so the backend keeps tenants apart."""
    job = client.job(job_id)
    if not job.id.startswith(f"{tenant}."):
        raise HTTPException(404, "There is no such job.")
    return job


OwnJob = Annotated[AsyncJob, Depends(own_job)]


@app.get("/jobs/{job_id}/events")
async def events(
    job: OwnJob, last_event_id: Annotated[str | None, Header()] = None
) -> StreamingResponse:
    frames = _frames(job, last_event_id)
    return StreamingResponse(frames, media_type="text/event-stream")


@app.delete("/jobs/{job_id}", status_code=202)
async def cancel(job: OwnJob) -> None:
    await job.abort()


@app.post("/webhooks/{tenant}", status_code=204)
async def webhook(tenant: Tenant, request: Request) -> None:
    """A gateway posts each ending here, whether or not a browser is still listening."""
    signature = Webhook(os.environ[f"{tenant.upper()}_WEBHOOK_SECRET"])
    try:
        event = signature.verify(await request.body(), dict(request.headers))
    except WebhookVerificationError:
        raise HTTPException(400, "The signature is wrong.") from None
    endings[event["id"]] = event  # a repeat has the same id


@app.get("/endings")
async def list_endings(tenant: SignedIn = "acme") -> list[dict[str, Any]]:
    return [event for event in endings.values() if event["data"].get("tenant") == tenant]


@app.get("/usage")
async def usage(tenant: SignedIn = "acme") -> list[UsageTotal]:
    """This month's jobs and tokens, by day."""
    return await client.usage(tenant=tenant, since=datetime.now(UTC).date().replace(day=1))


@app.exception_handler(DenoisedError)
async def refuse(_: Request, error: DenoisedError) -> JSONResponse:
    if isinstance(error, InvalidRequest):
        return JSONResponse({"detail": str(error)}, 400)
    if isinstance(error, RateLimited):
        wait = {"Retry-After": str(math.ceil(error.retry_after_s))}
        return JSONResponse({"detail": str(error)}, 429, wait)
    return JSONResponse({"detail": "The queue is busy or down. Try again."}, 503)


async def _frames(job: AsyncJob, cursor: str | None) -> AsyncIterator[str]:
    """Each frame's id is the job's cursor, which the browser sends back when it reconnects."""
    yield "retry: 500\n\n"
    try:
        async for event in job.events(after=cursor, timeout=30):
            match event:
                case Delta(text=text):
                    yield f"id: {job.cursor}\ndata: {json.dumps(text)}\n\n"
                case Reply(finish_reason=reason) | Error(message=reason):
                    yield f"event: end\ndata: {json.dumps(reason)}\n\n"
    except (JobLost, InvalidRequest):
        yield 'event: end\ndata: "There is no such job."\n\n'
    except DenoisedError:  # a long wait, or an outage
        return  # the browser comes back by itself
