"""Real groups of ranks over gloo. One group loads each checkpoint in turn, to spare its imports."""

import gc
import ipaddress
import resource
from contextlib import contextmanager

import psutil
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from denoised.worker import Engine, LoadError
from denoised.worker.config.options import EngineOptions
from denoised.worker.engine import load
from denoised.worker.engine.ranks.leader import Leader
from denoised.worker.errors import EngineFailure
from denoised.worker.kernels.self_test import relative_error
from tests.support import cores, golden, in_4_bits, kinds, oracles
from tests.support.agreement import agree, controlled_jobs
from tests.support.workers import has_ended
from tests.worker.kernels.cuda import checkpoints
from tests.worker.strategies.test_block_drafts import check_rounds

IDS, CAUSAL = list(range(10, 40)), list(range(1, 31))
# Four ranks are more than these models' KV heads.
also_on_four = pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])


@pytest.fixture
def size():
    return 2


@pytest.fixture(scope="module")
def leaders():
    sizes = {n: EngineOptions(model="any", device="cpu", tensor_parallel=n) for n in (2, 4)}
    yield (leaders := {size: Leader(options) for size, options in sizes.items()})
    for leader in leaders.values():
        leader.stop()


@pytest.fixture
def leader(leaders, size):
    return leaders[size]


@pytest.fixture
def in_group(leader, monkeypatch):
    """Calls a function, in which `cores.load` gives a core on the shared group."""

    def load_core(options):
        divided = options.model_copy(update={"tensor_parallel": len(leader.devices)})
        return load.load_core(divided, leader=leader)

    def call(function, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(cores, "load_core", load_core)
            return function(*args, **kwargs)

    return call


@pytest.mark.parametrize("family", golden.MODELS)
def test_golden_cases_give_their_tokens(family, in_group):
    core, cases = in_group(cores.load, **golden.options(family)), golden.cases(family)
    outcomes = cores.run(core, [(case.prompt, case.params) for case in cases])
    assert [outcome.tokens for outcome in outcomes] == [case.tokens for case in cases]


@also_on_four
@pytest.mark.parametrize("model", ["dflash", "nemotron"])
def test_each_round_has_the_references_draft(model, in_group):
    core = in_group(cores.load, **golden.options(model), always_draft=True)
    check_rounds(core, golden.cases(model))


@pytest.mark.parametrize("name", in_4_bits.CHECKPOINTS)
def test_4_bit_checkpoints_give_the_golden_logits(name, in_group):
    for got, wanted in in_4_bits.logit_pairs(in_group(cores.load, in_4_bits.FOLDER / name), name):
        assert (got - wanted).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["qwen3_int4_asymmetric", "gemma_ct_nvfp4"])
def test_the_fast_4_bit_path_is_about_as_exact_as_on_one_rank(name, in_group):
    options = {"model": in_4_bits.FOLDER / name, "dtype": "auto"}
    both = cores.load(**options), in_group(cores.load, **options)
    alone, divided = (relative_error(*next(in_4_bits.logit_pairs(core, name))) for core in both)
    assert divided < max(1.5 * alone, 1e-4)


@pytest.mark.parametrize("scheme", ["rows", "oblong blocks"])
def test_fp8_checkpoints_give_transformers_logits(scheme, in_group, tmp_path):
    checkpoints.mixture(tmp_path)
    peer = checkpoints.widened_peer(tmp_path, checkpoints.store_in_fp8(tmp_path, scheme))
    got = cores.logits(in_group(cores.load, tmp_path), IDS, CAUSAL)
    assert relative_error(got, peer(torch.tensor([IDS])).logits[0]) < 1e-5


@pytest.mark.parametrize(
    "options", [{"quantize": "int8"}, {"quantize": "int4"}, {"dtype": "bfloat16"}], ids=str
)
def test_rounded_weights_are_about_as_exact_as_on_one_rank(options, in_group):
    exact = cores.logits(cores.load(**golden.options("sdar")), IDS, CAUSAL)
    options = golden.options("sdar") | options
    both = cores.load(**options), in_group(cores.load, **options)
    alone, divided = (relative_error(cores.logits(core, IDS, CAUSAL), exact) for core in both)
    assert 0 < divided < 1.5 * alone


@also_on_four
def test_grammars_and_controls_give_one_ranks_tokens_and_fingerprint(in_group):
    alone, params = kinds.setup("canvas")
    divided = in_group(kinds.core_of.__wrapped__, "gemma")
    assert agree(divided, alone, controlled_jobs(params))
    assert divided.card.fingerprint == alone.card.fingerprint


@pytest.mark.parametrize("kind", ["drafter", "self-speculation"])
def test_drafts_are_accepted_as_on_one_rank(kind, in_group):
    """A wrong draft changes no token, so the passes are compared."""
    model = kinds.KINDS[kind][0]
    both = kinds.core_of(model), in_group(kinds.core_of.__wrapped__, model)
    jobs = [(case.prompt, case.params) for case in golden.cases(model) if case.rounds]
    alone, divided = ([outcome.nfe for outcome in cores.run(core, jobs)] for core in both)
    assert jobs and divided == alone


def test_the_fingerprint_covers_the_other_ranks_experts(in_group):
    options = golden.options("sdar_moe")
    assert (
        in_group(cores.load, **options).card.fingerprint == cores.load(**options).card.fingerprint
    )


@also_on_four
def test_adapters_give_one_ranks_tokens(in_group, tmp_path):
    options = {"model": checkpoints.with_adapter(tmp_path), "lora": [f"a={tmp_path}"]}
    params = {"max_tokens": 8, "temperature": 0, "logprobs": 0}
    jobs = [(kinds.PROMPT, params | {"adapter_id": name}) for name in ("a", None)]
    divided = in_group(cores.load, **options)
    assert agree(divided, cores.load(**options), jobs)
    adapted, plain = cores.run(divided, jobs)
    assert adapted.scores != plain.scores


def test_ranks_listen_on_loopback_alone(leader, in_group):
    in_group(cores.load, **golden.options("sdar"))
    for follower in leader.followers:
        sockets = psutil.Process(follower.process.pid).net_connections()
        assert sockets and all(ipaddress.ip_address(s.laddr.ip).is_loopback for s in sockets)


@contextmanager
def short_of_memory(pid):
    process = psutil.Process(pid)
    before = process.rlimit(resource.RLIMIT_AS)
    process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + (24 << 20), before[1]))
    try:
        yield
    finally:
        process.rlimit(resource.RLIMIT_AS, before)


def test_a_follower_that_runs_out_of_memory_halves_the_batch(leader, in_group, tmp_path):
    """Its first MLP needs 128 MiB for these 512 rows, more than the heap keeps spare."""
    config = hf.LlamaConfig(**oracles.DECODER | {"intermediate_size": 65_536})
    oracles.saved(hf.LlamaForCausalLM(config), tmp_path, scale=0.02)
    core = in_group(cores.load, tmp_path, reference_kernels=True, kv_tokens=2048)
    jobs = [([5 + n] * 15, {"max_tokens": 1, "temperature": 0, "logprobs": 0}) for n in range(34)]
    outcomes = {}
    for key, (prompt, params) in enumerate(jobs):
        core.add(cores.request(core, key, prompt, **params))
    with short_of_memory(leader.followers[-1].process.pid):
        cores.step(core, outcomes)
    assert not outcomes and core.scheduler.row_budget < core.scheduler.max_rows
    cores.finish(core, outcomes)
    for key in (0, 33):
        wanted = cores.run_one(core, jobs[key][0], **jobs[key][1])
        assert outcomes[str(key)].tokens == wanted.tokens
        assert outcomes[str(key)].scores[0].logprob == pytest.approx(wanted.scores[0].logprob, 1e-4)


@pytest.mark.parametrize("kernel", ["_branch", "_experts"])
def test_rank_0_running_out_in_mid_pass_changes_no_token(kernel, in_group, monkeypatch):
    alone, params = kinds.setup("canvas")
    core = in_group(kinds.core_of.__wrapped__, "gemma")
    layer, calls = core.executor.runner.model._layers[0], []

    real = getattr(layer, kernel)

    def every_third(*args):
        calls.append(None)
        if len(calls) % 3 == 0:
            raise MemoryError
        return real(*args)

    monkeypatch.setattr(layer, kernel, every_third)
    assert agree(core, alone, controlled_jobs(params)[:3]) and len(calls) > 6


@pytest.mark.slow
def test_a_followers_refusal_reaches_the_user_and_leaves_no_process(tmp_path):
    options = golden.options("sdar_moe") | {"device": "cpu", "tensor_parallel": 2}
    tensors = load_file(golden.GOLDEN / "sdar_moe" / "model.safetensors")
    stray = next(name for name in tensors if ".experts.7." in name).replace("weight", "bias")
    save_file(tensors | {stray: torch.ones(3)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").symlink_to(golden.GOLDEN / "sdar_moe" / "config.json")
    before = set(psutil.Process().children())
    with pytest.raises(LoadError, match=f"{stray}, which nothing uses"):
        Engine(**options | {"model": tmp_path}, defaults={"block_size": 4})
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["frozen", "collected"])
def test_an_engine_in_a_program_leaves_no_rank_behind(ending):
    before, case = set(psutil.Process().children()), golden.cases("sdar")[0]
    engine = Engine(**golden.options("sdar"), device="cpu", tensor_parallel=2, rank_timeout_s=3)
    (follower,) = set(psutil.Process().children()) - before
    assert engine.generate([case.prompt], **case.params)[0].token_ids == case.tokens
    if ending == "frozen":
        follower.suspend()
        for _ in range(2):
            with pytest.raises(EngineFailure, match="Rank 1 has been frozen for 3 s"):
                engine.generate([case.prompt], **case.params)
    else:
        del engine
        gc.collect()
    assert has_ended(follower)
