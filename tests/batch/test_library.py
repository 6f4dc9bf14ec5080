"""`denoised.batch` with no command around it."""

import json
import os
import threading
from pathlib import Path

import pytest

from denoised.batch import readers
from denoised.batch.options import OptionError, PromptOptions, ReadOptions, RunOptions
from denoised.batch.run import Batch, Started, Written
from denoised.batch.source import Source
from denoised.client import AsyncClient, RateLimited
from denoised.gateway.openai.protocol import read_messages


class Stop(Exception):
    pass


async def test_it_reports_to_its_callback_prints_nothing_and_resumes(
    tmp_path, redis_url, queue, start_worker, capfd
):
    start_worker()
    source, output, events = tmp_path / "in.jsonl", tmp_path / "out.jsonl", []
    source.write_text('"a"\n{"id": 2}\n"c"\n')

    def on_event(event):
        events.append(event)
        if len(events) == 2:
            raise Stop

    batch = Batch(
        Source(source, ReadOptions()),
        output,
        prompt_options=PromptOptions(),
        submit_options={"max_tokens": 2},
        run_options=RunOptions(window=1),
        read_messages=read_messages,
        on_event=on_event,
    )
    async with AsyncClient(redis_url, queue) as client:
        with pytest.raises(Stop):
            await batch.run(client)
        totals = await batch.run(client)
    progress = [(type(event), event.totals.rows) for event in events]
    assert progress == [(Started, 0), (Written, 1), (Started, 1), (Written, 2), (Written, 3)]
    assert (totals.rows, totals.failed, totals.tokens) == (3, 1, 4)
    texts = [json.loads(line)["text"] for line in output.read_text().splitlines()]
    assert texts == ["ab", None, "ab"]
    assert capfd.readouterr() == ("", "")


async def test_the_job_that_tries_the_options_waits_for_room(
    tmp_path, async_client, start_worker, monkeypatch
):
    start_worker()
    (tmp_path / "in.jsonl").write_text('"a"\n')
    submit, refusals = async_client.submit, [RateLimited("It is full.", "max_waiting", 1)]

    async def refuse_once(prompt, **options):
        if refusals and not options["rid"].startswith("batch-"):
            raise refusals.pop()
        return await submit(prompt, **options)

    monkeypatch.setattr(async_client, "submit", refuse_once)
    batch = Batch(
        Source(tmp_path / "in.jsonl", ReadOptions()),
        tmp_path / "out.jsonl",
        prompt_options=PromptOptions(),
        submit_options={"adapter_id": "nope"},
        run_options=RunOptions(),
        read_messages=read_messages,
    )
    with pytest.raises(OptionError, match="no adapter"):
        await batch.run(async_client)
    assert not refusals


async def test_no_file_is_read_or_written_on_the_event_loop(
    tmp_path, async_client, start_worker, monkeypatch
):
    start_worker()
    (tmp_path / "in.jsonl").write_text('"a"\n' * 40)
    batch = Batch(
        Source(tmp_path / "in.jsonl", ReadOptions()),
        tmp_path / "out.jsonl",
        prompt_options=PromptOptions(),
        submit_options={"max_tokens": 1},
        run_options=RunOptions(),
        read_messages=read_messages,
    )
    threads = set()

    def noting(call):
        def noted(first, *args, **more):
            if not str(first).endswith(".lua"):
                threads.add(threading.current_thread())
            return call(first, *args, **more)

        return noted

    for place, name in ((Path, "open"), (os, "fsync"), (readers, "loads")):
        monkeypatch.setattr(place, name, noting(getattr(place, name)))
    assert (await batch.run(async_client)).rows == 40
    assert threads and threading.current_thread() not in threads
