"""Everything that an operator can set on a gateway."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, SecretStr, field_validator, model_validator
from pydantic_settings import NoDecode

from denoised.protocol.limits import MAX_COMMAND_BYTES
from denoised.protocol.settings import QueueSettings

_WEEK_S = 604_800
_Seconds = Annotated[float, Field(gt=0, le=_WEEK_S)]
_Port = Annotated[int, Field(ge=0, le=65_535)]


class GatewaySettings(QueueSettings):
    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: _Port = Field(default=8000, description="The HTTP port. 0 picks a free one.")
    grpc_port: _Port = Field(default=8033, description="The gRPC port. 0 picks a free one.")
    grpc: bool = Field(default=True, description="Serve TGIS over gRPC. On by default.")
    api_key: Annotated[list[SecretStr], NoDecode] = Field(
        default=[], description="A key that callers must send. The variable takes commas."
    )
    tls_cert: Path | None = Field(
        default=None, description="A PEM certificate chain. It turns on TLS for both ports."
    )
    tls_key: Path | None = Field(default=None, description="The certificate's PEM private key.")
    cors_origin: Annotated[list[str], NoDecode] = Field(
        default=[], description="An origin whose web pages may call the gateway, or * for all."
    )
    max_body_bytes: int = Field(
        default=MAX_COMMAND_BYTES, ge=1, lt=2**31, description="The largest request."
    )
    max_requests: int = Field(
        default=4096, ge=1, lt=2**31, description="The most requests that may wait for output."
    )
    max_request_s: _Seconds = Field(
        default=3600.0, description="A request that takes longer fails, and its jobs are aborted."
    )
    worker_silence_s: _Seconds = Field(
        default=5.0, description="Once no worker is heard this long, requests not begun get a 503."
    )
    worker_wait_s: _Seconds = Field(
        default=300.0, description="How long a request that has begun waits for another worker."
    )
    keep_alive_s: _Seconds = Field(
        default=15.0, description="A stream that is silent this long gets a keep-alive."
    )
    drain_s: float = Field(
        default=25.0, ge=0, allow_inf_nan=False, description="Time to finish requests on SIGTERM."
    )
    keep_replies: bool = Field(
        default=False, description="Leave delivered replies on the server until they expire."
    )
    include_stop_sequence: bool = Field(
        default=True, description="TGIS: keep the stop sequence in the text. On by default."
    )

    @field_validator("api_key", "cors_origin", mode="before")
    @classmethod
    def _split_at_commas(cls, given: object) -> object:
        items = [given] if isinstance(given, str) else given
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return [part.strip() for item in items for part in item.split(",")]
        return given

    @field_validator("api_key")
    @classmethod
    def _fit_a_header(cls, keys: list[SecretStr]) -> list[SecretStr]:
        if not all(re.fullmatch(r"[!-~]{1,1024}", key.get_secret_value()) for key in keys):
            raise ValueError("should have 1 to 1024 printable ASCII characters, and no spaces")
        return keys

    @field_validator("cors_origin")
    @classmethod
    def _are_origins(cls, origins: list[str]) -> list[str]:
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", text) for text in origins):
            raise ValueError("should be * or an origin with no path, such as https://example.org")
        return [origin.lower() for origin in origins]

    @model_validator(mode="after")
    def _whole_certificate(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("Give --tls-cert and --tls-key together")
        return self


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
