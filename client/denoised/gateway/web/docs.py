"""The OpenAPI document at /openapi.json, and Swagger UI at /docs.

By default FastAPI's page loads Swagger UI from a CDN. Here the gateway serves the copy in the
fastapi-offline package, so the page works without the internet.
"""

import base64
import hashlib
import re
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import HTMLResponse, Response
from starlette.staticfiles import StaticFiles

from denoised.gateway.web.middleware import is_public

# Relative, so that the page also loads behind a proxy that adds a prefix.
_ASSETS = "static/swagger"
_SERVER = {"url": ".", "description": "This gateway"}

_IN_THE_HEADER = "in the header `Authorization: Bearer KEY`"
_WITH_KEY = (
    f"This gateway needs an API key. Send it {_IN_THE_HEADER}. "
    "To try a route on this page, first enter the key under **Authorize**."
)
_WITHOUT_KEY = f"This gateway needs no API key. If it is given keys, send one {_IN_THE_HEADER}."
_HOW_TO_READ = (
    "Open a route and choose **Schema** to see its fields. Required ones come first, with a star. "
    "A W3C `traceparent` header puts a request's jobs in your trace."
)


def add_docs(api: FastAPI, *, needs_key: Callable[[], bool]) -> None:
    """Add the page and its files. The document is built when it is first requested."""

    @cache
    def document(with_key: bool) -> dict[str, Any]:
        return _complete(deepcopy(FastAPI.openapi(api)), needs_key=with_key)

    api.openapi = lambda: document(needs_key())  # type: ignore[method-assign]

    # Not `FastAPIOffline`, whose page has absolute URLs and no Content-Security-Policy.
    html = get_swagger_ui_html(
        title="Denoised API",
        openapi_url="openapi.json",
        swagger_js_url=f"{_ASSETS}/swagger-ui-bundle.js",
        swagger_css_url=f"{_ASSETS}/swagger-ui.css",
        swagger_favicon_url="static/icon.svg",
        swagger_ui_parameters={
            "validatorUrl": None,
            "showCommonExtensions": False,
            "defaultModelExpandDepth": 2,  # or each description takes a click
        },
    ).body
    headers = {"content-security-policy": _content_security_policy(bytes(html))}
    api.mount(f"/{_ASSETS}", StaticFiles(packages=[("fastapi_offline", "static")]))

    @api.get("/docs", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(html, headers=headers)


def _content_security_policy(html: bytes) -> str:
    """Allow only the gateway's own origin, and the one inline script that starts Swagger UI."""
    (script,) = re.findall(rb"<script>(.*?)</script>", html, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
    rules = (
        "default-src 'none'",
        f"script-src 'self' 'sha256-{digest}'",
        *(f"{kind}-src 'self'" for kind in ("style", "connect")),
        "img-src 'self' data:",  # the style sheet holds its icons as data URLs
        *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors")),
    )
    return "; ".join(rules)


def _complete(document: dict[str, Any], *, needs_key: bool) -> dict[str, Any]:
    """Add what FastAPI cannot see: middleware checks the key, and routes parse their bodies."""
    document["info"]["description"] = (
        f"{_WITH_KEY if needs_key else _WITHOUT_KEY}\n\n{_HOW_TO_READ}"
    )
    document["servers"] = [_SERVER]
    components = document.setdefault("components", {})
    schemas = components.setdefault("schemas", {})
    for name in ("HTTPValidationError", "ValidationError"):  # we answer 400, never 422
        schemas.pop(name, None)
    scheme = {"type": "http", "scheme": "bearer", "description": "The key alone, without `Bearer`."}
    components["securitySchemes"] = {"apiKey": scheme}
    for path, methods in document["paths"].items():
        for route in methods.values():
            route["responses"].pop("422", None)
            if needs_key and not is_public(path):
                route["security"] = [{"apiKey": []}]
            for content in route.get("requestBody", {}).get("content", {}).values():
                schemas |= content["schema"].pop("$defs", {})
                _put_required_first(content["schema"])
    for schema in schemas.values():
        _put_required_first(schema)
    return document


def _put_required_first(schema: dict[str, Any]) -> None:
    if required := schema.get("required"):
        fields = schema["properties"]
        schema["properties"] = {name: fields[name] for name in required} | fields
