"""One rank of a release at full size, on a simulated card, with no other rank running."""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from denoised.worker.config.options import EngineOptions
from denoised.worker.engine import load
from denoised.worker.engine.ranks import leader as leading
from denoised.worker.engine.ranks.follower import Follower
from denoised.worker.engine.ranks.group import Group
from tests.worker.kernels.cuda.simulated import Card, OnHost

_TABLES = ("word_embeddings", "embed_tokens", "lm_head")


@dataclass
class Held:
    """The bytes of a rank's layers once they have loaded, and at the peak of their loading."""

    live: int
    peak: int


def bfloat16_bytes(release, *, tables):
    """Of the embedding and the head, or else of everything else."""
    shapes = [s for name, s in release.tensors.items() if any(t in name for t in _TABLES) == tables]
    return 2 * sum(map(math.prod, shapes))


def load_ranks(name, release, size, gib, followers):
    """Start rank 0's engine, and load these other ranks. Returns the core, and each `Held`."""
    devices, held, calls = [f"meta:{rank}" for rank in range(size)], [], []

    class Alone(leading.Leader):
        start_loading = calls.append

        def finish_loading(self):
            tables = bfloat16_bytes(release, tables=True)
            held.append(Held(card.live - tables, card.reserved - tables))
            return {}

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as temporary:
        patch.setattr(leading, "choose_devices", lambda *_: devices)
        patch.setattr(Group, "_sum", lambda _, x: x)
        (folder := Path(temporary, name)).mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(release.config))
        (folder / "generation_config.json").write_text(json.dumps(release.generation))
        options = EngineOptions(model=str(folder), tensor_parallel=size)
        with Card(gib, patch) as card:
            core = load.load_core(options, OnHost(release.tensors), Alone(options))
        for rank in followers:
            with Card(gib, patch) as card:
                follower = Follower(Group(rank, devices), 1)
                follower.answer(calls[0])
                held.append(Held(card.live, card.reserved))
    return core, held
