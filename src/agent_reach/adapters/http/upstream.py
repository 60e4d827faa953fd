"""One HTTP server behind the gateway, with its credentials. Every adapter that speaks HTTP sends through this."""

from typing import Annotated, Any

import aiohttp
from pydantic import Field

from agent_reach.adapters.access import Access
from agent_reach.adapters.contract import Invocation, Services
from agent_reach.adapters.http.auth import Auth, HeaderName, credentials_for
from agent_reach.adapters.http.transport import HttpRequest, HttpResponse
from agent_reach.adapters.http.urls import checked_origin
from agent_reach.model.errors import ReachError
from agent_reach.model.shapes import Shape

_OF_THE_CONNECTION = frozenset({"host", "content-length", "transfer-encoding", "connection", "upgrade"})
_CALLERS_OWN = frozenset({"authorization", "proxy-authorization", "cookie", "idempotency-key"})


class UpstreamConfig(Shape):
    auth: Auth | None = None
    headers: dict[HeaderName, Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]*$")]] = Field(default_factory=dict)
    forward_headers: tuple[HeaderName, ...] = ()


class HttpUpstream:
    """`call` is None for requests that serve no caller, such as listing a source's tools."""

    def __init__(self, services: Services, config: UpstreamConfig, access: Access, url: str) -> None:
        for name in (*config.headers, *config.forward_headers):
            if name.lower() in _OF_THE_CONNECTION:
                raise ReachError("invalid_definition", f"the header {name} is set by the gateway")
        for name in config.forward_headers:
            if name.lower() in _CALLERS_OWN:
                raise ReachError("invalid_definition", f"forward_headers: a caller's {name} never goes upstream")
        self.origin = checked_origin(url.strip(), access)
        credentials = credentials_for(config.auth, access, self.origin)
        self.fixed_query = credentials.query
        """A key that travels in the query. Pass it to `UrlTemplate`, which keeps arguments from replacing it."""
        self._transport = services.http.of(access.tenant, private_allowed=access.by_operator)
        self._headers = {name.title(): value for name, value in (*config.headers.items(), *credentials.headers.items())}
        self._forwarded = [(name.title(), name.lower().encode()) for name in config.forward_headers]

    async def send(
        self, request: HttpRequest, call: Invocation | None, max_bytes: int, timeout: aiohttp.ClientTimeout
    ) -> HttpResponse:
        return await self._transport.send(self._completed(request, call), max_bytes=max_bytes, timeout=timeout)

    async def open(
        self, request: HttpRequest, call: Invocation | None, timeout: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        """For replies that stream. No redirect is followed, and the caller releases the response."""
        return await self._transport.open(self._completed(request, call), timeout=timeout)

    def preview(self, request: HttpRequest, call: Invocation) -> dict[str, Any]:
        request = self._completed(request, call)
        body = None if request.body is None else request.body.decode(errors="replace")
        return {"method": request.method, "url": str(request.url), "headers": request.headers, "body": body}

    def _completed(self, request: HttpRequest, call: Invocation | None) -> HttpRequest:
        """Header names are in title case, so that what the definition states replaces what the request has."""
        for name, lowered in self._forwarded:
            if call is not None and call.headers is not None and lowered in call.headers:
                request.headers[name] = call.headers[lowered].decode(errors="replace")
        request.headers.update(self._headers)
        return request
