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
        swagger_ui_parameters={"validatorUrl": None, "showCommonExtensions": False},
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
    components = document.setdefault("components", {})
    schemas = components.setdefault("schemas", {})
    for name in ("HTTPValidationError", "ValidationError"):  # we answer 400, never 422
        schemas.pop(name, None)
    components["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
    for path, methods in document["paths"].items():
        for route in methods.values():
            route["responses"].pop("422", None)
            if needs_key and not is_public(path):
                route["security"] = [{"apiKey": []}]
            for content in route.get("requestBody", {}).get("content", {}).values():
                schemas |= content["schema"].pop("$defs", {})
    return document
