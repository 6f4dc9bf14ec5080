"""The head and the sampler as graphs, which here are tapes that keep a graph's rules."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from structlog.testing import capture_logs

from denoised.worker.engine.core import EngineCore
from denoised.worker.engine.executor import InProcessExecutor
from denoised.worker.kernels.interface import KernelBackend, Kernels
from denoised.worker.kernels.reference import scores
from denoised.worker.sampling import unmask
from denoised.worker.text.structured_outputs import constraint_grammar, serialized
from tests.support import cores, golden, kinds, tapes
from tests.worker.engine.test_static_path import Replayer, with_replays

COMMON = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.6},
    {"temperature": 0.8, "top_p": 0.7},
    {"temperature": 1.3, "top_k": 4},
]
OTHERS = [
    {"repetition_penalty": 1.3},
    {"logprobs": 2},
    {"min_p": 0.2},
    {"unmask_order": "margin"},
    {"accept_factor": 1.5},
    {"end_tokens_last": True},
    {"block_size": 80, "max_tokens": 80, "max_denoising_steps": 1},
]
QUICK = ("full", "canvas")


class Taped(Replayer):
    sampled = 0

    def __init__(self, model, sampler, device):
        floor = KernelBackend("whole", tapes.as_one_kernel(scores.floor), graph_safe=True)
        kernels = Kernels.from_backends({"floor": floor})
        super().__init__(model, replace(sampler, kernels=kernels), device)

    def record(self, work):
        """The reference attention reads the host, so `test_triton.py` is what tapes the layers."""
        return work if work.func == self._hidden else tapes.record(work)

    def replay_sampler(self, graph, batch):
        self.sampled += 1
        return super().replay_sampler(graph, batch)


@cache
def pair(kind):
    """One model behind two engines: without graphs, and with them."""
    eager, params = kinds.setup(kind, reference_kernels=True)
    if conditioning := eager.executor.runner.model.conditioning:
        conditioning._product = torch.matmul  # the CPU's own chooses its tokens on the host
    graphed = EngineCore(eager.card, eager.scheduler, InProcessExecutor(eager.executor.runner))
    assert with_replays(graphed, Taped, rows=256) is None
    return eager, graphed, params


def compare(kind, settings):
    """Returns the share of the steps that a graph sampled."""
    eager, graphed, params = pair(kind)
    rng, runner = random.Random(len(settings)), graphed.executor.runner
    jobs = []
    for seed, own in enumerate(settings):
        prompt = kinds.PROMPT[: rng.randint(3, 11)]
        jobs.append((prompt, params | {"seed": seed, "max_tokens": rng.randint(5, 16)} | own))
    runner.sampled = runner.passes = 0
    for got, expected in zip(cores.run(graphed, jobs), cores.run(eager, jobs), strict=True):
        assert got.reason and (got.tokens, got.canvases) == (expected.tokens, expected.canvases)
    return runner.sampled / runner.passes


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow)
        for kind in kinds.KINDS
        if kind not in ("masked-lm", "guidance")
    ],
)
def test_common_jobs_get_the_eager_tokens_at_every_step_alone_and_together(kind):
    for settings in (COMMON[:1], COMMON[1:2], COMMON[1:3], COMMON):
        assert compare(kind, settings) > 0.7  # some passes only prefill


@pytest.mark.parametrize("other", OTHERS, ids=lambda other: next(iter(other)))
def test_any_other_setting_takes_its_batch_out_of_the_graph(other):
    assert compare("full", [other]) == 0
    assert compare("full", [COMMON[3] | {"max_tokens": 8}, other | {"max_denoising_steps": 2}]) < 1


def test_guidance_is_sampled_without_a_graph():
    assert compare("full", [{"cfg_scale": 1.0}]) == 0


def test_a_grammar_redraws_from_logits_that_a_graph_has_not_kept():
    grammar = {"grammar": serialized(constraint_grammar({"regex": "[a-f]{12}"}))}
    assert compare("canvas", [COMMON[0], COMMON[1] | grammar, COMMON[3] | grammar]) > 0


def test_padding_changes_no_jobs_self_conditioning():
    _, graphed, params = pair("canvas")
    conditioning = graphed.executor.runner.model.conditioning
    conditioning._memory.zero_()
    cores.run(graphed, [(kinds.PROMPT, params | {"max_tokens": 8})] * 3)  # padded to 4 canvases
    written = conditioning._memory.any(1).nonzero().flatten().tolist()
    assert len(written) == 3 * 8 + 1 and written[0] > 0 and written[-1] == conditioning.spare_row


@pytest.mark.slow
def test_a_step_of_4096_rows_is_replayed_and_a_longer_one_is_not():
    core = cores.load(**golden.options("llada"), reference_kernels=True, max_step_tokens=8192)
    params = {"max_tokens": 64, "block_size": 64, "max_denoising_steps": 1, "temperature": 1}
    jobs = [([5 + n] * 2, params | {"seed": n, "cache_mode": "none"}) for n in range(63)]
    expected = [outcome.tokens for outcome in cores.run(core, jobs)]
    assert with_replays(core, Taped, rows=4096) is None
    runner = core.executor.runner
    for count, graphs in ((62, 1), (63, 0)):  # of 66 rows each
        runner.sampled = runner.replayed = 0
        assert [outcome.tokens for outcome in cores.run(core, jobs[:count])] == expected[:count]
        assert (runner.replayed, runner.sampled) == (graphs, graphs)


def test_a_sampler_graph_that_is_wrong_is_dropped_with_a_warning_and_the_layers_stay():
    class Unseeded(Replayer):
        def _decisions(self, blank, inputs):
            return super()._decisions(blank, inputs | {"keys": inputs["rows"]})

    core, case = cores.load(**golden.options("sdar")), golden.cases("sdar")[0]
    with capture_logs() as logs:
        assert "off by" in with_replays(core, Unseeded)
    assert [(log["log_level"], log["operation"]) for log in logs] == [("warning", "sampler")]
    assert core.executor.runner.replays and not core.executor.runner.sampler_graphs
    assert cores.run_one(core, case.prompt, **case.params).tokens == case.tokens


def test_the_layers_graphs_go_too_if_a_failed_sampler_graph_has_spoiled_them():
    class Spoiling(Replayer):
        def capture_sampler(self, *_):
            self.replays |= dict.fromkeys(self.replays, lambda: 1 / 0)
            raise RuntimeError("the capture failed")

    core, case = cores.load(**golden.options("sdar")), golden.cases("sdar")[0]
    with capture_logs() as logs:
        with_replays(core, Spoiling)
    assert [log["operation"] for log in logs] == ["sampler", "step"]
    assert cores.run_one(core, case.prompt, **case.params).tokens == case.tokens


def test_a_long_default_block_does_not_swell_the_graphs():
    core = cores.load(**golden.options("llada"), defaults={"block_size": 128})
    assert with_replays(core, rows=256) is None
    for size, graphs in core.executor.runner.sampler_graphs.items():
        assert all(graph.blank.arrays["cells"].size <= 64 * size for graph in graphs)
    assert graphs[0].blank.arrays["cells"].shape == (128, 128)


def test_a_plugins_unmask_order_is_never_captured(monkeypatch):
    monkeypatch.setitem(
        unmask.ORDERS._values, "own", lambda c: c.probability * c.margin.max().item()
    )
    core = cores.load(**golden.options("sdar"), defaults={"unmask_order": "own"})
    assert with_replays(core) is None
    assert core.executor.runner.replays and not core.executor.runner.sampler_graphs


@pytest.mark.parametrize(
    "work",
    [lambda x: x.sum().item(), lambda x: x[x > 0], torch.nonzero, lambda x: x + torch.tensor([1])],
)
def test_a_tape_refuses_what_a_graph_cannot_capture(work):
    x = torch.ones(3)
    with torch.inference_mode(), pytest.raises(AssertionError, match=r"captured|reads from"):
        tapes.Tape(lambda: work(x))


def test_a_tape_sees_new_values_in_tensors_but_not_on_the_host():
    x, host = torch.ones(1), [2]
    tape = tapes.Tape(lambda: x * host[0])
    x[0] = host[0] = 5
    assert tape.replay().tolist() == [10]
