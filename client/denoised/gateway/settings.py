"""Everything that an operator can set on a gateway."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    Field,
    SecretStr,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import NoDecode

from denoised.runtime.environment import PREFIX, read_env_file, read_environment
from denoised.runtime.machine import is_loopback
from denoised.store.settings import ConnectionSettings

_API_KEY = f"{PREFIX}API_KEY"
_WEEK_S = 604_800
_Seconds = Annotated[float, Field(gt=0, le=_WEEK_S)]
_Port = Annotated[int, Field(ge=0, le=65_535)]


class GatewaySettings(ConnectionSettings):
    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: _Port = Field(default=8000, description="The HTTP port. 0 picks a free one.")
    grpc_port: _Port = Field(default=8033, description="The gRPC port. 0 picks a free one.")
    grpc: bool = Field(default=True, description="Serve TGIS over gRPC. On by default.")
    api_key: Annotated[list[SecretStr], NoDecode] = Field(
        default=[],
        description="An operator's API key, or several separated by commas. Each is a tenant of "
        "its own.",
    )
    no_auth: bool = Field(
        default=False,
        description="Let the gateway listen beyond loopback without any API key. Keys that are "
        "set still apply.",
    )
    allowed_host: Annotated[list[str], NoDecode] = Field(
        default=[], description="A host name by which callers may reach a gateway that has no keys."
    )
    tls_cert: Path | None = Field(
        default=None, description="A PEM certificate chain. It turns on TLS for both ports."
    )
    tls_key: Path | None = Field(default=None, description="The certificate's PEM private key.")
    cors_origin: Annotated[list[str], NoDecode] = Field(
        default=[], description="An origin whose web pages may call the gateway, or * for all."
    )
    max_body_bytes: int = Field(
        default=8 * 2**20,
        ge=1,
        lt=2**31,
        description="The size of the largest request, without its images.",
    )
    max_image_bytes: int = Field(
        default=16 * 2**20,
        ge=0,
        lt=2**31,
        description="How much images may add to `--max-body-bytes`.",
    )
    max_requests: int = Field(
        default=4096, ge=1, lt=2**31, description="The most requests that may wait for output."
    )
    max_buffer_bytes: int = Field(
        default=2**30, ge=1, lt=2**63, description="The most memory for open requests and answers."
    )
    max_request_s: _Seconds = Field(
        default=3600.0, description="A request that takes longer fails, and its jobs are aborted."
    )
    worker_silence_s: _Seconds = Field(
        default=5.0,
        description="Once all of a queue's workers have been silent this long, requests that "
        "have not started get a 503. Keep it above 2.",
    )
    worker_wait_s: _Seconds = Field(
        default=300.0,
        description="How long a request that has started waits for a new worker, once its queue "
        "has none.",
    )
    keep_alive_s: _Seconds = Field(
        default=15.0, description="A stream that is silent this long gets a keep-alive."
    )
    drain_s: float = Field(
        default=25.0,
        ge=0,
        allow_inf_nan=False,
        description="How long the gateway may take to finish its requests after SIGTERM or "
        "SIGINT. A second signal ends the wait.",
    )
    files_url: str | None = Field(
        default=None,
        min_length=1,
        repr=False,  # it may hold a password
        description="The folder or fsspec URL for /v1/files, which all gateways must share. By "
        "default it is the folder `files` in --data-dir.",
    )
    max_file_bytes: int = Field(
        default=2**29, ge=1, lt=2**53, description="The size of the largest uploaded file."
    )
    max_stored_bytes: int = Field(
        default=2**34, ge=1, lt=2**53, description="The most that one tenant's files may take."
    )
    batch_lease_s: float = Field(
        default=10.0,
        ge=0.5,
        le=3600,
        description="If a gateway is silent this long, another one takes over its batches.",
    )
    keep_replies: bool = Field(
        default=False,
        description="Leave delivered replies in Redis until they expire. Otherwise they are "
        "erased.",
    )
    include_stop_sequence: bool = Field(
        default=True, description="TGIS: keep the stop sequence in the text. On by default."
    )

    @field_validator("api_key", "allowed_host", "cors_origin", mode="before")
    @classmethod
    def _split_lists(cls, given: object) -> object:
        items = [given] if isinstance(given, str) else given
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return [entry for item in items for entry in _parse_list(item)]
        return given

    @field_validator("api_key")
    @classmethod
    def _check_keys(cls, keys: list[SecretStr]) -> list[SecretStr]:
        if not all(re.fullmatch(r"[!-~]{1,1024}", key.get_secret_value()) for key in keys):
            raise ValueError("should have 1 to 1024 printable ASCII characters, and no spaces")
        return keys

    @field_validator("allowed_host")
    @classmethod
    def _check_host_names(cls, names: list[str]) -> list[str]:
        if not all(re.fullmatch(r"([\w-]+\.)*[\w-]+\.?", name, re.ASCII) for name in names):
            raise ValueError("should be a host name with no port or *, such as llm.example.org")
        return [name.lower().removesuffix(".") for name in names]

    @field_validator("cors_origin")
    @classmethod
    def _check_origins(cls, origins: list[str]) -> list[str]:
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", text) for text in origins):
            raise ValueError("should be * or an origin with no path, such as https://example.org")
        return [origin.lower() for origin in origins]

    @model_validator(mode="after")
    def _check_tls_pair(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("Give --tls-cert and --tls-key together")
        return self

    @model_validator(mode="after")
    def _refuse_empty_key(self) -> Self:
        if self.api_key or self.no_auth or not self.runs_gateway:
            return self
        # As after `export DENOISED_API_KEY=$KEY`, when KEY is not set.
        if "" in (read_environment().get(_API_KEY), read_env_file().values.get(_API_KEY)):
            raise ValueError(f"{_API_KEY} is empty. Give it a key, remove it, or give --no-auth")
        return self

    @property
    def needs_tenant_keys(self) -> bool:
        """Whether only keys from `keys create` can guard an address that others may reach."""
        return not (self.api_key or self.no_auth or is_loopback(self.host))

    @property
    def files_location(self) -> str:
        return self.files_url or str(self.data_dir / "files")

    @property
    def runs_gateway(self) -> bool:
        return True


def _parse_list(text: str) -> list[str]:
    """Parse a list given as comma-separated text or as JSON."""
    if not text.lstrip().startswith("["):
        return [entry.strip() for entry in text.split(",")]
    try:
        return TypeAdapter(Annotated[list[str], Field(min_length=1)]).validate_json(text)
    except ValidationError:
        raise ValueError('should be a list such as a,b or ["a", "b"]') from None
