"""The ending of a job that does not reach the engine."""

from contextlib import suppress

from denoised.protocol.codec import decode_event
from denoised.protocol.events import Delta, Error, Reply
from denoised.protocol.faults import RecordError
from denoised.protocol.streams import entries
from denoised.worker.service.claim import Claim
from denoised.worker.service.link import Link


def refusal(claim: Claim) -> Error:
    fields = {"message": claim.message, "code": claim.verdict, "param": claim.param}
    return Error.model_validate({"rid": claim.rid, **fields})


async def aborted_reply(claim: Claim, link: Link) -> Reply:
    """It repeats what earlier workers published, and so needs neither weights nor tokenizer."""
    text, tokens, nfe = "", [], 0
    if claim.checkpoint is not None and claim.checkpoint.tokens:
        text = await _published_text(claim.rid, link)
        tokens, nfe = claim.checkpoint.tokens, claim.checkpoint.nfe
    return Reply(rid=claim.rid, text=text, token_ids=tokens, nfe=nfe, finish_reason="aborted")


async def _published_text(rid: str, link: Link) -> str:
    stream = await link.persist(lambda: link.server.call("XRANGE", link.keys.reply(rid), "-", "+"))
    texts = []
    for entry in entries(stream):
        with suppress(RecordError):
            if isinstance(event := decode_event(entry.fields.get(b"data", b"")), Delta):
                texts.append(event.text)
    return "".join(texts)
