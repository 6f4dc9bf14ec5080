"""Files and batches, as a user of OpenAI's SDK handles them."""

import json

from tests.gateway.web import COMPLETIONS
from tests.support.waiting import wait_for

ENDINGS = ("completed", "failed", "cancelled", "expired")


def line(name, url=COMPLETIONS, **body):
    return json.dumps({"custom_id": str(name), "method": "POST", "url": url, "body": body}) + "\n"


def prompts(*texts, max_tokens=5, **body):
    lines = (line(n, prompt=text, max_tokens=max_tokens, **body) for n, text in enumerate(texts))
    return "".join(lines)


def upload(sdk, content, **options):
    content = content.encode() if isinstance(content, str) else content
    return sdk.files.create(file=("in.jsonl", content), purpose="batch", **options)


def start(sdk, content, endpoint=COMPLETIONS, **options):
    source = upload(sdk, content).id
    return sdk.batches.create(
        input_file_id=source, endpoint=endpoint, completion_window="24h", **options
    )


def ended(sdk, batch):
    return wait_for(lambda: (now := sdk.batches.retrieve(batch.id)).status in ENDINGS and now, 30)


def reached(sdk, batch, completed):
    wait_for(lambda: sdk.batches.retrieve(batch.id).request_counts.completed >= completed, 30)


def records(sdk, file_id):
    return [json.loads(text) for text in sdk.files.content(file_id).text.splitlines()]


def texts(sdk, batch):
    """Each completion's id and text, in the output's order."""
    found = records(sdk, batch.output_file_id)
    return [(int(one["custom_id"]), one["response"]["body"]["choices"][0]["text"]) for one in found]


def errors(sdk, batch):
    found = records(sdk, batch.error_file_id)
    return [
        (one["custom_id"], (one["error"] or one["response"]["body"]["error"])["code"])
        for one in found
    ]
