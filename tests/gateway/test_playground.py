"""The playground: its routes, and the page itself in Chromium."""

import json
import re
import shutil
import signal
import subprocess

import pytest
from playwright.sync_api import expect

from tests.gateway.web import frames, http, post, said
from tests.support.browser import browser as browser  # a fixture
from tests.support.browser import page as page  # a fixture
from tests.support.checks import wait_until_erased
from tests.support.images import Oracle, data_url, file_of, picture
from tests.support.parrot import PAUSE
from tests.support.scripted import letters
from tests.support.shell import Shell
from tests.support.tenants import Operator
from tests.support.tiny_models import build_masked_model
from tests.support.waiting import wait_for

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; 東京 🙂'


def test_the_page_loads_only_its_own_files(gateway):
    answer = http.get(f"{gateway.url}/")
    policy, page = answer.headers["content-security-policy"], answer.text
    assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert links and all(link.startswith("static/") or link == "docs" for link in links)
    assert {http.get(f"{gateway.url}/{link}").status_code for link in links} == {200}
    assert http.get(f"{gateway.url}/static/routes.py").status_code == 404


def test_frames_never_split_a_character(gateway, parrot):
    text = "Ünïcödé 漢字 🙃!"
    run = frames(post(gateway, "/playground/run", model=parrot, messages=said(text), max_tokens=99))
    cells = dict(change for frame in run for change in frame["changes"])
    assert "".join(cells[n] for n in range(run[-1]["length"])) == run[-1]["ending"]["text"] == text
    assert run[-1]["length"] == run[-1]["ending"]["tokens"] > len(text)


@pytest.fixture
def visit(page):
    """Open a gateway's playground."""

    def visit(gateway, model=None):
        page.goto(gateway.url)
        if model:
            page.get_by_label("Model").select_option(model)
        return page

    return visit


def send(page, message):
    page.get_by_label("Message").fill(message)
    page.get_by_role("button", name="Run").click()


def set_options(page, **values):
    if page.get_by_label("Tokens").is_hidden():
        page.get_by_text("Settings").click()
    for label, value in values.items():
        page.get_by_label(label).fill(str(value))


def fill_gap(page, before, after, **options):
    page.get_by_role("radio", name="Infill").check()
    page.get_by_label("Before the gap").fill(before)
    page.get_by_label("After the gap").fill(after)
    set_options(page, **options)
    page.get_by_role("button", name="Run").click()


def sent(page, message):
    """Send a message, and return the body that the page posts."""
    with page.expect_request("**/playground/run") as request:
        send(page, message)
    return request.value.post_data_json


@pytest.mark.slow
def test_infill_comes_out_of_the_masks_and_can_be_replayed(
    visit, gateway, masked_model, shared_site
):
    options = {"suffix": " is blue", "max_tokens": 8, "temperature": 0, "accept_threshold": 1}
    job = shared_site.client("masked").submit("The sky", stream_mode="denoise", **options)
    drafts = [event.draft_text for event in job.events() if event.type == "buffer_snapshot"]

    page = visit(gateway, masked_model)
    fill_gap(page, "The sky", " is blue", Tokens=8, Temperature=0, Threshold=1)
    expect(page.get_by_role("status")).to_contain_text(re.compile("8 tokens in 8 steps.*is full"))
    expect(page.locator(".token")).to_have_count(8)
    colours = "tokens => tokens.map(token => getComputedStyle(token).backgroundColor)"
    assert len(set(page.locator(".token").evaluate_all(colours))) == 8
    assert page.locator(".output").text_content() == f"The sky{job.result().text} is blue"

    # At the start of a text, and in one step.
    fill_gap(page, "", " is blue", Tokens=3, Threshold=0)
    first, second = page.locator(".answer").nth(0), page.locator(".answer").nth(1)
    expect(second.get_by_role("status")).to_contain_text("3 tokens in 1 step")
    second.get_by_role("slider").press("Home")
    expect(second.locator(".mask")).to_have_count(3)

    slider = first.get_by_role("slider", name="Step")
    slider.press("Home")
    shown = "cells => cells.map(cell => cell.className == 'mask' ? '▨' : cell.textContent).join('')"
    for step, draft in enumerate(["▨" * 8, *drafts]):
        expect(slider).to_have_attribute("aria-valuetext", f"Step {step} of 8")
        assert first.locator(".canvas > span").evaluate_all(shown) == draft
        slider.press("ArrowRight")
    first.get_by_role("button", name="Replay").click()
    expect(first.locator(".mask")).not_to_have_count(0)
    expect(first.locator(".mask")).to_have_count(0)


@pytest.mark.slow
def test_a_diffusion_model_chats(visit, gateway, masked_model, shared_site):
    page, messages = visit(gateway, masked_model), []
    set_options(page, Tokens=8, Temperature=0)
    for turn, question in enumerate(["Why is the sky blue?", "Why?"]):
        messages += said(question)
        options = {"max_tokens": 8, "temperature": 0, "skip_special_tokens": True}
        reply = shared_site.client("masked").submit(messages, **options).result()
        assert sent(page, question)["messages"] == messages
        expect(page.get_by_role("status").nth(turn)).to_contain_text("Cut at the limit")
        expect(page.locator(".canvas").nth(turn)).to_have_text(reply.text)
        messages += [{"role": "assistant", "content": reply.text}]


@pytest.mark.slow
def test_each_mode_gets_a_model_that_suits_it_however_late(visit, site, tmp_path):
    page = visit(site.gateway())
    model, note = page.get_by_label("Model"), page.get_by_role("note")
    expect(note).to_contain_text("No running model can chat. Start one")
    page.get_by_role("radio", name="Infill").check()
    site.worker()
    expect(model).to_have_value("scripted")
    expect(note).to_contain_text(re.compile("can fill a gap.*denoised worker --model"))
    site.worker(build_masked_model(tmp_path / "model"), "a", served_name="gaps")
    expect(model).to_have_value("gaps")
    expect(note).to_be_hidden()
    page.get_by_role("radio", name="Chat").check()
    expect(model).to_have_value("scripted")
    page.reload()  # the list now starts with either
    expect(model).to_have_value("scripted")
    model.select_option("gaps")
    expect(note).to_have_text("gaps cannot chat. Choose scripted.")


@pytest.mark.slow
def test_after_back_the_form_sends_the_mode_that_it_shows(visit, gateway, parrot):
    page = visit(gateway)
    page.get_by_role("radio", name="Infill").check()
    page.get_by_role("link", name="API reference").click()
    expect(page.get_by_text("/v1/chat/completions").first).to_be_visible()
    page.go_back()
    page.get_by_label("Model").select_option(parrot)
    is_infill = page.get_by_role("radio", name="Infill").is_checked()
    assert page.get_by_label("Before the gap").is_visible() == is_infill
    assert page.get_by_label("Message").is_visible() != is_infill


@pytest.mark.slow
def test_a_chat_stays_text_and_follows_its_end_on_a_phone(visit, gateway, parrot):
    page = visit(gateway, parrot)
    page.set_viewport_size({"width": 320, "height": 640})
    page.reload()
    page.get_by_label("Model").select_option(parrot)
    texts = [MARKUP, "x" * 100, "y" * 100]
    for count, text in enumerate(texts, 1):
        send(page, text)
        expect(page.locator(".canvas")).to_have_text(texts[:count])
    expect(page.locator(".user")).to_have_text(texts)
    assert page.locator("main img, main script").count() == 0
    size = "() => [document.documentElement.scrollWidth, document.documentElement.scrollHeight]"
    assert page.evaluate(size) == [320, 640]
    expect(page.get_by_role("status").last).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("button", name="Run")).to_be_in_viewport(ratio=1)
    expect(page.locator(".user").first).not_to_be_in_viewport()
    page.get_by_role("button", name="Clear").click()
    expect(page.locator(".user, .token")).to_have_count(0)
    assert sent(page, "Again")["messages"] == said("Again")


@pytest.mark.slow
def test_stop_aborts_the_job_and_keeps_its_turn(visit, gateway, parrot, shared_site):
    page, client = visit(gateway, parrot), shared_site.client("parrot")
    queue = page.locator(".queue", has_text="Queue parrot")
    send(page, question := f"So far{PAUSE} so good")
    expect(page.locator(".canvas")).to_have_text("So far")
    expect(queue).to_contain_text(re.compile(r"Waiting0Running1.*w0cpu"))
    (job,) = client.jobs()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_have_text("Stopped")
    wait_until_erased(client.job(job.id))
    expect(queue).to_contain_text("Running0")
    texts = [message["content"] for message in sent(page, "Go on")["messages"]]
    assert texts == [question, "So far", "Go on"]
    expect(page.locator(".canvas")).to_have_text(["So far", "Go on"])


@pytest.mark.slow
def test_the_schema_box(visit, gateway, chat_model):
    page = visit(gateway, chat_model)
    set_options(page, schema="{")
    send(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("The schema is not valid JSON")
    expect(page.get_by_label("Message")).to_have_value("Hi")  # to be sent again
    page.get_by_role("button", name="Example schema").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_text("Settings").click()
    expect(page.get_by_text("with a schema")).to_be_visible()
    send(page, "Hi")
    expect(page.get_by_role("status")).to_contain_text("steps")
    expect(page.locator(".canvas")).to_contain_text(re.compile(r"\}$"))
    assert json.loads(page.locator(".canvas").text_content())["answer"]


def add_images(page, **files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    chooser.value.set_files(
        [
            {"name": f"{name}.png", "mimeType": "image/png", "buffer": data}
            for name, data in files.items()
        ]
    )


@pytest.mark.slow
def test_an_image_stays_in_the_chat_and_a_damaged_one_loses_nothing(visit, site, tmp_path):
    (folder := tmp_path / "model").mkdir()
    oracle, cat, dog = Oracle(folder), file_of(picture(1)), file_of(picture(2))
    defaults = {"max_denoising_steps": 2, "ignore_eos": True}
    worker = site.worker(folder, served_name="sees", dtype="float32", defaults=defaults)
    site.worker(queue="text")
    page = visit(site.gateway(grpc=False), "scripted")
    alert, waiting = page.get_by_role("alert"), page.locator("#attached img")
    expect(page.get_by_role("button", name="Add image")).to_be_hidden()
    page.get_by_label("Model").select_option("sees")
    set_options(page, Tokens=8)

    def prompt_tokens(turn):
        expect(page.get_by_role("status").nth(turn)).to_contain_text("8 tokens in")
        return worker.logged("job started")[-1]["prompt_tokens"]

    add_images(page, notes=b"Not an image", cat=cat)
    expect(alert).to_have_text("notes.png is damaged, or is not an image.")
    (first,) = sent(page, "Why?")["messages"]
    assert first["content"][0]["image_url"]["url"] == data_url(cat)
    assert (with_one := prompt_tokens(0)) == oracle.inputs(cat, "Why?")["input_ids"].numel()
    expect(page.locator(".user").get_by_alt_text("cat.png")).to_be_visible()

    # A browser shows a PNG whose last checksum is wrong, and only the worker refuses it.
    add_images(page, dog=dog, torn=dog[:-16] + bytes(4) + dog[-12:])
    expect(waiting).to_have_count(2)
    send(page, "And these?")
    expect(alert).to_contain_text("torn.png is damaged")
    expect(page.get_by_label("Message")).to_have_value("And these?")
    expect(waiting).to_have_count(2)
    expect(page.locator(".user")).to_have_count(1)
    page.get_by_role("button", name="Remove torn.png").click()
    expect(alert).to_have_count(0)
    before, _, last = sent(page, "And this?")["messages"]
    assert (before, last["content"][0]["image_url"]["url"]) == (first, data_url(dog))
    assert prompt_tokens(1) > 2 * with_one


@pytest.mark.slow
def test_a_key_is_asked_for_and_a_backlog_shows_without_workers(visit, site, tmp_path):
    site.client().submit("waiting")
    page = visit(gateway := site.gateway(api_key=["sesame"]))
    field = page.get_by_label("API key")
    send(page, "hi")
    expect(field).to_be_focused()
    expect(field).to_have_accessible_description("This gateway needs an API key.")
    field.fill("wrong")
    expect(field).to_have_accessible_description("The API key is wrong.")
    field.fill("sesame")
    expect(page.locator(".queue")).to_contain_text(re.compile("Waiting1.*No workers"))
    expect(page.get_by_role("alert")).to_have_count(0)
    send(page, "hi")
    expect(page.get_by_role("alert")).to_contain_text("No worker is running.")
    site.worker()
    expect(page.get_by_label("Model")).to_have_value("scripted")
    send(page, "hi")
    expect(page.locator(".canvas")).to_have_text(letters(128))
    wait_for(lambda: any(line["caller"] for line in gateway.logged("request")))

    page.reload()
    shell = Shell(tmp_path, **Operator.of(site, tmp_path).env)  # Playwright has our event loop
    field.fill(shell.output("keys", "create", "acme").strip())
    expect(page.locator("#fleet-note")).to_have_text("A tenant's key does not show the fleet.")
    expect(page.locator(".queue")).to_have_count(0)
    expect(page.get_by_label("Model")).to_have_value("scripted")


@pytest.mark.slow
def test_a_lost_worker_and_a_frozen_gateway_are_shown(visit, site):
    worker, gateway = site.worker("parrot"), site.gateway()
    page = visit(gateway, "parrot")
    send(page, f"So far{PAUSE} so good")
    expect(page.get_by_role("status")).to_have_text("Denoising…")
    worker.kill()
    expect(page.get_by_role("status")).to_have_text("Waiting for a worker…")
    expect(page.locator(".queue")).to_have_count(1)
    gateway.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#fleet-note")).to_have_text("The gateway does not answer.")
    expect(page.locator(".queue")).to_have_count(0)
    expect(page.get_by_role("status")).to_have_text("Waiting for the gateway…")
    page.goto("about:blank")  # before the gateway's end breaks the open stream


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="axe-core is installed with npm.")
def test_axe_finds_no_fault(visit, gateway, masked_model, tmp_path):
    subprocess.run(["npm", "install", "--silent", "--prefix", tmp_path, "axe-core@4"], check=True)
    page = visit(gateway, masked_model)
    page.evaluate((tmp_path / "node_modules/axe-core/axe.min.js").read_text())
    set_options(page, Tokens=8)
    send(page, "Why?")
    expect(page.get_by_role("status")).to_contain_text("tokens in")
    for mode, scheme, width in (
        ("Chat", "light", 1200),
        ("Chat", "dark", 320),
        ("Infill", "dark", 800),
    ):
        page.get_by_role("radio", name=mode).check()
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        results = page.evaluate("() => axe.run({preload: false})")
        assert [(rule["id"], rule["nodes"][0]["html"]) for rule in results["violations"]] == []
        assert len(results["passes"]) > 20
