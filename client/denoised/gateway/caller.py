"""Who sent a request. It imports little, as `denoised batch` needs it with no gateway extra."""

from dataclasses import dataclass

from denoised.gateway.errors import GatewayError
from denoised.protocol.commands import DEFAULT_TENANT, MAX_USER_LENGTH
from denoised.store.api_keys import key_id

_TENANT_OWNER = "tenant:"


@dataclass(frozen=True)
class Caller:
    """Who sent a request. What it makes belongs to its `tenant`, whichever key it used."""

    tenant: str = DEFAULT_TENANT
    key_id: str | None = None  # None on a gateway that has no keys
    api_key_hash: str | None = None  # set for an `--api-key`

    @property
    def is_operator(self) -> bool:
        """Whether it may see the whole fleet."""
        return self.api_key_hash is not None or self == Caller()

    def label(self, user: str | None) -> str | None:
        """Return a job's `user`. It starts with the tenant, so none can use up another's limit."""
        if self == Caller():
            return user
        return (f"{self.tenant}/{user}" if user else self.tenant)[:MAX_USER_LENGTH]

    @property
    def owner(self) -> str:
        """The `owner` of a stored response. The first two forms are older than tenants."""
        if self.api_key_hash:
            return self.api_key_hash[:32]
        return "" if self.tenant == DEFAULT_TENANT else _TENANT_OWNER + self.tenant

    def owns(self, owner: str) -> bool:
        if owner.startswith(_TENANT_OWNER):
            return self.tenant == owner.removeprefix(_TENANT_OWNER)
        return self.tenant == (key_id(owner) if owner else DEFAULT_TENANT)

    def check_operator(self) -> None:
        if not self.is_operator:
            raise GatewayError("forbidden", "Only an --api-key may see the fleet.")
