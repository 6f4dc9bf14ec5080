"""What a rank holds of a checkpoint."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from denoised.worker.kernels.interface import Kernels
from denoised.worker.kernels.reference import rowwise
from denoised.worker.models.checkpoint import Shards
from denoised.worker.models.config import Config
from denoised.worker.models.families.sdar import sdar_moe
from denoised.worker.models.layer import Mlp
from denoised.worker.models.partition import Partition
from denoised.worker.models.quantization import read_quantization
from denoised.worker.models.weights import Weights
from tests.support.released import RELEASES
from tests.worker.kernels.cuda import checkpoints

FLASH = "inclusionAI/LLaDA2.0-flash"


@pytest.mark.parametrize("scheme", checkpoints.FORMATS)
def test_fp8_stays_as_stored_where_a_rank_ends_inside_a_block(scheme, tmp_path):
    checkpoints.mixture(tmp_path)
    meant, held = checkpoints.store_in_fp8(tmp_path, scheme), []
    config = Config(json.loads((tmp_path / "config.json").read_text()))
    quantization = replace(read_quantization(config, asked=False), native=True)

    def exact_linear(weight, bias):
        held.append(weight)
        return rowwise.linear(weight.dequantize(), bias)

    x, name, got = torch.randn(5, 160), "model.layers.0.mlp", 0
    for rank in range(4):
        weights = Weights(
            *(Shards([tmp_path / "model.safetensors"]), sdar_moe(config)),
            *(Kernels(fp8_linear=exact_linear), x.device, x.dtype, quantization, []),
            Partition(rank, 4),
        )
        got += Mlp(weights, name, 144)(x, None)
    gate, up, down = (meant[f"{name}.{part}_proj.weight"] for part in ("gate", "up", "down"))
    torch.testing.assert_close(got, (F.silu(x @ gate.T) * (x @ up.T)) @ down.T)
    assert len(held) == 8


@pytest.mark.slow
@pytest.mark.parametrize(("size", "gib"), [(4, 79), (8, 39)])
def test_llada2_flash_starts_at_full_size_with_a_share_on_each_rank(size, gib):
    pytest.importorskip("triton")
    from tests.worker.ranks.on_meta import bfloat16_bytes, load_ranks

    release = next(release for release in RELEASES if FLASH in release.names)
    core, ranks = load_ranks(FLASH, release, size, gib, followers=[size - 1])
    assert core.card.context_length == 16_384
    share = bfloat16_bytes(release, tables=False) / size
    assert all(share <= held.live <= held.peak <= 1.15 * share for held in ranks)
