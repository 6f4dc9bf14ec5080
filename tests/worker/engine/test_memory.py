"""The size of the KV pool, and the work that experts do."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from denoised.worker.engine import model_runner
from denoised.worker.engine.memory import free_host_bytes, pool_bytes
from denoised.worker.errors import JobError, LoadError
from denoised.worker.kernels.cpu import backends
from denoised.worker.kernels.reference import rowwise
from denoised.worker.kernels.reference.experts import experts
from tests.support import cores, golden

# The golden SDAR: 16 positions of keys and values, in 2 layers of 2 heads of 16 float32 values.
PAGE_BYTES = 16 * 2 * 2 * 2 * 16 * 4


def sdar_with(free_for_pool, monkeypatch, **options):
    monkeypatch.setattr(model_runner, "pool_bytes", lambda *_: free_for_pool)
    return cores.load(**golden.options("sdar"), **options)


@pytest.mark.parametrize(
    ("budget", "options", "pages"),
    [
        (41 * PAGE_BYTES - 1, {}, 40),
        (10**12, {"max_batch": 3}, 3 * 512 // 16),  # no more than a full batch can use
        (10**12, {"max_batch": 3, "max_model_len": 40}, 3 * 3),
        (PAGE_BYTES, {"kv_tokens": 100}, 7),
    ],
)
def test_the_pool_follows_the_free_memory(budget, options, pages, monkeypatch):
    assert sdar_with(budget, monkeypatch, **options).scheduler.pool.size == pages


def test_a_small_pool_shortens_the_context_so_that_every_accepted_job_ends(monkeypatch):
    core = sdar_with(3 * PAGE_BYTES, monkeypatch)
    outcomes = cores.run(core, [([7 + n] * 40, {"ignore_eos": True}) for n in range(3)])
    assert {(len(o.tokens), o.reason) for o in outcomes} == {(8, "max_model_len_reached")}
    with pytest.raises(JobError, match="takes 48"):
        cores.run_one(core, [7] * 48)


def test_only_a_guided_job_is_held_to_half_the_pool():
    core = cores.load(**golden.options("llada"), kv_tokens=80)
    params = {"ignore_eos": True, "max_denoising_steps": 1}
    outcomes = cores.run(core, [([7] * 20, params | {"cfg_scale": scale}) for scale in (0, 1)])
    assert [len(outcome.tokens) for outcome in outcomes] == [60, 12]
    with pytest.raises(JobError, match="takes 32 with cfg_scale"):
        cores.run_one(core, [7] * 32, cfg_scale=1)


def test_no_room_for_a_page_stops_the_load(monkeypatch):
    with pytest.raises(LoadError, match="too small for any job"):
        sdar_with(PAGE_BYTES - 1, monkeypatch)


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8000),
        ({"memory.max": "max\n", "memory.stat": "anon 100\n"}, 8000),
        ({"memory.max": "3000\n", "memory.stat": "anon 1000\nfile 1500\n"}, 2000),
        ({"memory.max": "30000\n", "memory.stat": "anon 1000\n"}, 8000),
        ({"memory/memory.limit_in_bytes": "3000", "memory/memory.stat": "total_rss 500"}, 2500),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(files, free, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8000))
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert free_host_bytes(tmp_path) == free


def test_a_cpu_worker_takes_a_quarter_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8000))
    assert pool_bytes(torch.device("cpu")) == 2000


def test_the_operator_can_choose_another_share(monkeypatch):
    free = SimpleNamespace(available=80 * PAGE_BYTES)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: free)
    assert cores.load(**golden.options("sdar"), kv_share=0.5).scheduler.pool.size == 40


@pytest.mark.parametrize("linear", [rowwise.linear, backends.linear], ids=["reference", "packed"])
def test_each_expert_runs_once_and_only_on_the_rows_that_chose_it(linear):
    generator = torch.Generator().manual_seed(0)
    shapes = (5, 12, 8), (5, 8, 6), (4, 8), (4, 2)
    gate_up, down, x, shares = (torch.randn(shape, generator=generator) for shape in shapes)
    chosen, calls = torch.tensor([[0, 3], [3, 1], [0, 3], [4, 3]]), []

    def counting(weight, bias):
        layer = linear(weight, bias)
        owner = [n for n in range(5) if weight.equal(gate_up[n])]
        return lambda rows: (calls.extend((n, len(rows)) for n in owner), layer(rows))[1]

    output = experts(gate_up, down, "silu", counting)(x, chosen, shares)
    assert calls == [(0, 2), (1, 1), (3, 4), (4, 1)]
    gates, ups = torch.einsum("rkoi,ri->rko", gate_up[chosen], x).chunk(2, -1)
    each = torch.einsum("rkoi,rki->rko", down[chosen], gates * gates.sigmoid() * ups)
    torch.testing.assert_close(output, (each * shares[..., None]).sum(1), atol=1e-4, rtol=1e-4)
