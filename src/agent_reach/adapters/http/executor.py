"""The `http` executor: one endpoint of an HTTP API."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from agent_reach.adapters.access import Access
from agent_reach.adapters.contract import Adapter, Executor, Invocation
from agent_reach.adapters.http.auth import Auth, HeaderName, credentials_for
from agent_reach.adapters.http.responses import output_of
from agent_reach.adapters.http.transport import HttpRequest, Transport, connect_timeout
from agent_reach.adapters.http.urls import UrlTemplate, checked_origin, query_pairs
from agent_reach.model.errors import ReachError
from agent_reach.model.shapes import Text
from agent_reach.model.tools import ExecutorConfig, Tool
from agent_reach.model.wire import encode

Method = Annotated[
    Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"],
    BeforeValidator(lambda method: method.upper() if isinstance(method, str) else method),
]
_WITHOUT_BODY = ("GET", "HEAD", "DELETE")
_OF_THE_CONNECTION = frozenset({"host", "content-length", "transfer-encoding", "connection", "upgrade"})
_CALLERS_OWN = frozenset({"authorization", "proxy-authorization", "cookie", "idempotency-key"})


class HttpConfig(ExecutorConfig):
    endpoint: str
    method: Method = "POST"
    auth: Auth | None = None
    headers: dict[HeaderName, Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]*$")]] = Field(default_factory=dict)
    forward_headers: tuple[HeaderName, ...] = ()
    query: tuple[Text, ...] = ()  # Arguments that go in the query although there is a body.
    body: Literal["json", "form"] = "json"
    idempotency_header: HeaderName = "Idempotency-Key"


class HttpAdapter(Adapter):
    config = HttpConfig

    def bind(self, tool: Tool, config: HttpConfig, access: Access) -> Executor:
        for name in (*config.headers, *config.forward_headers):
            if name.lower() in _OF_THE_CONNECTION:
                raise ReachError("invalid_definition", f"the header {name} is set by the gateway")
        for name in config.forward_headers:
            if name.lower() in _CALLERS_OWN:
                raise ReachError("invalid_definition", f"forward_headers: a caller's {name} never goes upstream")
        if config.forward_headers and tool.cache:
            raise ReachError("invalid_definition", "a result that depends on `forward_headers` cannot be cached")
        transport = self.services.http.of(access.tenant, private_allowed=access.by_operator)
        return HttpExecutor(tool, config, access, transport)


class HttpExecutor(Executor):
    def __init__(self, tool: Tool, config: HttpConfig, access: Access, transport: Transport) -> None:
        self.upstream = checked_origin(config.endpoint.strip(), access)
        self.idempotent = config.method in ("GET", "HEAD")
        credentials = credentials_for(config.auth, access, self.upstream)
        self._config = config
        self._transport = transport
        self._url = UrlTemplate(config.endpoint, self.upstream, credentials.query)
        self._max_bytes = tool.max_output_bytes
        self._timeout = connect_timeout(tool.timeout)
        defaults = {"Accept": "application/json, */*;q=0.8"}
        if config.method not in _WITHOUT_BODY:
            form = config.body == "form"
            defaults["Content-Type"] = "application/x-www-form-urlencoded" if form else "application/json"
        stated = {**defaults, **config.headers, **credentials.headers}
        self._headers = dict({name.lower(): (name, value) for name, value in stated.items()}.values())
        fixed = {name.lower() for name in (*config.headers, *credentials.headers)}
        self._forwarded = [
            (name, name.lower().encode()) for name in config.forward_headers if name.lower() not in fixed
        ]

    async def run(self, call: Invocation) -> Any:
        response = await self._transport.send(self._request(call), max_bytes=self._max_bytes, timeout=self._timeout)
        return output_of(response, call.scrubber)

    def preview(self, call: Invocation) -> dict[str, Any]:
        request = self._request(call)
        body = None if request.body is None else request.body.decode()
        return {"method": request.method, "url": str(request.url), "headers": request.headers, "body": body}

    def _request(self, call: Invocation) -> HttpRequest:
        config, headers, body = self._config, self._headers.copy(), None
        rest = call.arguments
        if self._url.names:
            rest = {name: value for name, value in rest.items() if name not in self._url.names}
        query = rest
        if config.method not in _WITHOUT_BODY:
            query = {name: rest[name] for name in config.query if name in rest}
            fields = {name: value for name, value in rest.items() if name not in query} if query else rest
            body = "&".join(query_pairs(fields.items())).encode() if config.body == "form" else encode(fields)
        if call.idempotency_key is not None:
            headers[config.idempotency_header] = call.idempotency_key
        for name, lowered in self._forwarded:
            if call.headers is not None and lowered in call.headers:
                headers[name] = call.headers[lowered].decode(errors="replace")
        return HttpRequest(config.method, self._url.fill(call.arguments, query), headers, body)
