"""OpenAI's SDK, told to refuse any answer that does not fit its types."""

import openai

from tests.support.waiting import wait_for

WEATHER = {
    "type": "function",
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "strict": True,
}


def connect(gateway, key="none", kind=openai.OpenAI):
    url = f"{gateway.url}/v1"
    return kind(
        base_url=url, api_key=key, max_retries=0, timeout=60, _strict_response_validation=True
    )


def polled(sdk, response, condition=lambda now: now.usage or now.error):
    return wait_for(lambda: condition(now := sdk.responses.retrieve(response.id)) and now)


def replay(sdk, response_id, **options):
    return plain(sdk.responses.retrieve(response_id, stream=True, **options))


def plain(events):
    return [event.to_dict() for event in events]


def kinds(events):
    """The types in order, with a run of one type given once. Numbers must have no gaps."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [event["type"].removeprefix("response.") for event in events]
    return [name for name, last in zip(names, [None, *names], strict=False) if name != last]
