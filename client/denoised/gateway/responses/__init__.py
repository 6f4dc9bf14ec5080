"""OpenAI's Responses API. A response is one job, and a record of its request beside it."""

from denoised.gateway.responses.routes import router

__all__ = ["router"]
