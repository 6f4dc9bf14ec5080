"""A gateway's memory while a large file is uploaded, downloaded and run as a batch.

    python -m benchmarks.files --megabytes 200

The caller is OpenAI's SDK. The worker's model is the tests' scripted one, which costs nothing.
It exits with 1 if the upload adds 50 MB or more.
"""

import argparse
import hashlib
import json
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path

import openai

from tests.gateway.batches.sdk import ENDINGS, line
from tests.gateway.web import COMPLETIONS, http
from tests.support.gateways import Site
from tests.support.server import RedisServer

PROMPT = "a long row " * 360
TARGET_MB = 50


def write_input(path, size):
    rows = 0
    with path.open("w") as file:
        while file.tell() < size:
            file.write(line(rows, prompt=PROMPT, max_tokens=1))
            rows += 1
    return rows


def download(sdk, file_id, path):
    with sdk.files.with_streaming_response.content(file_id) as answer:
        answer.stream_to_file(path)


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def run_batch(sdk, gateway, file_id):
    """The ended batch, and how long each probe of the gateway took meanwhile."""
    batch = sdk.batches.create(input_file_id=file_id, endpoint=COMPLETIONS, completion_window="24h")
    probes_s = []
    while (batch := sdk.batches.retrieve(batch.id)).status not in ENDINGS:
        for _ in range(20):
            began = time.perf_counter()
            http.get(f"{gateway.url}/live")
            probes_s.append(time.perf_counter() - began)
            time.sleep(0.02)
    return batch, sorted(probes_s)


def measure(folder, site, megabytes, report):
    gateway, source, copy = site.gateway(), folder / "in.jsonl", folder / "copy"
    site.worker(max_batch=256)
    rows, added = write_input(source, megabytes * 10**6), {}
    sdk = site.enter_context(openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused"))
    sdk.files.list()
    gateway.peak_bytes()  # this resets the peak to what is resident
    idle = gateway.peak_bytes()
    report(f"{source.stat().st_size / 1e6:.0f} MB in {rows:,} lines. Idle: {idle / 1e6:.0f} MB.")

    @contextmanager
    def step(name):
        began = time.perf_counter()
        yield
        added[name] = (gateway.peak_bytes() - idle) / 1e6
        report(f"{name}: {added[name]:.1f} MB above idle, {time.perf_counter() - began:.1f} s")

    with step("Upload"), source.open("rb") as file:
        file_id = sdk.files.create(file=file, purpose="batch").id
    with step("Download"):
        download(sdk, file_id, copy)
    assert digest(copy) == digest(source)
    with step("Batch"):
        batch, probes_s = run_batch(sdk, gateway, file_id)
    download(sdk, batch.output_file_id, copy)
    with copy.open() as file:
        assert [json.loads(text)["custom_id"] for text in file] == [*map(str, range(rows))]
    median_ms, longest_ms = 1000 * probes_s[len(probes_s) // 2], 1000 * probes_s[-1]
    report(f"During the batch, /live took {median_ms:.1f} ms, and {longest_ms:.0f} ms at most.")
    report("Each line is answered once, in order.")
    return added["Upload"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    options, out = parser.parse_args(), sys.stdout
    with (
        redirect_stdout(StringIO()),  # a site prints its processes' logs
        RedisServer() as server,
        tempfile.TemporaryDirectory() as folder,
        Site(server.url, Path(folder)) as site,
    ):
        added_mb = measure(
            Path(folder), site, options.megabytes, lambda text: print(text, file=out, flush=True)
        )
    sys.exit(added_mb >= TARGET_MB)


if __name__ == "__main__":
    main()
