"""GET /v1/models."""

import time
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response

from denoised.gateway.core import Gateway
from denoised.gateway.openai.response_models import ModelCard, ModelList
from denoised.gateway.registry import Model
from denoised.gateway.web.request import get_context
from denoised.gateway.web.response import JsonResponse, response_docs

_Name = Annotated[str, Path(description="The name of a model or an adapter.")]


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])
    started = int(time.time())

    def describe(model: Model) -> dict[str, Any]:
        return {
            "id": model.name,
            "object": "model",
            "created": started,
            "owned_by": "denoised",
            "max_model_len": model.info.context_length,
            "parent": model.info.name if model.adapter else None,
            "input_modalities": model.info.input_modalities,
        }

    @routes.get("/v1/models", responses=response_docs(ModelList))
    async def list_models(request: Request) -> Response:
        """The models and adapters that have workers, and that the caller may use."""
        await gateway.registry.refresh()
        limits = await gateway.limits(get_context(request).caller.tenant)
        models = (model for model in gateway.registry.models() if limits.allows(model.name))
        return JsonResponse({"object": "list", "data": [*map(describe, models)]})

    @routes.get("/v1/models/{model:path}", responses=response_docs(ModelCard))
    async def retrieve_model(request: Request, model: _Name) -> Response:
        """One model or adapter."""
        return JsonResponse(describe(await gateway.find(get_context(request).caller, model)))

    return routes
