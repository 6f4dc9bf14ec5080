"""The released checkpoints' configs and tensors, loaded on the meta device."""

import json
import math
from functools import cache

import pytest
import torch

from denoised.worker.kernels.backend import Backend
from denoised.worker.models.config import Config
from denoised.worker.models.families import FAMILIES, recognise
from denoised.worker.models.load import load_model
from denoised.worker.options import EngineOptions
from tests.engine.released import RELEASES

META = Backend(torch.device("meta"), torch.bfloat16)
NAMED = [(name, release) for release in RELEASES for name in release.names]
TWINS = ("LLaDA2.1-mini", "LLaDA2.0-flash", "LLaDA2.1-flash")  # of LLaDA2.0-mini, and as slow


class Headers:
    """A checkpoint with shapes and no values."""

    def __init__(self, shapes):
        self.shapes, self.unread = shapes, set(shapes)

    def read(self, name):
        self.unread.discard(name)
        return hollow(self.shapes[name])


@cache
def hollow(shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def each_release():
    for release in RELEASES:
        name = next(iter(release.names))
        marks = [pytest.mark.slow] if name.endswith(TWINS) else []
        yield pytest.param(name, release, id=name, marks=marks)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: next(iter(release.names)))
def test_the_recorded_shapes_add_up_to_the_published_totals(release):
    assert sum(map(math.prod, release.tensors.values())) == release.parameters
    assert release.count in (None, len(release.tensors))


@pytest.mark.parametrize(("name", "release"), NAMED, ids=[name for name, _ in NAMED])
def test_a_release_is_recognised_by_its_hub_name(name, release):
    assert recognise(Config(release.config), name, None) == release.family


@pytest.mark.parametrize(("name", "release"), list(each_release()))
def test_every_tensor_of_a_release_is_used_at_its_shape(name, release, tmp_path):
    folder = tmp_path / name
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(release.config))
    (folder / "generation_config.json").write_text(json.dumps(release.generation))
    source = Headers(release.tensors)
    _, card = load_model(EngineOptions(model=str(folder)), META, source)
    assert not source.unread
    assert (card.family, card.mask_id, card.end_ids) == (release.family, release.mask, release.ends)


def test_every_diffusion_family_has_a_release():
    others = {"llama", "qwen2", "qwen3", "masked_lm"}
    assert {release.family for release in RELEASES} == FAMILIES.keys() - others
