"""Only images may take a body past `max_body_bytes`."""

import base64
import json
import random

import pytest

from denoised.gateway.web import images
from tests.gateway.web import CHAT, http, refusal, said

URL = "data:image/png;base64," + base64.encodebytes(random.Random(0).randbytes(3000)).decode()


def chat(url, text="Why?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"messages": said(parts)}


@pytest.mark.parametrize("size", [7, 8, 9, 10, 50, 2**17])
def test_a_body_is_the_same_once_its_images_are_back(size, monkeypatch):
    monkeypatch.setattr(images, "_SLICE", size)
    odd = ['data:"a', "data:\\", "data:é", "data:" + "\\n" * 9, "DATA:url"]
    given = chat(URL, json.dumps(chat(URL))) | {"image_url": URL, "b": [{"url": n} for n in odd]}
    plain = json.dumps(given)
    escaped = plain.replace("/", "\\/").replace("+", "\\u002B")
    for text in (plain, escaped, json.dumps(given, indent=2, ensure_ascii=False)):
        rest, urls = images.take_images(text.encode())
        images.put_images_back(parsed := json.loads(rest), urls)
        assert parsed == given and list(urls.values()).count(URL) == 2


def test_only_images_may_pass_the_limit_on_a_body(site):
    site.worker()
    gateway = site.gateway(max_body_bytes=1000, max_image_bytes=4000, grpc=False)

    def send(body):
        return http.post(gateway.url + CHAT, json=body)

    assert "takes no images" in send(chat(URL)).text  # so the worker got it
    for body in (chat(URL[:99], "a" * 1000), {"messages": said(URL)}, chat(URL + "A" * 1000)):
        assert refusal(answer := send(body))[0] == 413 and "max_image_bytes" in answer.text
