"""/v1/files: uploading, listing, downloading, deleting and expiring."""

import random
import stat
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.gateway.batches.conftest import MAX_FILE_BYTES
from tests.gateway.batches.sdk import ended, prompts, start, upload
from tests.gateway.responses.sdk import connect
from tests.gateway.web import COMPLETIONS, http, ignored, refusal
from tests.support.waiting import wait_for

AS_ADA = {"authorization": "Bearer ada"}


def test_a_file_comes_back_as_it_was_sent_and_goes_when_it_is_deleted(ada, stored):
    content, name = random.Random(1).randbytes(MAX_FILE_BYTES), "../東京 1.jsonl"
    file = ada.files.create(file=(name, content), purpose="batch")
    assert (file.filename, file.bytes, file.purpose) == (name, len(content), "batch")
    assert file.expires_at - file.created_at == 30 * 86_400
    assert ada.files.wait_for_processing(file.id) == file
    assert ada.files.content(file.id).content == content == (stored / file.id).read_bytes()
    assert stat.S_IMODE(stored.stat().st_mode) == 0o700

    assert ada.files.delete(file.id).deleted
    for attempt in (ada.files.retrieve, ada.files.content, ada.files.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(file.id)
    wait_for(lambda: not (stored / file.id).exists())


def test_a_list_has_pages_and_goes_on_after_a_deleted_file(bob):
    ids = [upload(bob, f"{n}").id for n in range(5)]
    assert [file.id for file in bob.files.list(limit=2)] == ids[::-1]
    assert [file.id for file in bob.files.list(order="asc", after=ids[1])] == ids[2:]
    assert not bob.files.list(purpose="batch_output").data
    assert [bob.files.delete(file.id).id for file in bob.files.list(limit=2)] == ids[::-1]
    assert not bob.files.list().data
    with pytest.raises(openai.BadRequestError, match="after should be"):
        bob.files.list(after="x")


def test_an_expired_file_is_gone_with_its_bytes(ada, files_site, stored, bare):
    file = upload(ada, "x", expires_after={"anchor": "created_at", "seconds": 3600})
    assert file.expires_at == file.created_at + 3600
    shared = f"{files_site.key_prefix}:{{@shared}}"
    due_ms = bare.zscore(f"{shared}:file_removals", file.id)
    assert due_ms == int(bare.hget(f"{shared}:file:{file.id}", "expires"))
    assert due_ms / 1000 == pytest.approx(file.expires_at, abs=30)

    bare.hincrby(f"{shared}:file:{file.id}", "expires", -3_600_000)
    assert file.id not in [one.id for one in ada.files.list()]
    bare.zincrby(f"{shared}:file_removals", -3_600_000, file.id)
    wait_for(lambda: not bare.exists(f"{shared}:file:{file.id}"))
    assert not (stored / file.id).exists()


def test_a_bad_upload_is_refused_by_its_cause_and_stores_nothing(files_gateway, ada, stored):
    def sent(content=b"x", name="a.jsonl", **fields):
        form = {"files": {"file": (name, content)}, "data": {"purpose": "batch"} | fields}
        return http.post(f"{files_gateway.url}/v1/files", headers=AS_ADA, **form)

    def raw(content, kind="multipart/form-data; boundary=b"):
        headers = AS_ADA | {"content-type": kind}
        return http.post(f"{files_gateway.url}/v1/files", headers=headers, content=content)

    assert ignored(sent(colour="red")) == {"colour"}
    before = set(stored.iterdir())
    head = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    cases = {
        "max_file_bytes": [
            sent(b"x" * (MAX_FILE_BYTES + 1)),
            sent(b"x" * 2 * MAX_FILE_BYTES),
            raw(iter([part, b"x" * 2 * MAX_FILE_BYTES])),  # with no length to go by
        ],
        "is empty": [sent(b"")],
        "purpose should be": [sent(purpose="fine-tune")],
        "expires_after.seconds": [sent(**{"expires_after[seconds]": s}) for s in ("5", "soon")],
        "255 characters": [sent(name="a" * 256)],
        "multipart/form-data": [raw(b"{}", "application/json")],
        "a whole `file`": [raw(head + part + b"half of it"), raw(head + b"--b--\r\n")],
        "boundary": [raw(b"", "multipart/form-data")],
    }
    for cause, answers in cases.items():
        for answer in answers:
            assert refusal(answer)[0] == (413 if cause == "max_file_bytes" else 400)
            assert cause in answer.json()["error"]["message"]
    assert set(stored.iterdir()) <= before
    assert http.post(f"{files_gateway.url}/v1/files", files={"file": b"x"}).status_code == 401


def test_a_tenant_stores_no_more_than_its_quota(site, tmp_path, bare):
    def has_room(sdk, size):
        try:
            return upload(sdk, b"x" * size)
        except openai.BadRequestError as refused:
            assert "1000 bytes, the limit (max_stored_bytes)" in refused.message

    shared = f"{site.key_prefix}:{{@shared}}"
    gateway = site.gateway(api_key=["cy", "di"], max_stored_bytes=1000, grpc=False)
    site.worker()
    with connect(gateway, "cy") as cy, connect(gateway, "di") as di:
        with ThreadPoolExecutor(8) as threads:
            first, second = filter(None, threads.map(lambda _: has_room(cy, 500), range(8)))
        wait_for(lambda: len(list(tmp_path.rglob("file-*"))) == 2)
        assert not has_room(cy, 1) and has_room(di, 1000)
        cy.files.delete(first.id)
        assert has_room(cy, 500) and not has_room(cy, 1)
        bare.zadd(f"{shared}:file_removals", {second.id: 0})  # as when it expires
        wait_for(lambda: not bare.exists(f"{shared}:file:{second.id}"))

        batch = ended(cy, start(cy, prompts("a", "b")))
        assert cy.files.retrieve(batch.output_file_id).bytes > 500 and not has_room(cy, 1)
        with pytest.raises(openai.BadRequestError, match="max_stored_bytes"):
            source = batch.input_file_id
            cy.batches.create(input_file_id=source, endpoint=COMPLETIONS, completion_window="24h")
        tenant = bare.hget(f"{shared}:file:{source}", "tenant").decode()
        for file in cy.files.list():
            cy.files.delete(file.id)
        assert not bare.hexists(f"{shared}:file_bytes", tenant)

        bare.zadd(f"{shared}:files:{tenant}", dict.fromkeys(range(100_000), 0))
        with pytest.raises(openai.BadRequestError, match="100000 files"):
            upload(cy, "x")
        bare.unlink(f"{shared}:files:{tenant}")


@pytest.mark.slow
def test_a_batch_has_a_limited_number_of_lines(ada):
    (fault,) = ended(ada, start(ada, prompts("a") + "1\n" * 200_000)).errors.data
    assert "over 200000 lines" in fault.message


def test_no_tenant_sees_another_s_files_or_batches(ada, bob):
    batch = ended(ada, start(ada, prompts("a")))
    for file_id in (batch.input_file_id, batch.output_file_id, "file-x", "%00"):
        for attempt in (bob.files.retrieve, bob.files.content, bob.files.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(file_id)
    running = start(ada, prompts("wait"))
    for attempt in (bob.batches.retrieve, bob.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            attempt(running.id)
    with pytest.raises(openai.NotFoundError):
        source = batch.input_file_id
        bob.batches.create(input_file_id=source, endpoint=COMPLETIONS, completion_window="24h")
    seen = {one.id for one in (*bob.files.list(), *bob.batches.list())}
    assert not seen & {batch.id, batch.input_file_id, batch.output_file_id}
    assert ada.batches.retrieve(running.id).cancelling_at is None
    assert ada.files.retrieve(batch.output_file_id).purpose == "batch_output"
    ada.batches.cancel(running.id)
