"""The released checkpoints' configs and tensors, loaded on the meta device."""

import math
from functools import cache

import pytest
import torch

from denoised.protocol.sampling import SamplingParams
from denoised.worker.config.options import EngineOptions
from denoised.worker.config.resolve import resolve
from denoised.worker.engine.load_model import load_model
from denoised.worker.models.families import FAMILIES
from tests.support.folders import META, card_of, write
from tests.support.released import RELEASES, SETTINGS

UNREAD = {"conplemenrary_mask", "rotary_dim", "router_dtype"}  # by the code that is released
NAMED = [(name, release) for release in RELEASES for name in release.names]
# These have LLaDA2.0-mini's tensor names, and are as slow to check.
TWINS = ("LLaDA2.1-mini", "LLaDA2.0-flash", "LLaDA2.1-flash", "LLaDA2.2-flash")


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


def saved(release, folder):
    folder.mkdir(parents=True)
    write(folder / "config.json", release.config)
    write(folder / "generation_config.json", release.generation)
    return folder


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
def test_a_release_gets_its_family_and_its_authors_settings(name, release, tmp_path):
    folder = saved(release, tmp_path / name)
    # At worst its code reads every key, which must then be implemented or known to be harmless.
    keys = {*release.config, *release.config.get("text_config", ())} - UNREAD
    (folder / "modeling.py").write_text("\n".join(f"config.{key}" for key in keys))
    card = card_of(folder)
    resolved = resolve(SamplingParams(), card, "a", 1)
    found = (
        resolved.temperature,
        resolved.top_k,
        resolved.top_p,
        resolved.block_size,
        card.context_length,
    )
    assert (card.family, found) == (release.family, SETTINGS[name])
    assert (resolved.repetition_penalty, resolved.max_tokens, resolved.unmask_order) == (
        1,
        512,
        "confidence",
    )


@pytest.mark.parametrize(("name", "release"), list(each_release()))
def test_every_tensor_of_a_release_is_used_at_its_shape(name, release, tmp_path):
    folder = saved(release, tmp_path / name)
    source = Headers(release.tensors)
    _, card = load_model(EngineOptions(model=str(folder)), META, source)
    assert not source.unread
    assert (card.family, card.mask_id, card.end_ids) == (release.family, release.mask, release.ends)


def test_every_diffusion_family_has_a_release():
    others = {"llama", "qwen2", "qwen3", "masked_lm"}
    assert {release.family for release in RELEASES} == FAMILIES.keys() - others
