"""DiffusionGemma's images in the engine, with transformers as the oracle."""

import io
import json
import re
import shutil
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile
from safetensors.torch import load_file, save_file
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from denoised.protocol.builder import GENERATION_KEYWORDS, build_generate
from denoised.worker import Engine, JobError, LoadError
from denoised.worker.text.images import grid_of
from tests.support import cores, oracles
from tests.support.images import PLACEHOLDER, PROCESSOR, Oracle, data_url, file_of, picture, said
from tests.worker.engine.test_static_path import with_replays
from tests.worker.strategies.test_gemma import TorchDraws

CAT, DOG, TALL = file_of(picture(1)), file_of(picture(2)), file_of(picture(3, (31, 200)))
CHATS = {"one": (CAT, "Why?"), "several": ("The sky ", DOG, TALL, " and ", CAT, "Why?")}
PARAMS = {"max_tokens": 16, "max_denoising_steps": 2, "ignore_eos": True, "seed": 1, "logprobs": 0}


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("gemma"))


def load(folder, **options):
    return Engine(folder, **{"device": "cpu", "dtype": "float32"} | options)


@pytest.fixture(scope="module")
def engine(oracle):
    return load(oracle.folder, served_name="tiny")


def request_of(engine, *messages, **params):
    command, _ = build_generate(list(messages), params, GENERATION_KEYWORDS, 100)
    return engine._input_processor.open(command, key="0", arrived_s=0).request


def logit_error(engine, oracle, parts, monkeypatch, **params):
    with monkeypatch.context() as patch:
        passes = oracles.record_canvases(engine._core, patch)
        engine.generate([[said(*parts)]], max_tokens=8, max_denoising_steps=1, **params)
    block, logits = passes[-1]
    expected = oracle.model(**oracle.inputs(*parts), decoder_input_ids=block[None]).logits[0]
    return (logits - expected).abs().max()


@pytest.mark.parametrize(
    "options", [{}, {"max_step_tokens": 32, "max_batch": 1}, {"reference_kernels": True}], ids=str
)
def test_logits_match_transformers(oracle, options, monkeypatch):
    engine = load(oracle.folder, **options)
    for parts in [*CHATS.values()] * 2:  # the second time from the prefix cache
        assert logit_error(engine, oracle, parts, monkeypatch) < 1e-3


@pytest.mark.slow
def test_logits_match_on_two_ranks(oracle, monkeypatch):
    engine = load(oracle.folder, tensor_parallel=2, max_step_tokens=64)
    try:
        assert logit_error(engine, oracle, CHATS["several"], monkeypatch) < 1e-3
    finally:
        engine._core.executor.runner.leader.stop()


def test_logits_match_where_an_image_attends_causally(tmp_path, monkeypatch):
    oracle = Oracle(tmp_path, bidirectional=None)
    assert logit_error(load(tmp_path), oracle, CHATS["several"], monkeypatch) < 1e-3


def test_tokens_match_given_the_same_draws(oracle, engine, monkeypatch):
    inputs = oracle.inputs(*CHATS["several"])
    torch.manual_seed(7)
    schedule = {"t_max": 0.8, "t_min": 0.4, "confidence_threshold": 0.005, "stability_threshold": 1}
    expected = oracle.model.generate(
        **inputs, max_new_tokens=16, max_denoising_steps=2, eos_token_id=None, **schedule
    ).sequences[0, -16:]
    monkeypatch.setattr(engine._core.executor.runner.sampler, "draws", TorchDraws(7))
    (reply,) = engine.generate([[said(*CHATS["several"])]], **PARAMS)
    assert reply.token_ids == expected.tolist()
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]


def scores(reply):
    return pytest.approx([detail.logprob for detail in reply.logprobs], abs=1e-3)


@pytest.mark.parametrize("graphs", [False, True], ids=["preempted", "graphs"])
def test_a_job_is_the_same_alone_and_in_a_batch(oracle, engine, graphs):
    chats = [[said(*parts)] for parts in (*CHATS.values(), (DOG, "Why?"), ("Why?",), (CAT, "How?"))]
    alone = [engine.generate([chat], **PARAMS, cache_mode="none")[0] for chat in chats]
    shared = load(oracle.folder, **{} if graphs else {"kv_tokens": 512, "max_step_tokens": 200})
    if graphs:
        assert with_replays(shared._core) is None
    for reply, expected in zip(shared.generate(chats, **PARAMS), alone, strict=True):
        assert reply.token_ids == expected.token_ids
        assert [detail.logprob for detail in reply.logprobs] == scores(expected)


def test_only_the_same_image_shares_pages(engine):
    touched = picture(9)
    first = file_of(touched)
    touched.paste((0, 0, 0), (86, 56, 90, 60))  # only its last token differs
    question = "Why is the sky blue? " * 4
    replies = [
        engine.generate([[said(data, question)]], **PARAMS)[0]
        for data in (first, file_of(touched), first, file_of(picture(9), "WEBP", lossless=True))
    ]
    whole = replies[0].usage.prompt_tokens // 16 * 16
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, whole, whole]
    assert [detail.logprob for detail in replies[1].logprobs] != scores(replies[0])


def test_a_job_that_is_taken_over_goes_on_with_the_same_tokens(oracle, engine):
    (whole,) = engine.generate([[said(CAT, "Why?")]], **PARAMS)
    other = load(oracle.folder)
    request = request_of(other, said(CAT, "Why?"), **PARAMS)
    other._core.add(replace(request, final=whole.token_ids[:8]))
    assert cores.finish(other._core, {})["0"].tokens == whole.token_ids[8:]


@pytest.mark.parametrize("changed", ["weights", "processor"])
def test_another_tower_takes_over_only_jobs_without_images(oracle, engine, changed, tmp_path):
    folder = shutil.copytree(oracle.folder, tmp_path / "copy")
    if changed == "weights":
        tensors = load_file(oracle.folder / "model.safetensors")
        tensors["model.encoder.vision_tower.std_bias"] += 1
        save_file(tensors, folder / "model.safetensors")
    else:
        settings = {"image_processor": PROCESSOR | {"max_soft_tokens": 70}}
        (folder / "processor_config.json").write_text(json.dumps(settings))

    def take_over(taker, *parts):
        command, _ = build_generate([said(*parts)], {"seed": 1}, GENERATION_KEYWORDS, 100)
        first = engine._input_processor.open(command, key="0", arrived_s=0)
        resume = first.checkpoint().model_copy(update={"tokens": [5]})
        return taker._input_processor.open(command, key="0", arrived_s=0, resume=resume).request

    other = load(folder)
    assert take_over(engine, CAT).final == take_over(other, "Why?").final == [5]
    with pytest.raises(JobError, match="other weights"):
        take_over(other, CAT)


def test_grammars_and_controls_apply(engine):
    chat = [[said(CAT, "Why?")]]
    (reply,) = engine.generate(chat, structured_outputs={"regex": "[0-9]{5}"}, max_tokens=16)
    assert re.fullmatch("[0-9]{5}", reply.text)
    (reply,) = engine.generate(chat, **PARAMS, logit_bias={"77": 100}, repetition_penalty=1.1)
    assert reply.token_ids == [77] * 16


def test_an_adapter_changes_the_tower_as_its_merged_weights_do(oracle, tmp_path, monkeypatch):
    modules = [
        "vision_tower.encoder.layers.0.mlp.up_proj.linear",
        "embed_vision.embedding_projection",
    ]
    merged, tensors, generator = Oracle(tmp_path / "merged"), {}, torch.Generator().manual_seed(0)
    for name in (f"model.encoder.{module}" for module in modules):
        weight = merged.model.get_submodule(name).weight
        down, up = (torch.randn(n, 2, generator=generator) / 3 for n in reversed(weight.shape))
        tensors[f"base_model.model.{name}.lora_A.weight"] = down.T.contiguous()
        tensors[f"base_model.model.{name}.lora_B.weight"] = up
        weight += up @ down.T
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    engine = load(oracle.folder, lora=[f"a={tmp_path}"])
    assert logit_error(engine, merged, CHATS["one"], monkeypatch, adapter_id="a") < 1e-3
    assert logit_error(engine, oracle, CHATS["one"], monkeypatch) < 1e-3
    assert logit_error(engine, merged, CHATS["one"], monkeypatch) > 1e-2


def test_truncation_keeps_or_drops_an_image_whole(engine):
    message = said(CAT, "a", TALL, "Why?")
    whole = request_of(engine, message)
    tall, length = whole.images[1], len(whole.prompt)
    for keep in range(length - tall.stop - 2, length - tall.start + 4):
        kept = request_of(engine, message, truncate_prompt_tokens=keep)
        has_room = keep >= length - tall.start + 1
        cut = length - len(kept.prompt)
        assert kept.prompt == whole.prompt[cut:] and len(kept.prompt) <= keep
        assert (whole.prompt[tall.start] in kept.prompt) == has_room
        assert (
            kept.images == [replace(tall, start=tall.start - cut, stop=tall.stop - cut)] * has_room
        )


def test_text_that_spells_the_placeholder_stays_text(oracle, engine):
    request = request_of(engine, said(PLACEHOLDER, CAT, PLACEHOLDER))
    (image,) = request.images
    places = [at for at, token in enumerate(request.prompt) if token == oracle.placeholder]
    assert places == list(range(image.start, image.stop))


def rotated(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return {"exif": exif}


PHOTOS = {
    **{f"turned {n}": file_of(picture(4), "JPEG", **rotated(n)) for n in range(1, 9)},
    "turned WebP": file_of(picture(4), "WEBP", **rotated(6)),
    "turned PNG": file_of(picture(4), **rotated(8)),
    "alpha": file_of(picture(5, mode="RGBA")),
    "alpha WebP": file_of(picture(5, mode="RGBA"), "WEBP"),
    "palette": file_of(picture(5).quantize(8), transparency=2),
    "CMYK": file_of(picture(6, mode="CMYK"), "JPEG"),
    "grey": file_of(picture(6, mode="L"), "JPEG", progressive=True),
    "with a video after it": file_of(picture(7), "JPEG") + b"ftypmp42" * 99,
    "with a depth map": file_of(picture(7), "MPO", save_all=True, append_images=[picture(8)]),
    "GIF": file_of(picture(7), "GIF"),
    "one pixel": file_of(picture(8, (1, 1))),
    "a strip": file_of(picture(8, (2000, 3))),
}


@pytest.mark.parametrize("name", PHOTOS)
def test_a_photo_gets_the_pixels_that_transformers_gives_it(oracle, engine, name):
    (image,) = request_of(engine, said(PHOTOS[name])).images
    ours = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
    ours = oracle.processor(ours, do_resize=False, return_tensors="pt")
    expected = oracle.processed(PHOTOS[name])
    assert all(torch.equal(ours[key], expected[key]) for key in expected)
    assert image.stop - image.start == expected["num_soft_tokens_per_image"]


def test_faults_in_exif_data_do_not_spoil_a_photo(engine):
    tags = [
        (ExifTags.Base.Orientation, 3, 1, b"\6\0\0\0"),
        (ExifTags.Base.XResolution, 2, 3, b"no"),
    ]
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
    for kind, exif, clean in (("JPEG", odd, rotated(6)), ("PNG", b"not any EXIF", {})):
        files = file_of(picture(4), kind, exif=exif), file_of(picture(4), kind, **clean)
        first, second = (request_of(engine, said(each)).images for each in files)
        assert first == second


def test_sixteen_bits_a_pixel_are_scaled(engine):
    grey = picture(6, mode="L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    first, second = (request_of(engine, said(file_of(each))).images for each in (grey, deep))
    assert first == second


def test_low_detail_takes_the_smallest_budget(oracle, engine):
    (image,) = request_of(engine, said(data_url(CAT), detail="low")).images
    expected = oracle.processed(CAT, max_soft_tokens=70)["num_soft_tokens_per_image"]
    assert image.stop - image.start == expected


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([70, 280, 1120]))
def test_an_image_gets_the_size_that_transformers_gives_it(width, height, budget):
    columns, rows = grid_of(width, height, 48, budget)
    assert (48 * rows, 48 * columns) == get_aspect_ratio_preserving_size(
        height, width, 16, 9 * budget, 3
    )


def claiming(width, height):
    """A PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + CAT[24:29]
    return CAT[:12] + header + struct.pack(">I", zlib.crc32(header)) + CAT[33:]


def with_thumbnail():
    """A JPEG with another inside its header, as a camera writes it."""
    thumbnail = file_of(picture(1, (8, 8)), "JPEG")
    picture(1, (300, 300)).save(file := io.BytesIO(), "JPEG", comment=thumbnail)
    return file.getvalue()


def with_scans(count):
    data = file_of(picture(1), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * count + data[-2:]


REFUSED = {
    "a long strip": ([said(claiming(1, 2**26))], "a side of over 65,535"),
    "many large": ([said(*[claiming(8192, 8192)] * 5)], "the limit is 268,435,456"),
    "many scans": ([said(with_scans(1000))], "over 1,000 scans"),
    "empty": ([said(CAT, b"")], "Image 2 is damaged, or is no JPEG"),
    "HEIC": ([said(b"\0\0\0\x18ftypheic" + bytes(99))], "such as HEIC"),
    "TIFF": ([said(file_of(picture(1), "TIFF"))], "is no JPEG"),
    "cut PNG": ([said(CAT[:-400])], "Image 1 is damaged"),
    "changed PNG": ([said(CAT[:200] + b"?" + CAT[201:])], "Image 1 is damaged"),
    "cut JPEG": ([said(with_thumbnail()[:-400])], "cut short"),
    "cut WebP": ([said(file_of(picture(1), "WEBP")[:-40])], "Image 1 is damaged"),
    **{
        f"{n} wide": ([said(claiming(n, 8192))], "67,108,864 pixels") for n in (8193, 12_000, 2**20)
    },
    "too many": ([said(*[CAT] * 33)], "33 images; the limit is 32"),
    "too long": ([said(*[CAT] * 9)], "takes 1024"),
    "left out": ([said(CAT, role="system"), said(DOG)], "wrote places for 1"),
    "an address": ([said("http://images.invalid/a.png")], "no URL is ever fetched"),
    "bad base64": ([said("data:image/png;base64,@@@@")], "base64 is not valid"),
    "no image": ([{"role": "user", "content": [{"type": "image_url"}]}], "only `image_url`"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_image_is_refused_before_any_is_decoded(engine, name, monkeypatch):
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    with pytest.raises(JobError, match=REFUSED[name][1]) as refusal:
        engine.generate([REFUSED[name][0]])
    assert refusal.value.code != "internal" and not decoded


def test_no_images_leaves_the_tower_unloaded_and_the_text_as_it_was(oracle, engine):
    plain = load(oracle.folder, images=False, served_name="tiny")
    assert plain._core.executor.runner.model.vision is None
    assert (plain.card.fingerprint, plain.card.setup) == (
        engine.card.fingerprint,
        engine.card.setup,
    )
    with pytest.raises(JobError, match="tiny takes no images"):
        plain.generate([[said(CAT)]])


def test_a_copy_without_a_tower_serves_text_and_a_broken_tower_is_named(oracle, tmp_path):
    folder = shutil.copytree(oracle.folder, tmp_path / "copy")
    tensors = load_file(oracle.folder / "model.safetensors")
    del tensors[lost := "model.encoder.vision_tower.std_bias"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(LoadError, match=f"{lost}.*--no-images"):
        load(folder)
    text = {name: tensor for name, tensor in tensors.items() if "vision" not in name}
    save_file(text, folder / "model.safetensors")
    assert load(folder).card.input_modalities == ("text",)


def test_a_tower_that_is_stored_in_bfloat16_gives_the_same_logits(tmp_path, monkeypatch):
    oracle = Oracle(tmp_path)
    for tensor in oracle.model.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    narrow = {n: t.bfloat16() for n, t in load_file(tmp_path / "model.safetensors").items()}
    save_file(narrow, tmp_path / "model.safetensors")
    assert logit_error(load(tmp_path), oracle, CHATS["one"], monkeypatch) < 1e-3
