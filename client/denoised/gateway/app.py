"""The HTTP application: its routes, and the layers around them."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CollectorRegistry
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from denoised.gateway import diffulex, metrics, playground, responses, tokens
from denoised.gateway.core import Gateway
from denoised.gateway.errors import GatewayError, invalid
from denoised.gateway.openai import chat, completions, models
from denoised.gateway.web.access_log import AccessLog
from denoised.gateway.web.answers import HttpError, Json, error_response
from denoised.gateway.web.call import call_of
from denoised.gateway.web.door import Door
from denoised.gateway.web.reference import add_reference
from denoised.protocol.fields import quoted

_EXPOSED = ("x-request-id", "x-ignored-params", "x-should-retry", "retry-after")


def build_app(gateway: Gateway) -> ASGIApp:
    api = FastAPI(
        title="Denoised",
        version=version("denoised"),
        docs_url=None,  # FastAPI's pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=Json,
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError), _refuse),
    )
    api.add_middleware(Door, gateway=gateway)
    for module in (models, chat, completions, responses, diffulex, tokens, playground):
        api.include_router(module.router(gateway))
    registry = CollectorRegistry()
    api.include_router(metrics.router(gateway, registry))
    add_reference(api, keyed=gateway.keys.required)

    app: ASGIApp = api
    if origins := gateway.settings.cors_origin:
        app = CORSMiddleware(
            app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED
        )
    return AccessLog(app, registry)


async def _refuse(request: Request, error: Exception) -> Response:
    """The framework's own refusals, in our form."""
    path = request.scope["path"]
    match error:
        case RequestValidationError():
            first = error.errors()[0]
            name = str(first["loc"][-1])
            error = invalid(f"{name}: {first['msg']}.", name)
        case HTTPException(status_code=404):
            error = GatewayError("not_found", f"There is no route {quoted(path)}.")
        case HTTPException():
            error = HttpError(error.status_code, f"{error.detail}.", dict(error.headers or {}))
    return error_response(call_of(request).fail(error), path)
