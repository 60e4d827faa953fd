"""Where a protocol other than HTTP connects: a checked host, its password, and TLS."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from pydantic import Field
from yarl import URL

from agent_reach.adapters.access import Access, origin_of
from agent_reach.model.errors import Effect, ReachError
from agent_reach.model.shapes import EnvName, HostPath, Name, Shape
from agent_reach.rules.addresses import address_problem

T = TypeVar("T")


class TlsFiles(Shape):
    ca_file: HostPath | None = None
    cert_file: HostPath | None = None  # A client certificate and its key, in one PEM file.

    def tls_files(self, access: Access) -> tuple[str | None, str | None]:
        ca, cert = (path and str(access.file(path)) for path in (self.ca_file, self.cert_file))
        return ca, cert


class StoreConfig(TlsFiles):
    """A `url` with its password named apart, or a variable that holds the whole URL."""

    url: str | None = None
    url_env: EnvName | None = Field(None, alias="urlEnv")
    password_env: EnvName | None = Field(None, alias="passwordEnv")
    secret: Name | None = None

    def address(self, access: Access) -> URL:
        if (self.url is None) == (self.url_env is None):
            raise ReachError("invalid_definition", "give either `url` or `urlEnv`")
        url = parsed_url(self.url if self.url is not None else access.variable(self.url_env or ""))
        if url.password and self.url is not None:
            raise ReachError("invalid_definition", "url: name the password with `passwordEnv` or `secret` instead")
        return url

    def password(self, url: URL, access: Access) -> str:
        if self.password_env or self.secret:
            return access.credential(self.password_env, self.secret, origin_of(url))
        access.secrets.append(url.password or "")
        return url.password or ""


def parsed_url(text: str) -> URL:
    try:
        return URL(text.strip())
    except ValueError:  # Its message would quote the URL, and so perhaps a password.
        raise ReachError(
            "invalid_definition", "the URL is not valid; write scheme://host:port, and percent-encode any password"
        ) from None


class Endpoint(Struct, frozen=True):
    host: str
    port: int
    private_allowed: bool

    @classmethod
    def of(cls, url: URL, access: Access, default_ports: Mapping[str, int]) -> "Endpoint":
        if url.scheme not in default_ports or not url.raw_host:
            starts = " or ".join(f"{scheme}://" for scheme in default_ports)
            raise ReachError("invalid_definition", f"the URL must start with {starts} and a host")
        access.host(url.raw_host)
        return cls(url.raw_host, url.port or default_ports[url.scheme], access.by_operator)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    async def addresses(self) -> list[str]:
        found = await asyncio.get_running_loop().getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(one[4][0]) for one in found))

    async def connect(self, dial: Callable[[str], Awaitable[T]]) -> T:
        """Dial each address in turn. `dial` gets the address that was checked, so it resolves nothing again."""
        try:
            *first, last = allowed_addresses(self.host, await self.addresses(), private_allowed=self.private_allowed)
            for address in first:
                try:
                    return await dial(address)
                except OSError:
                    continue
            return await dial(last)
        except OSError as error:
            message = f"Could not connect to {self}: {error.strerror or error}. Nothing was sent."
            lasting = isinstance(error, ssl.SSLError)
            raise ReachError("upstream_error", message, retryable=not lasting, effect=Effect.NONE) from None

    async def is_same_server(self, other: "Endpoint") -> bool:
        async def places(endpoint: Endpoint) -> set[str]:
            return {"loopback" if ip_address(one).is_loopback else one for one in await endpoint.addresses()}

        return self.port == other.port and bool(await places(self) & await places(other))


def allowed_addresses(host: str, addresses: list[str], *, private_allowed: bool) -> list[str]:
    problems = {address: address_problem(address, private_allowed=private_allowed) for address in addresses}
    if allowed := [address for address, problem in problems.items() if problem is None]:
        return allowed
    message = f"{host} may not be reached: it resolves to {problems[addresses[0]]}."
    raise ReachError("forbidden", message, effect=Effect.NONE)


class _ForOneHost(ssl.SSLContext):
    """Drivers are given an address, but the certificate must be checked against the name."""

    host: str

    def wrap_bio(self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *_: Any, **__: Any) -> ssl.SSLObject:
        return super().wrap_bio(incoming, outgoing, server_hostname=self.host)


def tls_context(
    host: str, files: tuple[str | None, str | None], *, verify: bool = True, check_name: bool = True
) -> ssl.SSLContext:
    try:
        return _tls_context(host, *files, verify, verify and check_name, contents(files))
    except OSError as error:
        raise ReachError("invalid_definition", f"`ca_file` or `cert_file` is not usable PEM: {error}") from None


def contents(files: tuple[str | None, ...]) -> tuple[bytes | None, ...]:
    try:
        return tuple(Path(path).read_bytes() if path else None for path in files)
    except OSError as error:
        raise ReachError("invalid_definition", f"{error.filename} cannot be read: {error.strerror}") from None


@lru_cache(maxsize=256)
def _tls_context(
    host: str, ca: str | None, cert: str | None, verify: bool, check_name: bool, _contents: object
) -> ssl.SSLContext:
    """Tools that get the same context share a pool. A renewed file gives a new one."""
    context = _ForOneHost(ssl.PROTOCOL_TLS_CLIENT)
    context.host, context.check_hostname = host, check_name
    if not verify:
        context.verify_mode = ssl.CERT_NONE
    elif ca is None:
        context.load_default_certs()
    else:
        context.load_verify_locations(ca)
    if cert is not None:
        context.load_cert_chain(cert, password="")
    return context


def broken(what: str) -> ReachError:
    message = f"The connection to {what} broke before it had answered in full."
    return ReachError("upstream_error", message, retryable=True, effect=Effect.UNKNOWN)


def own_store(what: str) -> ReachError:
    return ReachError("forbidden", f"This is Agent-Reach's own {what}, which no tool may use.", effect=Effect.NONE)
