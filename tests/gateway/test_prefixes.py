"""Who shares cached prefixes, as a real engine's `cached_tokens` shows."""

import uuid

import pytest

from tests.gateway.tgis.stub import Stub
from tests.gateway.web import CHAT, COMPLETIONS, post, refusal, said
from tests.support.tenants import Operator
from tests.support.tiny_models import build_chat_model

DETAILS = {CHAT: "prompt_tokens_details", "/v1/responses": "input_tokens_details"}


@pytest.fixture(scope="module")
def keyed(shared_site, gateway):
    return shared_site.gateway(api_key=["ada", "bob"])


@pytest.fixture
def text():
    return f"{uuid.uuid4()} " + "Why is the sky blue? " * 20


def cached(gateway, path, model, text, key=None, **fields):
    name = {CHAT: "messages", COMPLETIONS: "prompt"}.get(path, "input")
    fields |= {name: said(text) if path == CHAT else text, "model": model, "max_tokens": 1}
    usage = post(gateway, path, key and {"authorization": f"Bearer {key}"}, **fields).json()[
        "usage"
    ]
    return usage[DETAILS.get(path, DETAILS[CHAT])]["cached_tokens"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/v1/responses"])
def test_each_key_and_salt_has_a_cache_of_its_own(gateway, keyed, chat_model, text, path):
    doors = [(keyed, "ada"), (keyed, "bob"), (gateway, None)]
    callers = [(door, key, salt) for door, key in doors for salt in (None, "a", "b")]

    def round_of_calls():
        return [cached(d, path, chat_model, text, key, cache_salt=s) for d, key, s in callers]

    assert not any(round_of_calls())
    assert all(round_of_calls())


def test_tgis_and_diffulex_fill_only_their_key_s_cache(gateway, keyed, chat_model, text):
    header = ("authorization", "Bearer ada")
    with Stub(keyed) as tgis:
        tgis.call("Generate", model_id=chat_model, requests=[{"text": text}], metadata=[header])
    post(keyed, "/generate", dict([header]), model=chat_model, prompt=f"!{text}", max_tokens=1)
    for prompt in (text, f"!{text}"):
        assert not cached(keyed, COMPLETIONS, chat_model, prompt, "bob")
        assert not cached(gateway, COMPLETIONS, chat_model, prompt)
        assert cached(keyed, COMPLETIONS, chat_model, prompt, "ada")


@pytest.mark.slow
def test_a_key_s_cache_is_the_same_through_every_gateway(shared_site, keyed, chat_model, text):
    other = shared_site.gateway(api_key=["ada"], grpc=False)
    assert not cached(keyed, CHAT, chat_model, text, "ada")
    assert cached(other, CHAT, chat_model, text, "ada")
    other.kill()


@pytest.mark.slow
def test_a_tenant_s_keys_share_its_cache(site, tmp_path, text):
    gateway, operator = site.gateway(grpc=False), Operator.of(site, tmp_path)
    site.worker(build_chat_model(tmp_path), served_name="chat")
    keys = [operator.key(tenant) for tenant in ("acme", "acme", "globex")]
    assert [bool(cached(gateway, CHAT, "chat", text, key)) for key in keys] == [False, True, False]


@pytest.mark.parametrize("salt", ["", "a" * 1025, 7])
def test_a_bad_salt_is_refused(gateway, salt):
    answer = post(gateway, COMPLETIONS, prompt="a", cache_salt=salt)
    assert refusal(answer) == (400, "invalid_request", "cache_salt")
