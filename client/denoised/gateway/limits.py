"""Limits on what the jobs of one request may cost the gateway and Redis."""

from collections.abc import Sequence
from itertools import accumulate

from pydantic_core import to_json

from denoised.client import ModelInfo
from denoised.gateway.errors import GatewayError, invalid
from denoised.gateway.group import JobRequest

MAX_GROWTH = 4  # a request's jobs, or its conversation, may be this many times max_body_bytes
_MAX_LOGPROBS = 2**20  # the gateway holds them all until the answer is sent


def check_bounds(job_requests: Sequence[JobRequest], model: ModelInfo, max_body_bytes: int) -> None:
    """Check a request's jobs before any is submitted. Raises GatewayError."""
    for job_request in job_requests:
        _check_ids(job_request, model)
    if len(job_requests) > 1:
        _check_totals(job_requests, model, max_body_bytes)


def _check_ids(job_request: JobRequest, model: ModelInfo) -> None:
    """Refuse a prompt of too many ids here, so that it never travels through Redis."""
    prompt, context = job_request.prompt, model.context_length
    too_long = len(prompt) > context and isinstance(prompt[0], int)
    if too_long and job_request.options.get("truncate_prompt_tokens") is None:
        message = f"The prompt has {len(prompt)} tokens, and {model.name} takes {context}."
        raise GatewayError("context_length_exceeded", message, "prompt")


def _check_totals(
    job_requests: Sequence[JobRequest], model: ModelInfo, max_body_bytes: int
) -> None:
    """Limit the total size and logprobs, since each job repeats the prompt and the options."""
    jobs, limit = f"The request's {len(job_requests)} jobs", MAX_GROWTH * max_body_bytes
    sizes = (
        len(to_json([job_request.prompt, job_request.options])) for job_request in job_requests
    )
    if any(size > limit for size in accumulate(sizes)):
        rule = f"{MAX_GROWTH} times max_body_bytes"
        raise invalid(f"{jobs} take over {limit} bytes, the limit ({rule}). Split it.")
    if (
        count := sum(max_logprobs(job_request, model) for job_request in job_requests)
    ) > _MAX_LOGPROBS:
        raise invalid(
            f"{jobs} could give {count} token scores; the limit is {_MAX_LOGPROBS}. "
            "Split it, or ask for fewer tokens or alternatives.",
            "logprobs",
        )


def max_logprobs(job_request: JobRequest, model: ModelInfo) -> int:
    """Return an upper bound on the number of logprobs that a job gives."""
    options, prompt, context = job_request.options, job_request.prompt, model.context_length
    wanted = options.get("max_tokens")
    output = min(model.default_max_tokens if wanted is None else wanted, context)
    is_chat = bool(prompt) and isinstance(prompt[0], dict)
    parts = (
        (min(output, model.max_output_tokens or context), options.get("logprobs")),
        (context if is_chat else min(len(prompt), context), options.get("prompt_logprobs")),
    )
    return sum(tokens * (1 + top) for tokens, top in parts if top is not None)
