"""Webhooks, from the real commands and gateways to receivers that OpenAI's SDK verifies."""

import json
import socket
import ssl
from contextlib import ExitStack

import openai
import pytest
import trustme

from denoised.store import webhooks
from denoised.store.keys import Keys
from denoised.store.webhooks import WebhookStore
from tests.gateway.responses.sdk import connect
from tests.support.flavours import server_program
from tests.support.gateways import Site
from tests.support.tenants import Operator, Receiver
from tests.support.topologies import cluster
from tests.support.waiting import wait_for

DAY_MS = 86_400_000


@pytest.fixture(scope="module", autouse=True)
def _no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        yield


@pytest.fixture(scope="module")
def place(redis_url, tmp_path_factory):
    """Two gateways, which compete for every ending."""
    with Site(redis_url, tmp_path_factory.mktemp("webhooks")) as site:
        site.gateways = [site.gateway(grpc=False) for _ in range(2)]
        site.worker()
        assert all(gateway.url for gateway in site.gateways)
        yield site


@pytest.fixture(scope="module")
def unwrap():
    with openai.OpenAI(api_key="unused") as sdk:
        yield sdk.webhooks.unwrap


@pytest.fixture
def operator(place, tmp_path):
    return Operator.of(place, tmp_path)


@pytest.fixture
def tenant(queue):
    return queue


@pytest.fixture
def receiver():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(Receiver(*arguments))


def end_a_job(client, tenant, prompt="a", **options):
    return client.submit(prompt, tenant=tenant, notify="feed", max_tokens=5, **options).id


def test_each_ending_of_a_background_response_has_its_event(
    place, operator, tenant, receiver, unwrap
):
    hook, strangers = receiver(), receiver()
    secret = operator.webhook(hook.url, tenant)
    other_secret = operator.webhook(strangers.url, f"{tenant}-2")
    with connect(place.gateways[0], operator.key(tenant)) as sdk:
        sdk.responses.create(input="a")

        def start(**fields):
            return sdk.responses.create(input="a", background=True, **fields).id

        made = {
            "completed": start(extra_body={"stop": ["c"]}),
            "incomplete": start(max_output_tokens=16),
            "failed": start(instructions="a" * 5000),
        }
        operator.output("tenants", "set", tenant, "--max-running", "0")
        made["cancelled"] = sdk.responses.cancel(start()).id
        wait_for(lambda: len(hook.posts) >= 4)
        for status, response_id in made.items():
            (post,) = hook.about(response_id)
            event = unwrap(*post, secret=secret)
            assert type(event).__name__ == f"Response{status.title()}WebhookEvent"
            assert type(event).model_validate_json(post[0], strict=True).object == "event"
            assert (sdk.responses.retrieve(event.data.id).status, event.id) == (
                status,
                post[1]["webhook-id"],
            )
            with pytest.raises(openai.InvalidWebhookSignatureError):
                unwrap(*post, secret=other_secret)
    assert (len(hook.posts), strangers.posts) == (4, [])


def test_a_notify_job_s_event_has_its_tenant_and_tokens(place, operator, tenant, receiver, unwrap):
    hook, client = receiver(), place.client()
    client.job(end_a_job(client, tenant)).result()  # before the webhook
    secret = operator.webhook(hook.url, tenant)
    client.submit("a", tenant=tenant).result()
    user = 'Zoë "\r\n\u2028/'
    good, bad = end_a_job(client, tenant, "abc", user=user), end_a_job(client, tenant, "fail")
    wait_for(lambda: hook.about(good) and hook.about(bad))
    event = unwrap(*hook.about(good)[0], secret=secret)
    assert (event.type, event.data.id, len(hook.posts)) == ("job.finished", good, 2)
    assert json.loads(hook.about(good)[0][0])["data"] == {
        "id": good,
        "queue": "default",
        "tenant": tenant,
        "user": user,
        "notify": "feed",
        "model": "scripted",
        "reason": "max_new_tokens_reached",
        "usage": {"prompt_tokens": 3, "completion_tokens": 5},
    }
    assert unwrap(*hook.about(bad)[0], secret=secret).type == "job.failed"


def test_a_redirect_is_a_failure_that_is_listed_and_retried_under_one_id(
    place, operator, tenant, receiver, unwrap
):
    target = receiver()
    hook = receiver(307, target.url)
    secret = operator.webhook(hook.url.replace("//", "//ann:hunter2@"), tenant)
    rid = end_a_job(place.client(), tenant)
    wait_for(lambda: operator.listed("webhooks", tenant)[0]["failures"])
    table = operator.output("webhooks", "list", "--tenant", tenant)
    assert all(part in table for part in (rid, "retrying", "HTTP 307"))
    logs = "".join(gateway.output for gateway in place.gateways)
    assert "HTTP 307" in logs and "hunter2" not in table + logs and secret not in table + logs

    hook.status = 200
    wait_for(lambda: operator.listed("webhooks", tenant)[0]["delivered"])
    assert len({unwrap(*post, secret=secret).id for post in hook.posts}) == 1 < len(hook.posts)
    assert hook.posts[0][1]["Authorization"] == "Basic YW5uOmh1bnRlcjI="
    (listed,) = operator.listed("webhooks", tenant)
    assert (listed["pending"], listed["failures"], target.posts) == (0, [], [])


def test_dead_receivers_delay_no_other(place, operator, tenant, receiver, bare):
    hung, live, client = receiver(None), receiver(), place.client()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and it refuses connections
        for url in (hung.url, f"http://127.0.0.1:{closed.getsockname()[1]}", live.url):
            operator.webhook(url, tenant)
        rids = [end_a_job(client, tenant) for _ in range(100)]
        wait_for(lambda: operator.listed("webhooks", tenant)[2]["delivered"] == 100)
        waiting, refused, _ = operator.listed("webhooks", tenant)
        assert hung.posts and not waiting["failures"]  # its first posts have yet to time out
        assert refused["pending"] == 100 and "ConnectError" in refused["failures"][0]["error"]
        assert [len(live.about(rid)) for rid in rids] == [1] * 100
        for webhook in (waiting, refused):
            assert "100 undelivered" in operator.run("webhooks", "remove", webhook["id"]).stderr
            assert bare.keys(f"*{webhook['id']}") == []
    assert len(operator.listed("webhooks", tenant)) == 1


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["add", "ftp://a:hunter2@127.0.0.1"], 2, "URL should be an http"),
        (["add", "127.0.0.1/hook"], 2, "URL should be an http"),
        (["add", "http://127.0.0.1:99999"], 2, "invalid port"),
        (["add", "http://127.0.0.1:1", "--tenant", "a b"], 2, "--tenant should be"),
        (["remove", "wh-0"], 1, "no such webhook"),
    ],
)
def test_a_bad_argument_is_one_line(site, tmp_path, arguments, status, complaint):
    done = Operator.of(site, tmp_path).run("webhooks", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert complaint in done.stderr and "hunter2" not in done.stderr


class Backdated:
    """One webhook in a store that no gateway reads, and a way to let time pass for it."""

    def __init__(self, store, webhook_id, bare, prefix):
        self.store, self._id, self._bare = store, webhook_id, bare
        self._key = lambda kind, name=webhook_id: f"{prefix}:{{@shared}}:{kind}:{name}"

    async def add(self, *names):
        items = [{"id": n, "tenant": "a", "at_ms": 2**50, "body": f'"{n}"'} for n in names]
        await self.store.add_events(items)

    async def end(self, leased, error=None, answered=True):
        results = [{"event_id": n, "error": error, "answered": answered} for n in leased.bodies]
        await self.store.end_round(leased, results)

    async def status(self):
        return (await self.store.list_webhooks())[0]

    def wait_ms(self, name):
        seconds, micros = self._bare.time()
        return self._bare.zscore(self._key("webhook_due"), name) - seconds * 1000 - micros // 1000

    def pass_time(self, ms):
        bare, events = self._bare, self._key("webhook_events")
        for name, text in bare.hgetall(events).items():
            event = json.loads(text)
            bare.hset(events, name, json.dumps(event | {"since": event["since"] - ms}))
            bare.zincrby(self._key("webhook_due"), -ms, name)
        bare.hincrby(self._key("webhook"), "not_before", -ms)
        for turns in bare.keys(self._key("webhook_turns", "*")):
            bare.zincrby(turns, -ms, self._id)


@pytest.fixture
async def one(redis_url, queue, bare):
    store = WebhookStore(redis_url, Keys(queue, "default"))
    webhook_id, _ = await store.add_webhook("a", "never called")
    yield Backdated(store, webhook_id, bare, queue)
    await store.close()


async def test_retries_back_off_for_a_day(one):
    await one.add("e", "e")
    waits = []
    while (await one.status()).pending:
        (leased,) = await one.store.lease_rounds(1, 1)
        await one.end(leased, "HTTP 500")
        if (await one.status()).pending:
            waits.append(int(one.wait_ms("e")))
            one.pass_time(waits[-1] + 1)
    assert waits[0] <= 1000 and waits[8] > 1.9 * waits[7] and 3_500_000 < max(waits) <= 3_600_000
    assert DAY_MS - 60_000 < sum(waits) < DAY_MS + 3_600_000
    status = await one.status()
    assert status.failed == 1
    assert status.failures == [webhooks.Failure("e", len(waits) + 1, "HTTP 500", given_up=True)]


async def test_a_lease_shuts_others_out_until_it_ends(one):
    await one.add("e")
    (first,) = await one.store.lease_rounds(1, 1)
    await one.add("f")
    assert await one.store.lease_rounds(1, 1) == []
    one.pass_time(1000 * webhooks.LEASE_S)
    (second,) = await one.store.lease_rounds(1, 1)
    await one.end(first, "late", answered=False)
    assert (await one.status()).failures == [] and await one.store.lease_rounds(1, 1) == []
    await one.end(second)
    assert ((status := await one.status()).delivered, status.pending) == (2, 0)


async def test_a_silent_webhook_has_room_of_its_own_and_a_bounded_backlog(one, monkeypatch):
    monkeypatch.setattr(webhooks, "MAX_PENDING", 40)
    await one.add(*map(str, range(41)))
    assert "40 events were waiting" in (await one.status()).failures[-1].error
    await one.end(*await one.store.lease_rounds(1, 0), "No answer", answered=False)
    one.pass_time(DAY_MS + 2000)
    assert await one.store.lease_rounds(1, 0) == []
    (probe,) = await one.store.lease_rounds(0, 1)
    await one.end(probe, "No answer", answered=False)
    assert (len(probe.bodies), (status := await one.status()).pending, status.failed) == (1, 0, 41)


async def test_a_tenant_has_a_limited_number_of_webhooks(one):
    added = [
        await one.store.add_webhook(name, "never called") for name in "a" * 16 + "b" * 16 + "c"
    ]
    assert [number for number, webhook in enumerate(added) if not webhook] == [15]
    assert len({webhook.id for webhook in await one.store.list_webhooks()}) == 33


@pytest.mark.slow
def test_another_gateway_carries_on_from_a_killed_one_in_a_cluster(tmp_path, receiver, unwrap):
    with (
        cluster(server_program("default")) as servers,
        Site(servers.url(*servers.primaries), tmp_path) as site,
    ):
        first, hook = site.gateway(grpc=False), receiver(None)
        site.worker(queue=(queue := servers.queue_on(1)))
        client, secret = site.client(queue), Operator.of(site, tmp_path).webhook(hook.url, "acme")
        during = end_a_job(client, "acme")
        wait_for(lambda: hook.posts)
        first.kill()
        client.job(between := end_a_job(client, "acme")).result()
        hook.status = 200
        site.gateway(grpc=False)
        wait_for(lambda: len(hook.about(during)) == 2 and hook.about(between))
        assert len({unwrap(*post, secret=secret).id for post in hook.about(during)}) == 1


@pytest.mark.slow
def test_a_receiver_s_certificate_is_checked(site, tmp_path, monkeypatch):
    trusted = trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    site.gateway(grpc=False)
    site.worker()
    operator = Operator.of(site, tmp_path)
    for authority in (trusted, trustme.CA()):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        operator.webhook(site.enter_context(Receiver(tls=context)).url, "acme")
    end_a_job(site.client(), "acme")
    wait_for(
        lambda: all(w["delivered"] or w["failures"] for w in operator.listed("webhooks", "acme"))
    )
    good, bad = operator.listed("webhooks", "acme")
    assert good["delivered"] and "CERTIFICATE_VERIFY_FAILED" in bad["failures"][0]["error"]
