"""Whether tiny models give the right results on the GPU.

Expected values are the golden cases', transformers', or the reference kernels' on the CPU.
"""

import json
import re
import tempfile
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as hf
from safetensors.torch import load_file
from structlog.testing import capture_logs

from benchmarks import plain_loop, shapes
from benchmarks.gpu_check import card
from benchmarks.gpu_check.card import expect, expect_none, expect_tuned, expect_under, row_errors
from benchmarks.gpu_check.parts import CONTROL_GROUPS
from denoised.worker import Engine
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine import load
from denoised.worker.engine.ranks.leader import Leader
from denoised.worker.kernels.self_test import relative_error
from tests.support import agreement, cores, golden, in_4_bits, kinds, oracles, tiny_models
from tests.support.images import Oracle, file_of, picture, said
from tests.worker.kernels.cuda import checkpoints

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}  # of the median row of logits
FP8_TOLERANCE = 0.12  # rounding the inputs gives 0.07, and one matrix's wrong scales 0.4
ROUNDED_TOLERANCES = {"fp8": 0.2, "int4": 0.4}  # of `--quantize`, from the exact model
RANK_DEVICES = {"gloo": "cuda:0,cuda:0", "nccl": "cuda:0,cuda:1"}  # ranks that share a GPU use gloo
ON_CPU = {"device": "cpu", "dtype": "float32", "reference_kernels": True}
_FP8_OPERATIONS = ("fp8_linear", "fp8_experts")
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
}
_ANSWERS = [{"colour": c, "ripe": r} for c in ("red", "blue") for r in (True, False)]
_CONSTRAINTS = {  # each with a test of its text
    "json": (_SCHEMA, lambda text: json.loads(text) in _ANSWERS),
    "regex": ("#[0-9a-f]{6}", lambda text: re.fullmatch("#[0-9a-f]{6}", text)),
    "choice": (["yes", "no", "perhaps"], lambda text: text in ("yes", "no", "perhaps")),
}


def on_gpu(**options):
    return {"device": shapes.DEVICE, "dtype": "float32", "max_step_tokens": 64} | options


def load_tiny(**options):
    card.free_memory()
    return cores.load(**on_gpu(**options))


def kernels():
    for dtype in TOLERANCES:
        platform = load.choose_platform(shapes.DEVICE, dtype)
        for operation in platform.deferred:
            platform.try_deferred(operation)
        checks = platform.checks.values()
        yield {dtype: {check.operation: [check.backend, check.error] for check in checks}}
        yield expect_none(f"{dtype} failures", [c.failure for c in checks if c.failure])


def family(name):
    """Exact tokens in float32, alone and together. bfloat16, the default, can only be near."""
    cases = golden.cases(name)
    jobs = [(case.prompt, case.params) for case in cases]
    options = golden.options(name) | {"always_draft": any(case.rounds for case in cases)}
    for dtype, tolerance in TOLERANCES.items():
        core = load_tiny(**options | {"dtype": dtype})
        yield expect_tuned(dtype, core, "sampler")
        together = cores.run(core, jobs)
        yield expect_none(f"{dtype} failures", [job.failure for job in together if job.failure])
        if dtype == "float32":
            wrong = []
            for case, job, mixed in zip(cases, jobs, together, strict=True):
                (alone,) = cores.run(core, [job])
                if not (alone.tokens == mixed.tokens == case.tokens and alone.nfe <= case.passes):
                    wrong.append(case.name)
            yield {"cases": len(cases)} | expect_none("wrong cases", wrong)
        if name in golden.FAMILIES:
            yield expect_under(f"{dtype} logits error", _error(_probes(core, name)), tolerance)


def _wrong_cases(core, name):
    """The golden cases whose tokens differ when all run together."""
    cases = golden.cases(name)
    got = cores.run(core, [(case.prompt, case.params) for case in cases])
    return [case.name for case, job in zip(cases, got, strict=True) if job.tokens != case.tokens]


def _probes(core, name):
    data = load_file(golden.GOLDEN / name / "logits.safetensors")
    for n in (0, 1):
        ids, ends = data[f"input_ids_{n}"].tolist(), data[f"attention_mask_{n}"].sum(1).tolist()
        yield cores.logits(core, ids, ends), data[f"logits_{n}"]


def _error(pairs):
    return torch.stack([row_errors(*pair).median() for pair in pairs]).max()


def failed_capture():
    """After a call that no graph may hold, the layers keep their graphs and memory can be freed."""

    def waiting(*given, decisions=load.CudaGraphRunner._decisions):
        if card.cuda.is_current_stream_capturing():
            card.cuda.current_stream().synchronize()
        return decisions(*given)

    stream = card.cuda.current_stream()
    with patch.object(load.CudaGraphRunner, "_decisions", waiting), capture_logs() as logs:
        core = load_tiny(**golden.options("sdar"))
    dropped = [log.get("operation") for log in logs if log["log_level"] == "warning"]
    yield expect("graphs dropped", dropped, dropped == ["sampler"])
    yield expect("same stream", (same := card.cuda.current_stream() == stream), same)
    yield expect_none("wrong cases", _wrong_cases(core, "sdar"))
    before = card.cuda.memory_reserved()
    torch.empty(256 << 20, dtype=torch.uint8, device=shapes.DEVICE)
    card.free_memory()
    yield expect("bytes not freed", (kept := card.cuda.memory_reserved() - before), kept <= 0)


def controls(group):
    """The golden cases are greedy and use no controls, so for the rest the CPU is the reference."""
    for kind in [*kinds.KINDS][group::CONTROL_GROUPS]:
        gpu, params = kinds.setup(kind, device=shapes.DEVICE, max_step_tokens=64)
        cpu, _ = kinds.setup(kind, reference_kernels=True, max_step_tokens=64)
        jobs = agreement.controlled_jobs(params)
        yield expect_none(f"{kind} differs", agreement.differences(gpu, cpu, jobs))


def lora():
    with tempfile.TemporaryDirectory() as folder:
        options = _with_adapter(folder)
        gpu, cpu = load_tiny(**options), cores.load(**options, **ON_CPU)
    yield expect_tuned("", gpu)
    jobs = _adapter_jobs()
    for name, batch in {"mixed": jobs, "adapter": jobs[:1], "no adapter": jobs[1:]}.items():
        yield expect_none(f"{name} differs", agreement.differences(gpu, cpu, batch))
    adapted, plain = cores.run(gpu, jobs)
    yield expect("adapter applies", (applies := adapted.tokens != plain.tokens), applies)


def _with_adapter(folder):
    return {"model": str(checkpoints.with_adapter(Path(folder))), "lora": [f"a={folder}"]}


def _adapter_jobs():
    params = {"max_tokens": 16, "seed": 0, "logprobs": 0}
    return [(kinds.PROMPT, params | {"adapter_id": name}) for name in ("a", None)]


def fp8():
    """Checkpoints with each kind of scale, beside transformers on the weights they stand for."""
    for scales in checkpoints.FORMATS:
        core, error = _fp8_error(load_tiny, scales)
        yield expect_under(f"{scales} logits error", error, FP8_TOLERANCE)
        yield expect_tuned(scales, core, *_FP8_OPERATIONS)
    yield from _quantized("fp8", *_FP8_OPERATIONS)
    yield from _quantized("fp8", *_FP8_OPERATIONS, fp8_head=True)


def _fp8_error(load, scales):
    with tempfile.TemporaryDirectory() as name:
        checkpoints.mixture(folder := Path(name))
        peer = checkpoints.widened_peer(folder, checkpoints.store_in_fp8(folder, scales))
        core = load(model=name, dtype="bfloat16")
    return core, _causal_error(core, peer)


def int4():
    for name, (dtype, tolerance) in product(in_4_bits.CHECKPOINTS, TOLERANCES.items()):
        core = load_tiny(model=in_4_bits.FOLDER / name, dtype=dtype)
        error = _error(in_4_bits.logit_pairs(core, name))
        yield expect_under(f"{name} {dtype} logits error", error, tolerance)
        yield expect_tuned(f"{name} {dtype}", core, "int4_linear")
    yield from _quantized("int4", "int4_linear")


def _quantized(kind, *operations, fp8_head=False):
    with tempfile.TemporaryDirectory() as folder:
        peer = checkpoints.mixture(Path(folder))
        core = load_tiny(model=folder, dtype="bfloat16", quantize=kind, fp8_head=fp8_head)
    flags, error = f"--quantize {kind}{' --fp8-head' * fp8_head}", _causal_error(core, peer)
    yield expect_under(f"{flags} logits error", error, ROUNDED_TOLERANCES[kind])
    yield expect_tuned(flags, core, *operations)


def _causal_error(core, peer):
    ids = list(range(10, 40))
    logits = cores.logits(core, ids, range(1, len(ids) + 1))
    return relative_error(logits, peer(torch.tensor([ids])).logits[0])


def masked_lms():
    mask, prompts = 4, [[0, 9, 30], [0, 5, 6, 50, 21]]
    sizes = oracles.DECODER | {"pad_token_id": 1, "bos_token_id": 0}
    del sizes["num_key_value_heads"]
    ends = {"cls_token_id": 0, "sep_token_id": 2}
    configs = [hf.BertConfig(**sizes), hf.RobertaConfig(**sizes)]
    configs.append(hf.ModernBertConfig(**sizes, **ends, local_attention=8))
    params = {"temperature": 0, "accept_threshold": 1, "ignore_eos": True, "max_tokens": 8}
    for config, (dtype, tolerance) in product(configs, TOLERANCES.items()):
        with tempfile.TemporaryDirectory() as folder:
            model = oracles.saved(hf.AutoModelForMaskedLM.from_config(config), folder)
            core = load_tiny(model=folder, mask_token_id=mask, dtype=dtype)
        name, ids = f"{config.model_type} {dtype}", list(range(5, 25))
        pair = cores.logits(core, ids, [len(ids)] * len(ids)), model(torch.tensor([ids])).logits[0]
        yield expect_under(f"{name} logits error", _error([pair]), tolerance)
        got = [job.tokens for job in cores.run(core, [(prompt, params) for prompt in prompts])]
        wanted = [plain_loop.denoise(model, prompt, mask, 8, 8, 1) for prompt in prompts]
        is_right = got == wanted if dtype == "float32" else [*map(len, got)] == [8, 8]
        yield expect(f"{name} tokens", got, is_right)


def images():
    cat, tall = file_of(picture(1)), file_of(picture(3, (31, 200)))
    chats = [[said(*parts)] for parts in [(cat, "Why?"), ("A ", tall, cat, "?"), ("Why?",)]]
    params = {"max_tokens": 16, "max_denoising_steps": 2, "ignore_eos": True, "seed": 1}
    with tempfile.TemporaryDirectory() as folder:
        Oracle(Path(folder))
        options = on_gpu(max_step_tokens=256)
        gpu, cpu = Engine(folder, **options), Engine(folder, **options | ON_CPU)
        usual = Engine(folder, **options | {"dtype": "bfloat16"})
    wanted = cpu.generate(chats, **params, logprobs=0)
    for name in ("first", "from the prefix cache"):
        pairs = [*zip(gpu.generate(chats, **params, logprobs=0), wanted, strict=True)]
        same = [ours.token_ids == theirs.token_ids for ours, theirs in pairs]
        yield expect(f"{name}: same tokens", same, all(same))
        scores = torch.tensor([[[t.logprob for t in r.logprobs] for r in pair] for pair in pairs])
        yield expect_under(f"{name}: logprob error", scores.diff(dim=1).abs().max(), 1e-3)
    lengths = [len(reply.token_ids) for reply in usual.generate(chats, **params)]
    yield expect("bfloat16 lengths", lengths, lengths == [16] * len(chats))


def grammars():
    """Constraints as users give them, in bfloat16, where each text must still be valid."""
    models = {"masked": tiny_models.build_masked_model, "causal": tiny_models.build_chat_model}
    for kind, build in models.items():
        with tempfile.TemporaryDirectory() as folder:
            engine = Engine(build(Path(folder)), **on_gpu(dtype="bfloat16", max_model_len=256))
        for key, (value, is_valid) in _CONSTRAINTS.items():
            constraint = {key: value} | ({"whitespace_pattern": " ?"} if key == "json" else {})
            own = [{"seed": n, "temperature": n % 2} for n in range(4)]
            replies = engine.generate(
                ["Why?"] * 4, own, max_tokens=64, structured_outputs=constraint
            )
            texts = [reply.text for reply in replies]
            yield expect(f"{kind} {key}", texts, all(map(is_valid, texts)))


@contextmanager
def _two_ranks(backend):
    """Yields a function that loads a model on them."""
    settings = on_gpu(device=RANK_DEVICES[backend], tensor_parallel=2, kv_tokens=4096)
    leader = Leader(EngineOptions(model="any", **settings))
    try:
        yield lambda **options: load.load_core(EngineOptions(**settings | options), leader=leader)
    finally:
        leader.stop()


def ranks_golden(backend):
    with _two_ranks(backend) as load_divided:
        for name in golden.FAMILIES:
            core = load_divided(**golden.options(name))
            yield expect_none(f"{name} wrong cases", _wrong_cases(core, name))


def ranks_formats(backend):
    with _two_ranks(backend) as load_divided, tempfile.TemporaryDirectory() as folder:
        options = _with_adapter(folder)
        pair = load_divided(**options), cores.load(**options, **ON_CPU)
        yield expect_none("lora differs", agreement.differences(*pair, _adapter_jobs()))
        for name in in_4_bits.CHECKPOINTS:
            pairs = in_4_bits.logit_pairs(load_divided(model=str(in_4_bits.FOLDER / name)), name)
            error = torch.stack([(a - b).abs().max() for a, b in pairs]).max()
            yield expect_under(f"{name} logits error", error, 1e-3)
        error = _fp8_error(load_divided, "blocks of 128")[1]
        yield expect_under("fp8 logits error", error, FP8_TOLERANCE)
