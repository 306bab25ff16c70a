"""The inference servers that sample a run's completions."""

from typing import Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sapwood.config.section import Section


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else () if value is None else value


def as_roots(addresses: tuple[str, ...]) -> tuple[str, ...]:
    roots = tuple(address.rstrip("/").removesuffix("/v1") for address in addresses)
    for root in roots:
        url = urlsplit(root)
        if url.username or url.password or url.query:  # it would be written to config.yaml
            raise ValueError("an address takes no key or query. Put the key in the variable SAPWOOD_API_KEY")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or "," in root:
            raise ValueError(f"'{root}' is no address. Write http://HOST:PORT, or a list of them in brackets")
        if roots.count(root) > 1:
            raise ValueError(f"{root} is there twice. Remove one")
    return roots


Addresses = Annotated[tuple[str, ...], BeforeValidator(_as_list), AfterValidator(as_roots)]


class ServerSettings(Section):
    SERVER_KEYS: ClassVar[frozenset[str]] = frozenset({"server", "server_timeout", "server_requests"})

    server: Addresses = ()
    """The address of a vLLM server or of `sapwood serve`, or a list of them, to sample in the trainer's place."""
    server_timeout: PositiveFloat = 60.0
    """The seconds for which every server may be out of reach, before the run saves and stops."""
    server_requests: PositiveInt = 256
    """The most completions that are under way at once, for each server. Each takes an open file."""
    max_staleness: NonNegativeInt = 0
    """How many steps old the weights that sampled a trained token may be. Above 0, sampling overlaps training."""

    @model_validator(mode="after")
    def _servers_are_named(self) -> Self:
        if not self.server:
            self.refuse_changed("server_timeout", "server_requests", "max_staleness", because="no server is set")
        return self
