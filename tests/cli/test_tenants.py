"""`denoised tenants`, `usage`, `jobs ID` and `queues remove`, with a real worker."""

import json
import signal
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from denoised.client import InvalidRequest, JobFailed, RateLimited
from tests.gateway.batches.sdk import prompts
from tests.gateway.web import COMPLETIONS, gauges, post
from tests.support.bare import generate
from tests.support.gateways import Site
from tests.support.scripted import STALL_AFTER
from tests.support.shell import InProcess
from tests.support.waiting import wait_for

COUNTS = ("finished", "failed", "aborted", "prompt_tokens", "completion_tokens")


@pytest.fixture
def site(redis_url, tmp_path):
    with Site(redis_url, tmp_path) as site:
        yield site


@pytest.fixture
def here(site, tmp_path):
    return InProcess(
        tmp_path, DENOISED_REDIS_URL=site.redis_url, DENOISED_KEY_PREFIX=site.key_prefix
    )


def as_json(here, *arguments):
    return json.loads(here.output(*arguments, "--json"))


def test_settings_are_changed_one_by_one_for_all_queues_or_for_one(here, site):
    site.client("other").submit("a")
    flags = ["--weight", 3, "--max-running", 2, "--max-waiting", 0, "--tokens-per-minute", 900]
    flags += ["--models", "a/b, c", "--models", "d", "--max-priority", -1]
    here.output("tenants", "set", "acme", *flags, DENOISED_QUEUE="new")
    for queue in ("other", "new"):
        with pytest.raises(RateLimited):
            site.client(queue).submit("a", tenant="acme")

    here.output("tenants", "set", "acme", "--max-waiting", "unlimited", "--queue", "other")
    shown = here.output("tenants", "set", "acme", "--weight", 0.5)
    assert shown.splitlines()[1].split() == ["acme", "*", "0.5", "2", "0", "900", "a/b,c,d", "-1"]
    site.client("other").submit("a", tenant="acme")
    everywhere, other = as_json(here, "tenants", "list")
    assert other == everywhere | {"queue": "other", "max_waiting": None}

    here.output("tenants", "reset", "acme", "--queue", "other")
    with pytest.raises(RateLimited):
        site.client("other").submit("a", tenant="acme")
    here.output("tenants", "reset", "acme")
    site.client("other").submit("a", tenant="acme")
    assert as_json(here, "tenants", "list") == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tenants set a/b --weight 1", "TENANT should be"),
        ("tenants set a", "Give one of --weight"),
        ("tenants set a --weight 0", "--weight should be greater than or equal to 0.01."),
        ("tenants set a --weight nan", "--weight should be"),
        ("tenants set a --weight unlimited", "--weight should be a valid number."),
        (
            "tenants set a --max-running 1.5",
            "--max-running should be a valid integer, or unlimited",
        ),
        ("tenants set a --models ,", "--models should be names"),
        ("tenants set a --weight 1 --queue {}", "--queue should be"),
        ("usage --since 31.1.2026", "--since should be a valid date"),
        ("usage --tenant a/b", "--tenant"),
        ("jobs x --abort", "denoised abort ID"),
        ("jobs --tenant a/b", "tenant should be"),
        ("queues remove *", "NAME should be"),
    ],
)
def test_a_wrong_argument_is_named(here, arguments, cause):
    done = here.run(*arguments.split())
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_a_tenants_jobs_from_submit_to_bill(here, site, bare):
    here.output("tenants", "set", "acme", "--max-running", 1)  # before its queue exists
    client, queue = site.client("q"), ("--queue", "q")
    options = {"tenant": "acme", "notify": "feed"}
    running = client.submit("wait", rid="running", max_tokens=9, priority=1, **options)
    assert here.output("jobs", "running", *queue).splitlines()[1:4] == [
        "State          queued",
        "Lane           high",
        "Tenant         acme",
    ]
    assert "No worker has joined" in as_json(here, "jobs", "running", *queue)["why_waiting"]
    plain = json.dumps(generate("plain", "go on", max_tokens=4) | {"tenant": "zeta"})
    bare.xadd(f"{site.key_prefix}:{{q}}:commands", {"data": plain})
    assert as_json(here, "jobs", "plain", *queue)["tenant"] == "zeta"
    assert "has jobs" in here.run("queues", "remove", "q").stderr

    worker = site.worker(queue="q")
    wait_for(lambda: running.info().final_tokens == STALL_AFTER)
    never = client.submit("go", rid="never", **options)
    wait_for(lambda: never.info().waits_for == "max_running")
    assert "the limit (max_running)" in here.output("jobs", "never", *queue)
    shown = as_json(here, "jobs", "running", *queue)
    assert (shown["worker"], shown["attempt"], shown["why_waiting"]) == ("w0", 1, None)
    assert 0 <= shown["last_progress_s"] < 60
    assert len(as_json(here, "jobs", "--tenant", "acme", *queue)) == 2
    assert "knows no job" in here.run("jobs", "typo", *queue).stderr
    never.abort()
    never.result()
    running.abort()
    client.submit("go", rid="done", max_tokens=7, **options)
    client.submit("fail", rid="failed", stream=False, **options)
    with pytest.raises(JobFailed, match="tokens"):
        client.submit("go " * 2000, rid="long", **options).result()

    expected = {
        "never": ("aborted", 0, 0),
        "running": ("aborted", len("wait"), STALL_AFTER),
        "done": ("finished", len("go"), 7),
        "failed": ("failed", len("fail"), STALL_AFTER),
        "long": ("failed", 0, 0),
    }
    feed = client.endings("feed", timeout=30)
    for rid, (status, *tokens) in expected.items():
        ended = next(feed)
        assert (ended.rid, ended.tenant, ended.model) == (rid, "acme", "scripted")
        assert [ended.status, ended.prompt_tokens, ended.completion_tokens] == [status, *tokens]
        *_, ending = client.job(rid).events()
        assert ending.tenant == "acme"
        assert (
            rid == "long" or [ending.usage.prompt_tokens, ending.usage.completion_tokens] == tokens
        )

    client.job("done").forget()
    assert "live workers" in here.run("queues", "remove", "q").stderr
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    client.job("done").abort()  # an unread abort is no job
    here.output("queues", "remove", "q")
    assert (client.queues(), client.status().model) == ([], None)
    assert all(bare.ttl(name) > 0 for name in bare.keys(f"{site.key_prefix}:{{q}}:*"))
    assert "does not exist" in here.run("queues", "remove", "q").stderr

    rows = as_json(here, "usage")  # two days' rows, if midnight fell in this test
    totals = {
        tenant: [sum(row[name] for row in rows if row["tenant"] == tenant) for name in COUNTS]
        for tenant in ("acme", "zeta")
    }
    assert totals == {"acme": [1, 2, 2, 10, 13], "zeta": [1, 0, 0, 5, 4]}
    assert [row.model_dump(mode="json") for row in client.usage()] == rows
    today = datetime.now(UTC).date()
    assert (
        client.usage(since=today + timedelta(1)) == client.usage(until=today - timedelta(2)) == []
    )
    assert here.output("usage", "--tenant", "zeta").splitlines()[1].split()[1:] == [
        *("zeta", "scripted", "q"),
        *"100540",
    ]
    assert as_json(here, "usage", "--queue", "other") == []
    with pytest.raises(InvalidRequest, match="since"):
        client.usage(since="today")


def test_every_command_that_submits_jobs_takes_a_tenant(here, site, tmp_path):
    site.worker()
    (tmp_path / "in.txt").write_text("a\nb\n")
    (tmp_path / "in.jsonl").write_text(prompts("a", "b", "c"))
    commands = {
        "plain": ("batch", "in.txt", "out.jsonl"),
        "openai": ("batch", "in.jsonl", "answers.jsonl"),
        "generate": ("generate", "a"),
        "bench": ("bench", "--jobs", 4, "--prompt-tokens", 4),
    }
    for tenant, command in commands.items():
        here.output(*command, "--max-tokens", 2, "--tenant", tenant)
        assert "--tenant should be 1 to 200" in here.run(*command, "--tenant", "a b").stderr
    here.run("tune", "in.txt", "--max-tokens", 2, "--tenant", "tune")
    finished = Counter()
    for row in site.client().usage():
        finished[row.tenant] += row.finished
    assert finished.pop("tune")
    assert finished == {"plain": 2, "openai": 3, "generate": 1, "bench": 4}

    # The jobs that a stopped run has left are its tenant's, so no other may resume it.
    other = here.run(*commands["plain"], "--max-tokens", 2)
    assert '--tenant was "plain" and is now not given' in " ".join(other.stderr.split())


@pytest.mark.slow
def test_a_paused_tenant_s_callers_and_operator_are_told_so(here, site, tmp_path):
    here.output("tenants", "set", "default", "--max-running", 0)
    gateway = site.gateway(max_request_s=1, grpc=False)
    site.worker()
    answer = post(gateway, COMPLETIONS, prompt="a")
    assert answer.status_code == 504 and "its tenant is paused" in answer.text

    (tmp_path / "in.txt").write_text("a\nb\n")
    for command in (("tune", "in.txt", "--timeout", 0.3), ("bench", "--jobs", 1, "--timeout", 4)):
        assert "its tenant is paused" in " ".join(here.run(*command).stderr.split())
    batch = here.start("batch", "in.txt", "out.jsonl")
    site.callback(here.close)
    wait_for(lambda: "its tenant is paused" in " ".join(batch.visible.split()), 30)
    assert "0 waiting, 2 held back by --max-running" in here.output("status")
    seen = gauges(gateway)
    figures = [seen[f'denoised_queue_{n}{{queue="default"}}'] for n in ("waiting", "held_back")]
    assert figures == [0, 2]
