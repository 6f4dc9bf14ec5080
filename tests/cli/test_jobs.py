"""`generate`, `submit`, `result`, `abort` and `status`, against real workers."""

import json
import re
import signal
import subprocess
from pathlib import Path

import msgpack
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from denoised.client import Client
from tests.support.bare import key
from tests.support.tiny_models import MASK_ID, byte_level_tokenizer
from tests.support.waiting import wait_for
from tests.support.workers import Fleet

GOLDEN = Path(__file__).parents[1] / "golden" / "llada"
CASES = json.loads((GOLDEN / "cases.json").read_text())
GREEDY = ("--temperature", 0, "--max-tokens", 16)
ENDLESS = ("--max-tokens", 8000, "--ignore-eos")
CUT = "The output was cut short: it reached --max-tokens.\n"
USER = {"role": "user", "content": "Why is the sky blue?"}


@pytest.fixture(scope="module", autouse=True)
def fleet(redis_url, chat_model, masked_model, tmp_path_factory):
    """One worker on each of the queues cli-chat, cli-masked and cli-ids."""
    ids = CASES["special_ids"]
    models = {
        "chat": (chat_model, {}),
        "masked": (masked_model, {}),
        "ids": (GOLDEN, {"mask_token_id": ids["mask"], "eos_token_id": [ids["eos"]]}),
    }
    with Fleet(redis_url, "", tmp_path_factory.mktemp("fleet")) as fleet:
        workers = [
            fleet.start(model, wait=False, name=name, queue=f"cli-{name}", dtype="float32", **more)
            for name, (model, more) in models.items()
        ]
        for worker in workers:
            worker.wait_until_ready()
        yield dict(zip(models, workers, strict=True))


@pytest.fixture
def queue():
    return "cli-chat"


@pytest.fixture(scope="module")
def oracle(chat_model):
    """What transformers answers, greedily, in 16 tokens."""
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    model = AutoModelForCausalLM.from_pretrained(chat_model)

    def answer(prompt):
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt)
        elif isinstance(prompt[0], dict):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        output = model.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
        ids = output[0, len(prompt) :].tolist()
        return tokenizer.decode([token for token in ids if token != tokenizer.eos_token_id])

    return answer


def last_job(worker, client):
    return client.job(worker.logged("job started")[-1]["rid"])


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        ([USER["content"]], [USER]),
        (["-"], [USER]),
        (
            [USER["content"], "--system", "Be brief."],
            [{"role": "system", "content": "Be brief."}, USER],
        ),
        (["The queue", "--raw"], "The queue"),
        (["[9, 8,7]", "--token-ids"], [9, 8, 7]),
    ],
    ids=["chat", "stdin", "system", "raw", "ids"],
)
def test_generate_in_a_pipe_prints_just_the_answer(shell, oracle, arguments, prompt):
    done = shell.run("generate", *arguments, *GREEDY, stdin=USER["content"].encode("utf-8-sig"))
    assert (done.stdout, done.stderr, done.returncode) == (oracle(prompt) + "\n", CUT, 0)


def test_a_model_with_no_tokenizer_prints_the_reference_ids(here):
    case = CASES["cases"][0]
    strategy = case["strategy"]
    length, block = strategy["gen_length"], strategy["block_length"]
    flags = ["--max-tokens", length, "--block-size", block, "--cache-mode", "none"]
    flags += ["--max-denoising-steps", strategy["steps"] * block // length, "--accept-threshold", 1]
    flags += ["--temperature", 0, "--ignore-eos", "--queue", "cli-ids", "--token-ids"]
    printed = here.output("generate", ",".join(map(str, case["prompt_ids"])), *flags)
    assert printed == " ".join(map(str, case["output_ids"][:length])) + "\n"


def test_a_model_with_no_template_gets_raw_text_and_takes_a_suffix(here):
    tokenizer = byte_level_tokenizer()
    flags = (*GREEDY, "--queue", "cli-masked", "--json", "--ignore-eos")
    for more, text in [((), "The sky"), (("--suffix", " is blue."), "The sky is blue.")]:
        reply = json.loads(here.output("generate", "The sky", *flags, *more))
        assert reply["usage"]["prompt_tokens"] == len(tokenizer.encode(text))
        assert len(reply["token_ids"]) == 16
        assert MASK_ID not in reply["token_ids"]


def test_a_terminal_shows_masks_and_ctrl_c_aborts_the_job(shell, fleet, redis_url):
    flags = ("--queue", "cli-masked", "--max-tokens", 1500, "--ignore-eos", "--accept-threshold", 1)
    running = shell.start("generate", "The sky", *flags, terminal=True)
    running.wait_until_it_says("▨")
    running.process.send_signal(signal.SIGINT)
    assert running.wait() == 130
    assert running.visible.endswith("Aborted the job.\n")
    assert running.output.rindex("\x1b[?25h") > running.output.rindex("\x1b[?25l")  # the cursor
    with Client(redis_url, "cli-masked") as client:
        assert last_job(fleet["masked"], client).result().finish_reason == "aborted"


def test_a_terminal_ends_with_the_figures_and_obeys_no_model_output(shell, fleet, client):
    flags = ("--max-tokens", 1500, "--ignore-eos", "--temperature", 100, "--seed", 1)
    running = shell.start("generate", "hi", *flags, terminal=True)
    assert running.wait() == 0
    reply = last_job(fleet["chat"], client).result()
    assert {"\x1b", "\x07"} <= set(reply.text)
    assert re.search(rf"\n1,500 tokens · {reply.nfe:,} passes · [\d,.]+ tokens/s", running.visible)
    assert not {"\x1b", "\x07"} & set(running.visible)


def test_a_reader_that_leaves_aborts_the_job(shell, fleet, client):
    command = [*shell.program, "generate", "hi", *map(str, ENDLESS)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=shell.env, cwd=shell.folder, **pipes) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == b""
    assert last_job(fleet["chat"], client).result().finish_reason == "aborted"


def test_a_job_is_submitted_by_one_process_and_read_by_another(shell, oracle):
    rid = shell.output("submit", USER["content"], *GREEDY).strip()
    done = shell.run("result", rid)
    assert (done.stdout, done.stderr, done.returncode) == (oracle([USER]) + "\n", CUT, 0)
    reply = json.loads(shell.output("result", rid, "--json", "--timeout-s", 0))
    assert (reply["rid"], reply["text"], reply["worker"]) == (rid, oracle([USER]), "chat")
    assert "already ended" in shell.run("abort", rid).stderr


def test_leaving_result_spares_the_job_and_abort_ends_it(here, fleet, client):
    fleet["chat"].signal(signal.SIGSTOP)  # or the job could end before we are done with it
    try:
        assert here.output("submit", "hi", "--rid", "long", *ENDLESS) == "long\n"
        waited = here.run("result", "long", "--timeout-s", 0.1)
        assert (waited.returncode, client.job("long").info().state) == (1, "queued")
        assert "Gave up on job long after 0.1 s" in waited.stderr
        here.output("abort", "long")
    finally:
        fleet["chat"].signal(signal.SIGCONT)
    done = here.run("result", "long")
    assert (done.returncode, client.job("long").info().state) == (1, "aborted")
    assert "aborted" in done.stderr


def test_a_parameter_with_no_effect_is_reported(here):
    done = here.run("generate", "hi", *GREEDY, "--block-size", 4)
    assert (done.returncode, done.stderr) == (
        0,
        "--block-size has no effect on this model.\n" + CUT,
    )


@pytest.mark.parametrize(
    ("flags", "remark"),
    [
        (("--max-nfe", 1, *ENDLESS), "The output was cut short: it reached --max-nfe.\n"),
        (("--json", *GREEDY), CUT),
        (("--choice", "yes"), ""),
        (("--queue", "cli-masked", "--suffix", ".", "--ignore-eos", *GREEDY), ""),
    ],
)
def test_output_that_a_limit_cut_is_reported_and_whole_output_is_not(here, flags, remark):
    done = here.run("generate", "hi", *flags)
    assert (done.returncode, done.stderr) == (0, remark)


def test_a_job_holds_only_the_settings_given_and_files_as_windows_saves_them(here, bare):
    (here.folder / "a.lark").write_bytes('start: "é"\r\n'.encode("utf-16"))
    flags = ("--queue", "cli-unserved", "--raw")
    here.output("submit", "-", *flags, stdin="é".encode("utf-16"))
    here.output("submit", "é", *flags, "--grammar", "a.lark")
    queued = bare.xrange(key("cli-unserved", "commands"))
    jobs = [msgpack.unpackb(fields[b"data"]) for _, fields in queued]
    assert [(job["input"]["prompt"], job["sampling_params"]) for job in jobs] == [
        ("é", {}),
        ("é", {"structured_outputs": {"grammar": 'start: "é"\n'}}),
    ]


@pytest.mark.parametrize(
    ("flag", "content", "cause"),
    [
        ("--tools", b"null", "should not be null"),
        ("--json-schema", b'{"type": "string", "type": "null"}', "the key 'type' twice"),
        ("--grammar", b"\n", "is empty"),
        ("--grammar", 'start: "a"'.encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(here, flag, content, cause):
    (here.folder / "given").write_bytes(content)
    done = here.run("submit", "hi", flag, "given")
    assert (done.returncode, cause in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["-"], b"word " * 400_000, "more than the 8192 tokens"),
        (["-"], b"x" * 33 * 2**20, "max_command_bytes"),
        (["5,999", "--token-ids"], b"", "999 is outside the vocabulary"),
        (["hi", "--suffix", ".", "--max-tokens", 3], b"", "takes no suffix"),
    ],
    ids=["long", "oversized", "id", "suffix"],
)
def test_a_refused_job_gives_one_line(here, arguments, stdin, cause):
    done = here.run("generate", *arguments, stdin=stdin)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(rf"Error: .*{cause}.*\n", done.stderr)


def test_waiting_on_an_empty_queue_says_why_and_sigterm_takes_the_job_back(shell, bare):
    running = shell.start("generate", "hi", "--queue", "cli-typo")
    running.wait_until_it_says("queue cli-typo has no worker yet")
    running.process.terminate()
    assert running.wait() == 143
    assert running.output.endswith("Aborted the job.\n")
    queued = bare.xrange(key("cli-typo", "commands"))
    job, abort = (msgpack.unpackb(fields[b"data"]) for _, fields in queued)
    assert abort == {"type": "abort", "rid": job["rid"]}


def test_status_shows_the_backlog_and_the_workers(shell, client):
    wait_for(lambda: not client.status().running)
    shell.output("submit", "hi", "--queue", "cli-idle")
    assert re.search(r"cli-chat: .*\n0 waiting.*\n.*\nchat +cpu float32", shell.output("status"))
    assert json.loads(shell.output("status", "--json"))["model"]["has_chat_template"]
    queues = {one["queue"]: one for one in json.loads(shell.output("status", "--all", "--json"))}
    assert (queues["cli-idle"]["waiting"], queues["cli-idle"]["workers"]) == (1, [])
    assert [worker["name"] for worker in queues["cli-masked"]["workers"]] == ["masked"]
