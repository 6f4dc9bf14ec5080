"""How a model is divided between ranks, and a machine's GPUs between workers."""

from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError

from denoised.worker import Engine, LoadError
from denoised.worker.engine.ranks.leader import choose_devices
from denoised.worker.errors import WorkerFailure
from denoised.worker.models.architecture import LayerShape, Rotary
from denoised.worker.models.partition import Partition
from denoised.worker.service.settings import WorkerSettings
from denoised.worker.service.supervisor.placement import place_workers
from tests.support import golden, kinds

LAYER = LayerShape(4, 2, 16, Rotary(1e4, 16), 80)


@pytest.mark.parametrize(
    ("heads", "key_heads", "size"),
    [(32, 32, 8), (32, 4, 4), (32, 4, 8), (16, 2, 16), (9, 3, 2), (3, 1, 2), (28, 4, 28)],
)
def test_each_query_head_is_on_one_rank_beside_its_kv_head(heads, key_heads, size):
    layer = replace(LAYER, heads=heads, key_heads=key_heads)
    parts = [Partition(rank, size).heads(layer) for rank in range(size)]
    assert [head for queries, _ in parts for head in queries] == list(range(heads))
    for queries, keys in parts:
        # As the attention kernels pair them.
        local = [keys[n // (len(queries) // len(keys))] for n in range(len(queries))]
        assert local == [head // (heads // key_heads) for head in queries]
        assert len(keys) <= len(parts[0][1])


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("width", [12, 80, 1024, 2112, 9216, 18944])
def test_an_mlp_is_cut_evenly_and_where_fp8_can_multiply_the_parts(width, size):
    parts = [Partition(rank, size).columns(width) for rank in range(size)]
    assert [column for part in parts for column in part] == list(range(width))
    assert all(parts)
    if width > 1000:
        assert all(len(part) % 16 == 0 and len(part) <= 1.05 * width / size for part in parts)


@pytest.mark.parametrize(
    ("family", "size", "message"),
    [
        ("sdar", 3, r"has 4 attention heads, 2 KV heads\. The sizes that do: 1, 2, 4\."),
        ("sdar_moe", 8, r"2 KV heads, 8 experts\. The sizes that do: 1, 2, 4\."),
        ("llada", 4, r"The sizes that do: 1, 2, 3\."),
        ("llada_moe", 3, r"The sizes that do: 1, 2\."),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(family, size, message):
    with pytest.raises(LoadError, match=f"--tensor-parallel {size} does not divide.*{message}"):
        Engine(**golden.options(family), device="cpu", tensor_parallel=size)


def test_a_masked_lm_is_refused():
    with pytest.raises(LoadError, match=r"masked LM.*The sizes that do: 1\."):
        kinds.core_of("bert", tensor_parallel=2)


def test_ranks_take_gpus_in_a_row_unless_each_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert choose_devices("auto", 2) == ["cuda:0", "cuda:1"]
    assert choose_devices("cuda:2", 2) == ["cuda:2", "cuda:3"]
    assert choose_devices("cuda:3, cuda:1", 2) == ["cuda:3", "cuda:1"]
    with pytest.raises(LoadError, match=r"a GPU for each rank.*cuda:4 is not there"):
        choose_devices("cuda:3", 2)


def placements(**settings):
    return place_workers(WorkerSettings(model="m", **settings), "s")


def test_eight_gpus_in_twos_give_four_workers(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,9")
    found = placements(gpus="all", tensor_parallel=2)
    assert [each.env["CUDA_VISIBLE_DEVICES"] for each in found] == ["0,1", "2,3", "4,5", "6,9"]
    assert [each.name for each in found] == ["s-gpu0-1", "s-gpu2-3", "s-gpu4-5", "s-gpu6-7"]
    options = [each.settings.engine_options() for each in found]
    assert {(each.device, each.tensor_parallel) for each in options} == {("cuda", 2)}
    with pytest.raises(WorkerFailure, match="3 GPUs cannot be divided into workers of 2"):
        placements(gpus="0,1,2", tensor_parallel=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 0}, "greater than or equal to 1"),
        ({"device": "cuda:0,cuda:1"}, "lists 2 devices, but --tensor-parallel is 1"),
        ({"device": "cpu,cuda:0", "tensor_parallel": 2}, "only GPUs"),
        ({"rank_timeout_s": 5}, "applies only with --tensor-parallel"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        WorkerSettings(model="m", **settings)
