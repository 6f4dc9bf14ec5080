"""A web backend that submits jobs, streams them to a browser, and cancels them.

    uvicorn --app-dir examples/backend app:app --port 8080

It holds no state: a browser that reconnects, even to another copy, goes on from its last event.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Header, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from denoised.client import (
    AsyncClient,
    AsyncJob,
    Delta,
    DenoisedError,
    Error,
    InvalidRequest,
    JobLost,
    Reply,
)

client = AsyncClient()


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
async def submit(question: Question) -> dict[str, str]:
    messages = [{"role": "user", "content": question.text}]
    job = await client.submit(messages, max_tokens=question.max_tokens, skip_special_tokens=True)
    # The id is random, and whoever has it may read the job. Tie it to your own users here.
    return {"id": job.id}


@app.get("/jobs/{job_id}/events")
async def events(
    job_id: str, last_event_id: Annotated[str | None, Header()] = None
) -> StreamingResponse:
    frames = _frames(client.job(job_id), last_event_id)
    return StreamingResponse(frames, media_type="text/event-stream")


@app.delete("/jobs/{job_id}", status_code=202)
async def cancel(job_id: str) -> None:
    await client.job(job_id).abort()


@app.exception_handler(DenoisedError)
async def refuse(_: Request, error: DenoisedError) -> JSONResponse:
    if isinstance(error, InvalidRequest):
        return JSONResponse({"detail": str(error)}, 400)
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
