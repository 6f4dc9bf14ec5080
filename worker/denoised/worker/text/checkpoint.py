"""What is stored with a job's events, so that another worker can take the job over."""

from pydantic import BaseModel

from denoised.worker.text.chat import ChatPosition


class Checkpoint(BaseModel):
    """What a job's readers already have."""

    tokens: list[int]
    text_sent: int  # characters
    nfe: int
    fingerprint: str
    prompt_tokens: int
    queue_ms: float
    ttft_ms: float | None
    chat_sent: ChatPosition = (0, 0, 0)
    scored: bool = False  # the tokens have logprobs, which only the published deltas hold
