"""The padded, static buffers that graphs replay, run on the CPU; and the start-up checks."""

import gc
import json
import weakref
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock, create_autospec

import pytest
import torch
from structlog.testing import capture_logs

from denoised.worker.engine.cuda_graphs import CudaGraphRunner, StagingBuffer
from denoised.worker.engine.forward_batch import ROW_FIELDS
from denoised.worker.engine.graph_checks import capture_checked
from denoised.worker.engine.profile_run import Sizes, profile_step
from denoised.worker.errors import LoadError
from denoised.worker.kernels.interface import KernelBackend
from denoised.worker.kernels.platform import Platform
from denoised.worker.kernels.reference import attention, experts, rowwise
from denoised.worker.models import self_test
from denoised.worker.models.config import Config
from denoised.worker.models.families.llada import llada2
from denoised.worker.models.quantization import Quantization
from tests.support import cores, golden, oracles
from tests.worker.kernels.cuda import checkpoints


class Replayer(CudaGraphRunner):
    """Replays on the very tensors that it recorded, as a graph does."""

    replayed = passes = 0

    def record(self, work):
        return work

    def run(self, batch):
        self.coming, self.passes = batch, self.passes + 1
        return super().run(batch)

    def forward(self, batch, arrays):
        self.coming = batch
        return super().forward(batch, arrays)

    def _hidden(self, batch, inputs):
        # Triton's attention reads the segments from the buffers; the reference needs them here.
        self.replayed += 1
        segments = self.coming.padded(batch.rows).segments
        return super()._hidden(replace(batch, segments=segments), inputs)


def with_replays(core, kind=Replayer, rows=128):
    """Returns why the graphs failed their checks, if they did."""
    eager = core.executor.runner
    core.executor.runner = kind(eager.model, eager.sampler, eager.device)
    sizes = Sizes(rows, rows, core.card.context_length, graph_rows=rows, graph_logit_rows=rows)
    return capture_checked(core.executor.runner, core.card, sizes)[-1].failure


@pytest.mark.parametrize("family", golden.MODELS)
def test_golden_cases_pass_alone_and_together(family):
    core, cases = cores.load(**golden.options(family)), golden.cases(family)
    assert with_replays(core) is None
    jobs = [(case.prompt, case.params) for case in cases]
    core.executor.runner.replayed = core.executor.runner.passes = 0
    alone = [cores.run(core, [job])[0] for job in jobs]
    assert core.executor.runner.replayed == core.executor.runner.passes > 0
    assert all(outcome.nfe <= case.passes for outcome, case in zip(alone, cases, strict=True))
    for outcomes in (alone, cores.run(core, jobs)):
        assert [outcome.tokens for outcome in outcomes] == [case.tokens for case in cases]


def test_diffusion_gemma_is_unchanged_by_a_profile_run_and_by_padding(tmp_path):
    oracles.gemma(tmp_path)
    core = cores.load(tmp_path)
    jobs = [([5 + n] * n, {"seed": n, "max_tokens": 12, "max_denoising_steps": 4}) for n in (3, 20)]
    expected = [outcome.tokens for outcome in cores.run(cores.load(tmp_path), jobs)]
    profile_step(core.executor.runner, core.card, Sizes(100, 50, core.card.context_length))
    assert with_replays(core) is None
    assert [outcome.tokens for outcome in cores.run(core, jobs)] == expected


def test_a_batch_that_outgrows_the_buffers_runs_without_a_graph():
    core, cases = cores.load(**golden.options("sdar")), golden.cases("sdar")
    assert with_replays(core) is None
    runner = core.executor.runner
    runner._staging.size, runner.replayed, runner.passes = 2500, 0, 0
    outcomes = cores.run(core, [(case.prompt, case.params) for case in cases])
    assert 0 < runner.replayed < runner.passes
    assert [outcome.tokens for outcome in outcomes] == [case.tokens for case in cases]


def test_a_graph_that_replays_stale_results_is_dropped_with_a_warning():
    class Stale(CudaGraphRunner):
        def record(self, work):
            output = work()
            return lambda: output

    core, case = cores.load(**golden.options("sdar")), golden.cases("sdar")[0]
    with capture_logs() as logs:
        assert "off by" in with_replays(core, Stale)
    assert [(log["log_level"], log["operation"]) for log in logs] == [("warning", "step")]
    assert cores.run_one(core, case.prompt, **case.params).tokens == case.tokens


@pytest.fixture
def mocked_cuda(monkeypatch):
    """The mocks hold the calls to torch's signatures."""
    for name in ("graph", "graph_pool_handle", "Stream", "stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))


def test_a_runners_graphs_share_one_pool_and_one_stream_on_its_own_device(mocked_cuda):
    runner = CudaGraphRunner(None, None, torch.device("cpu"))
    replays = [runner.record(lambda n=n: n) for n in range(2)]
    assert [replay() for replay in replays] == [0, 1]
    torch.cuda.Stream.assert_called_once_with(runner.device)
    torch.cuda.graph_pool_handle.assert_called_once()
    torch.cuda.graph.assert_called_with(
        torch.cuda.CUDAGraph.return_value,
        pool=torch.cuda.graph_pool_handle.return_value,
        stream=torch.cuda.Stream.return_value,
        capture_error_mode="thread_local",
    )


def test_a_runners_graphs_are_freed_only_all_together(mocked_cuda, monkeypatch):
    class Graph:
        def __init__(self):
            alive.add(self)

    alive, runner = weakref.WeakSet(), CudaGraphRunner(None, None, torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    runner.record(int)
    assert len(alive) == 1
    runner.free_graphs()
    assert not alive


def test_no_garbage_is_collected_during_a_capture(mocked_cuda):
    assert CudaGraphRunner(None, None, torch.device("cpu")).record(gc.isenabled)() is False
    assert gc.isenabled()


def test_a_capture_that_fails_leaves_torch_as_it_was_and_names_the_cause(monkeypatch):
    """Through torch's own `graph`, around a stand-in for its C++ as that is in 2.11."""
    streams, pools = ["default"], []

    class Graph:
        def capture_begin(self, pool, **_):
            pools.append(pool)

        def capture_end(self):
            raise RuntimeError("operation failed due to a previous error during capture")

    class Current:
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.before, streams[0] = streams[0], self.stream

        def __exit__(self, *_):
            streams[0] = self.before

    def work():
        if pools:
            raise RuntimeError("operation not permitted when stream is capturing")

    stand_ins = {"CUDAGraph": Graph, "stream": Current}
    for name in ("graph_pool_handle", "Stream", "synchronize", *stand_ins):
        monkeypatch.setattr(torch.cuda, name, stand_ins.get(name, Mock()))
    private = {"_host_emptyCache": Mock(), "_cuda_endAllocateToPool": lambda _, p: pools.remove(p)}
    for name, call in private.items():
        monkeypatch.setattr(torch._C, name, call, raising=False)
    with pytest.raises(RuntimeError, match="not permitted"):
        CudaGraphRunner(None, None, torch.device("cpu")).record(work)
    assert (streams, pools, gc.isenabled()) == (["default"], [], True)


def test_a_pass_that_fails_is_waited_for_before_its_pinned_buffer_is_reused(monkeypatch):
    core, case = cores.load(**golden.options("sdar")), golden.cases("sdar")[0]
    with_replays(core)
    runner, calls = core.executor.runner, []

    def upload(buffer, arrays, really=StagingBuffer.upload):
        calls.append("upload")
        if len(calls) == 1:
            raise torch.OutOfMemoryError  # as the head would, with the copy under way
        return really(buffer, arrays)

    monkeypatch.setattr(StagingBuffer, "upload", upload)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", calls.append)
    assert cores.run_one(core, case.prompt, **case.params).tokens == case.tokens
    assert calls[:3] == ["upload", runner.device, "upload"] and calls.count(runner.device) == 1


def test_the_graphs_for_adapters_are_checked_too(tmp_path):
    class Unadapted(Replayer):
        def _hidden(self, batch, inputs):
            inputs["per_row"][ROW_FIELDS.index("adapters")] = 0
            return super()._hidden(batch, inputs)

    core = cores.load(checkpoints.with_adapter(tmp_path), lora=[f"a={tmp_path}"])
    assert with_replays(core) is None
    assert "off by" in with_replays(core, Unadapted)


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_cudas_own_lack_of_memory_shrinks_the_batch_too(words):
    class Cramped(Replayer):
        def run(self, batch):
            if batch.rows > 60:
                raise RuntimeError(words)
            return super().run(batch)

    core, cases = cores.load(**golden.options("sdar")), golden.cases("sdar")
    with_replays(core, Cramped)
    with capture_logs() as logs:
        outcomes = cores.run(core, [(case.prompt, case.params) for case in cases])
    assert logs[0]["event"].startswith("out of memory")
    assert [outcome.tokens for outcome in outcomes] == [case.tokens for case in cases]


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (lambda x, weight, eps: rowwise.norm(x, weight, 1e-6), "off by"),
        (lambda x, weight, eps: x * torch.nan, "off by nan"),
        (lambda x, weight, eps: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_kernel_that_fails_its_check_gives_way_to_the_reference(broken, reason):
    def sound(gate_up, activation):
        return rowwise.gate(gate_up, activation)

    platform = Platform(torch.device("cpu"), torch.float32)
    with capture_logs() as logs:
        platform.try_backend("norm", KernelBackend("broken", broken))
        platform.try_backend("gate", KernelBackend("sound", sound))
    assert (platform.kernels.norm, platform.kernels.gate) == (rowwise.norm, sound)
    assert len(logs) == 1 and reason in logs[0]["reason"]


def test_a_fault_that_breaks_the_gpu_stops_the_load_and_names_its_kernel(monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nSearch for")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    with pytest.raises(LoadError, match=r"norm \(broken\).*illegal memory access was encountered$"):
        Platform(torch.device("cpu"), torch.float32).try_backend(
            "norm", KernelBackend("broken", fault)
        )


def test_kernels_that_are_wrong_only_at_a_models_own_sizes_give_way_too(monkeypatch):
    def attend(qkv, heads, cache, batch):
        return attention.attend(qkv, heads, cache, batch) * (heads.size != 16 or len(qkv) < 500)

    def grouped(gate_up, down, activation):
        return experts.experts(gate_up, down * (down.shape[2] != 12), activation)

    platform = Platform(torch.device("cpu"), torch.float32)
    platform.try_backend("attend", KernelBackend("tuned", attend))
    platform.try_backend("experts", KernelBackend("tuned", grouped))
    assert platform.tuned("attend", "experts")
    config = json.loads((golden.GOLDEN / "llada2" / "config.json").read_text())
    monkeypatch.setattr(self_test, "DEVICE", "cpu")
    self_test.retest_kernels(platform, llada2(Config(config)), Quantization())
    assert (platform.kernels.attend, platform.kernels.experts) == (
        attention.attend,
        experts.experts,
    )
