"""lm-evaluation-harness through the gateway, against transformers on the same weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny_models import TURN_END_ID, build_chat_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

VERSION = "0.4.13"
QUESTIONS = [
    {"text": "The queue holds the", "choices": ["jobs", "sky", "東京"], "answer": 0},
    {"text": "Why is the sky", "choices": ["order", "blue?", "one block"], "answer": 1},
    {"text": "Café, naïve,", "choices": ["Zürich", "workers", "time"], "answer": 0},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def harness(request):
    """The program in LM_EVAL, else one that is installed once, without torch, in pytest's cache."""
    if given := os.environ.get("LM_EVAL"):
        return Path(given)
    venv = request.config.cache.mkdir(f"lm-eval-{VERSION}")
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        install = ["install", "--quiet", "--no-compile", f"lm_eval[api]=={VERSION}"]
        subprocess.run([venv / "bin/pip", *install], check=True, env=own_environment())
        (venv / "installed").touch()
    return venv / "bin/lm_eval"


def own_environment():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def evaluate(harness, url, folder):
    """Each task's answers, in the order of the questions."""
    (data := folder / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    for name, task in TASKS.items():
        task = task | source | {"task": name, "test_split": "test", "doc_to_text": "text"}
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    command = [harness, "run", "--model", "local-completions", "--tasks", ",".join(TASKS)]
    command += ["--model_args", f"base_url={url}/v1/completions,model=tiny", "--batch_size", "4"]
    command += ["--include_path", folder, "--log_samples", "--output_path", folder / "out"]
    offline = {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run(command, check=True, cwd=folder, env=own_environment() | offline)
    found = {}
    for name in TASKS:
        (file,) = folder.glob(f"out/**/samples_{name}_*.jsonl")
        with file.open() as lines:
            samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
        found[name] = [sample["filtered_resps"] for sample in samples]
    return found


def test_scores_and_texts_are_those_of_transformers(harness, site, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    weights = build_chat_model(tmp_path / "model")
    gateway = site.gateway()
    site.worker(weights, served_name="tiny", dtype="float32")
    found = evaluate(harness, gateway.url, tmp_path)

    model = AutoModelForCausalLM.from_pretrained(weights)
    tokenizer = AutoTokenizer.from_pretrained(weights)
    for question, scores, (text,) in zip(QUESTIONS, found["choose"], found["write"], strict=True):
        prompt = tokenizer.encode(question["text"])
        for choice, (score, _) in zip(question["choices"], scores, strict=True):
            ids = torch.tensor(tokenizer.encode(f"{question['text']} {choice}"))
            with torch.no_grad():
                logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            assert float(score) == pytest.approx(logprobs[len(prompt) - 1 :].sum().item(), abs=1e-3)
        ids = model.generate(
            torch.tensor([prompt]), max_new_tokens=8, do_sample=False, pad_token_id=TURN_END_ID
        )
        assert text == tokenizer.decode(ids[0, len(prompt) :], skip_special_tokens=True)
