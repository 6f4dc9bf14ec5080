"""What is done with each example. The keys are patterns, sought in a command or a Python block."""

import re

# These run as written. A command that is neither here nor in NOT_RUN fails a test.
RUN = r"(\w+=\$\()?(denoised|curl|grpcurl|redis-cli|python|printf|echo|cat|export) "

# test_commands.py still checks their arguments.
NOT_RUN = {
    r"--gpus|--device cuda|^scripts/gpu-check": "It needs a GPU.",
    r"^docker compose": "It needs a container engine. tests/cli/test_deployment.py reads the file.",
    r"^pip install|-m venv|^\. \.venv": "It sets Python up, as tests/cli/test_install.py does.",
    r"^scripts/test|pytest ": "It runs these tests.",
    r"^scripts/demo": "It installs packages. tests/cli/test_demo.py runs it.",
    r"^scripts/soak": "It installs packages. tests/soak/test_soak.py runs a short soak.",
    r"^lm_eval": "It needs an environment of its own. tests/gateway/test_harness.py runs it.",
    r"benchmarks\.peers .*dense-1b": "It writes 1B weights in eight formats.",
    r"benchmarks\.gemma_pass": "It takes 12 GB.",
    r"benchmarks\.full_size": "It writes 16 GB. test_full_size.py runs a small one.",
    r"benchmarks\.rank_memory": "It loads 18 ranks. tests/worker/ranks/test_weights.py loads four.",
    r"benchmarks\.scale .*backlog": "It queues 100,000 jobs, whatever --jobs says.",
    r"benchmarks\.scale newcomer": "It queues 20,000 jobs, whatever --jobs says.",
}

# Python that is a piece of one of our modules, by page. test_commands.py runs it there.
PIECES = "docs/adding-a-model.md"

# Its blocks build on each other, and its keys would close the gateway of the other pages.
TOUR = "docs/backend.md"

# Flags that are added to a command, so that it ends within seconds. The last of two flags wins.
_ONCE = "--rounds 1 --threads 1"
SMALLEST = {
    r"^denoised bench": "--jobs 4",
    r"^denoised tune": "--rows 2 --max-nfe 2",
    r"benchmarks\.batch_memory": "--rows 200",
    r"benchmarks\.card_sizes": "--model SDAR-1.7B",
    r"benchmarks\.chat": f"{_ONCE} --max-tokens 4",
    r"benchmarks\.denoise": f"{_ONCE} --steps 1",
    r"benchmarks\.peers": f"{_ONCE} --types int8 --openvino '' --llama-cpp ''",
    r"benchmarks\.files": "--megabytes 1",
    r"benchmarks\.drafter": f"{_ONCE} --max-tokens 4 --jobs 2",
    r"benchmarks\.flow": "--only dead_link",
    r"benchmarks\.gateway": "--streams 8 --batch 4 --seconds 1 --rates 2",
    r"benchmarks.load_memory": "--model GSAI-ML/LLaDA-8B-Instruct",
    r"benchmarks\.(profile_step|scaling)": _ONCE,
    r"benchmarks\.quality": "--passages 1 --precisions int8",
    r"benchmarks\.scale compare": "--jobs 20 --rounds 1 --queues denoised streams",
    r"benchmarks\.self_conditioning": "--vocab-size 2048",
    r"benchmarks\.suffix_window": f"{_ONCE} --layers 1",
    r"benchmarks\.through_queue": f"{_ONCE} --steps 2",
}

# These exit with 1 if they miss a target, which means nothing at that size.
HAS_TARGET = r"benchmarks.(flow|gateway|load_memory)"

# What a block must print. The models' weights are random, so free text can be anything.
PRINTS = {
    r"--choice Paris": r"^(Paris|Rome)$",
    r"--json-schema": r'"age"\s*:\s*\d+',
    r"--logprobs 2": r'"logprob": -\d.*"top": \[\{',
    r"cat answers\.csv": r'France\?",1,(?s:.*)Japan\?",2,',
    r"denoised batch": r"has 2 of 2 rows",
    r"denoised bench": r"^4 jobs in (?s:.*)\"finished\": 4",
    r"denoised jobs --user": r"\bann\b",
    r"--tenant paused": r"Its tenant is paused",
    r"denoised dead": r"poison\.retry-",
    r"denoised doctor": r"^Device cpu",
    r"denoised result .*--json": r'^\{"type": "reply"',
    r"denoised status": r"0 waiting",
    r"denoised tune": r"^The fastest within a loss of 2%",
    r"benchmarks\.suffix_window": r"suffix_window 32: \d+ ms",
    r"reply:hello-1": r'"type": ?"reply", ?"rid": ?"hello-1"',
    r"reply:hello-2": r'"finish_reason": ?"aborted"',
    r"curl .*/v1/completions": r'"completion_tokens":8',
    r"curl .*/generate": r'"buffer_snapshot"(?s:.*)"final"(?s:.*)^data: \[DONE\]',
    r"grpcurl ": r'"generated_token_count": 8',
    r"response_model=Person": r"^name=.* age=\d+$",
    r"tool_choice=named": r"^get_weather \{'city': '(Paris|Rome)'\}$",
    r"#\[0-9a-f\]": r"^#[0-9a-f]{6}\b",
    r"denoised keys list": r"^key-\w{8} +acme ",
    r"webhooks\.unwrap": r"^response\.(completed|incomplete) ",
    r"denoised webhooks list": r"globex(?s:.*)^wh-\w+ +acme +1 +0 +0 ",
    r"right_to_left": r"\A1 (▨|\[MASK\]|<\|?mask\|?>){9}(?!\1)",
    r"client\.endings": r"^ann 8$",
    r"client\.dead_letters": r"^poison ",
    r"benchmarks\.batch_memory": r"^Each row is there once",
    r"benchmarks\.card_sizes": r"^\| SDAR-1.7B-Chat \| 8 GB \(18,400\)",
    r"benchmarks\.chat": r"^  Denoised: [\d.]+ tokens/s",
    r"benchmarks\.denoise": r"^int8, share of the matmul rate: \d",
    r"benchmarks\.files": r"^Each line is answered once",
    r"client\.batches\.create": r"^France (?s:.*)^Japan ",
    r"benchmarks\.drafter": r"^  useless: .* the same text: True",
    r"benchmarks\.gateway": r"^16 .* MiB$",
    r"benchmarks.load_memory": r"^\| GSAI-ML.* \| float32 \|",
    r"benchmarks\.peers": r"^32 rows, Denoised int8: \d",
    r"benchmarks\.profile_step": r"^int8, cache dual: ",
    r"benchmarks\.quality": r"KL \d",
    r"benchmarks\.scale compare": r"times bare streams",
    r"benchmarks\.scaling": r"^10 jobs: time",
    r"benchmarks\.schemas": r"^1 valid\b",
    r"benchmarks\.step_calls": r"GPU idle: \d",
    r"benchmarks\.through_queue": r"the same tokens: True",
}

# The only addresses that an example may name. Each is replaced by one that the test has set up.
HTTP, GRPC, SENTINELS = "127.0.0.1:8000", "127.0.0.1:8033", "s1,s2,s3"
BACKEND = "127.0.0.1:8080"
ADDRESSES = (HTTP, GRPC, SENTINELS, BACKEND)


def look_up(table, code):
    return [value for pattern, value in table.items() if re.search(pattern, code)]


def steps(block):
    """What is run of a block: its commands, or its program."""
    if block.language == "python" and block.page != PIECES:
        return [block.code]
    return [command for command in block.commands if not look_up(NOT_RUN, command)]


def faults(block):
    """Why a block's steps are not safe to run."""
    found = []
    for step in steps(block):
        named = re.findall(
            r"(?<=://)[^/\s\"']+|localhost|\d+(?:\.\d+){3}\S*|--\S*(?:host|port)\b", step
        )
        found += [f"it names {name}" for name in named if name not in ADDRESSES]
        if block.language == "sh" and not re.match(RUN, step):
            found.append(f"{step!r} is neither in RUN nor in NOT_RUN")
        if re.match(r"\w*curl ", step) and not named:
            found.append(f"{step!r} names no known address")
    return found
