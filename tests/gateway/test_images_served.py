"""Images through the queue: from the client, the gateway, the command line and a batch file."""

import json

import numpy as np
import openai
import pytest
import redis
from PIL import Image

from denoised.client import Conflict, JobFailed
from denoised.store.keys import Keys
from denoised.worker import Engine
from tests.support.gateways import Site
from tests.support.images import Oracle, data_url, file_of, picture, said
from tests.support.shell import InProcess

CAT, DOG = file_of(picture(1)), file_of(picture(2), "JPEG")
DEFAULTS = {"seed": 1, "max_denoising_steps": 2, "ignore_eos": True, "skip_special_tokens": True}
OPTIONS = {"served_name": "tiny/vision", "dtype": "float32", "defaults": DEFAULTS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("gemma")).folder


@pytest.fixture(scope="module")
def served(redis_url, folder, tmp_path_factory):
    with Site(redis_url, tmp_path_factory.mktemp("site")) as site:
        worker = site.worker(folder, wait=False, **OPTIONS)
        site.url = site.gateway(queue="default", grpc=False).url
        site.worker(queue="text")
        worker.wait_until_ready()
        yield site


@pytest.fixture(scope="module")
def sdk(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def answer(folder):
    """`Engine`'s reply, which tests/worker/models/test_images.py holds to transformers'."""
    engine = Engine(folder, device="cpu", **OPTIONS)
    return lambda *messages: engine.generate([list(messages)], max_tokens=16, logprobs=0)[0]


def logprobs(details):
    return [detail.logprob for detail in details]


def same(reply):
    """A random network's text hardly depends on its prompt, but its logprobs do."""
    return pytest.approx(logprobs(reply.logprobs), abs=1e-4)


def test_the_client_sends_bytes(served, answer):
    client, options = served.client(), {"max_tokens": 16, "logprobs": 0, "rid": "cat"}
    reply = client.submit([said(CAT, DOG, "Why?")], **options).result(60)
    assert logprobs(reply.logprobs) == same(answer(said(CAT, DOG, "Why?")))
    assert logprobs(reply.logprobs) != same(answer(said(DOG, CAT, "Why?")))
    client.submit([said(bytearray(CAT), data_url(DOG), "Why?")], **options)  # the same job
    with pytest.raises(Conflict):
        client.submit([said(CAT, CAT, "Why?")], **options)
    assert client.status().workers[0].input_modalities == ("text", "image")


def test_a_producer_of_json_sends_a_data_url(served, answer):
    command = {
        "type": "generate",
        "rid": "json",
        "input": {"type": "chat", "messages": [said(data_url(CAT), "Why?")]},
        "sampling_params": {"max_tokens": 16, "logprobs": 0},
    }
    with redis.Redis.from_url(served.redis_url) as bare:
        bare.xadd(Keys(served.key_prefix, "default").commands, {"data": json.dumps(command)})
    reply = served.client().job("json").result(60)
    assert logprobs(reply.logprobs) == same(answer(said(CAT, "Why?")))


def test_chat_completions(sdk, answer):
    modalities = {model.id: model.input_modalities for model in sdk.models.list()}
    assert modalities == {"tiny/vision": ["text", "image"], "scripted": ["text"]}
    message = said("Look", data_url(DOG), "Why?", detail="low")
    completion = sdk.chat.completions.create(
        model="tiny/vision", messages=[message], max_tokens=16, logprobs=True
    )
    expected = answer(said("Look", DOG, "Why?", detail="low"))
    assert logprobs(completion.choices[0].logprobs.content) == same(expected)
    assert completion.usage.prompt_tokens == expected.usage.prompt_tokens < 100


def shown(*images, text="Why?"):
    parts = [{"type": "input_image", "image_url": data_url(each)} for each in images]
    return {"role": "user", "content": [*parts, {"type": "input_text", "text": text}]}


def test_a_response_keeps_its_images_for_the_next_turn(sdk, answer):
    options = {"model": "tiny/vision", "max_output_tokens": 16}
    first = sdk.responses.create(input=[shown(CAT)], **options)
    second = sdk.responses.create(
        input=[shown(DOG)],
        previous_response_id=first.id,
        include=["message.output_text.logprobs"],
        **options,
    )
    reply = {"role": "assistant", "content": first.output_text}
    expected = answer(said(CAT, "Why?"), reply, said(DOG, "Why?"))
    assert logprobs(second.output[0].content[0].logprobs) == same(expected)


def test_automatic_truncation_counts_images(sdk):
    options = {"model": "tiny/vision", "max_output_tokens": 16, "input": [shown(CAT)] * 40}
    assert 800 < sdk.responses.create(truncation="auto", **options).usage.input_tokens <= 1008


@pytest.mark.parametrize(
    ("model", "url", "words"),
    [
        ("scripted", data_url(CAT), "scripted takes no images"),
        ("tiny/vision", data_url(CAT[:-400]), "Image 1 is damaged"),
        ("tiny/vision", "data:image/png;base64,@@@@", "base64 is not valid"),
        ("tiny/vision", "http://images.invalid/a.png", "no URL is ever fetched"),
    ],
    ids=["text only", "damaged", "base64", "address"],
)
@pytest.mark.parametrize("stream", [False, True])
def test_refusals_name_their_cause(sdk, model, url, words, stream):
    with pytest.raises(openai.BadRequestError, match=words):
        sdk.chat.completions.create(model=model, messages=[said(url)], stream=stream)
    message = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
    with pytest.raises(openai.BadRequestError, match=words):
        sdk.responses.create(model=model, input=[message])


def test_the_command_line_and_a_batch_file(served, answer, tmp_path):
    place = {"DENOISED_REDIS_URL": served.redis_url, "DENOISED_KEY_PREFIX": served.key_prefix}
    shell, flags = InProcess(tmp_path, **place), ("--max-tokens", 16, "--logprobs", 0)
    (tmp_path / "cat.png").write_bytes(CAT)
    (tmp_path / "dog.jpg").write_bytes(DOG)
    (tmp_path / "in.jsonl").write_text(
        json.dumps({"messages": [said(data_url(CAT), data_url(DOG), "Why?")]})
    )
    images = ("--image", "cat.png", "--image", "dog.jpg")
    printed = shell.output("generate", "Why?", *images, "--json", *flags).splitlines()[-1]
    shell.output("batch", "in.jsonl", "out.jsonl", *flags)
    for record in map(json.loads, (printed, (tmp_path / "out.jsonl").read_text())):
        found = [detail["logprob"] for detail in record["logprobs"]]
        assert found == same(answer(said(CAT, DOG, "Why?")))
    assert "cannot read 'lost.png'" in shell.run("generate", "a", "--image", "lost.png").stderr
    assert "--image needs a chat" in shell.run("generate", "a", "--raw", *images).stderr


@pytest.mark.slow
def test_the_largest_photos_of_a_phone_fit_the_default_limits(sdk):
    noise = np.random.default_rng(0).integers(0, 256, (1536, 2040, 3), np.uint8)
    photo = file_of(Image.fromarray(noise).resize((8160, 6144)), "JPEG", quality=70)
    photo += bytes(16_000_000 - len(photo))  # where a phone would put a short video
    messages = [said(data_url(photo), "Why?")]
    completion = sdk.chat.completions.create(model="tiny/vision", messages=messages, max_tokens=8)
    assert completion.usage.completion_tokens == 8


@pytest.mark.slow
def test_other_jobs_overtake_an_image_that_is_slow_to_decode(served):
    client, blank = served.client(), file_of(Image.new("1", (8192, 8192)), transparency=1)
    assert len(blank) < 10_000  # so it comes with its claim, like the jobs behind it
    slow = client.submit([said(blank)], max_tokens=8)
    for prompt in ("Why?", [said(CAT)]) * 2:
        client.submit(prompt, max_tokens=8).result(60)
    assert slow.info().state == "running"
    assert slow.result(60).usage.completion_tokens == 8


@pytest.mark.slow
def test_jobs_with_images_go_to_the_workers_that_take_them(site, folder):
    site.worker(folder, images=False, **OPTIONS)
    client = site.client()
    with pytest.raises(JobFailed, match="--no-images"):
        client.submit([said(CAT)]).result(60)
    able = site.worker(folder, max_batch=1, **OPTIONS)
    jobs = [client.submit([said(CAT)], max_tokens=8, return_settings=True) for _ in range(8)]
    assert {job.result(60).worker for job in jobs} == {able.name}
    assert client.status().model.input_modalities == ("text", "image")
