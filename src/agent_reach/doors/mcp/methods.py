"""What each MCP method does."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache
from importlib import import_module
from typing import Any

from msgspec import Raw, Struct

from agent_reach.catalog.targets import Target
from agent_reach.doors.asgi import Http
from agent_reach.doors.mcp import protocol
from agent_reach.doors.mcp.protocol import INVALID_PARAMS, Message, RpcError
from agent_reach.doors.mcp.results import AUDIT_ID, call_result, task_of, tool_entry
from agent_reach.doors.node import Node
from agent_reach.doors.rest import label, unreadable, with_headers
from agent_reach.model.bodies import MAX_WAIT
from agent_reach.model.calls import Call, Request
from agent_reach.model.errors import ReachError
from agent_reach.model.identity import Identity
from agent_reach.model.wire import encode

TASKS = protocol.META_PREFIX + "tasks"
_NOT_SHARED = {"ttlMs": 0, "cacheScope": "private"}


class Rpc(Struct, gc=False):
    """One request, from a known caller."""

    who: Identity
    http: Http
    message: Message
    modern: bool

    @property
    def wants_tasks(self) -> bool:
        extensions = self.message.client_capabilities.get("extensions")
        return self.modern and isinstance(extensions, dict) and TASKS in extensions


Method = Callable[[Rpc], Awaitable[dict[str, Any]]]


class Methods:
    def __init__(self, node: Node) -> None:
        self._node = node
        both: dict[str, Method] = {"tools/list": self.list_tools, "tools/call": self.call_tool}
        self.handshake = both | {"initialize": self.initialize, "ping": self.nothing}
        self.modern = both | {
            "server/discover": self.discover,
            "tasks/get": self.get_task,
            "tasks/update": self.update_task,
            "tasks/cancel": self.cancel_task,
        }

    async def initialize(self, rpc: Rpc) -> dict[str, Any]:
        asked = rpc.message.params.get("protocolVersion")
        revision = asked if asked in protocol.HANDSHAKE_REVISIONS else protocol.HANDSHAKE_REVISIONS[0]
        return {"protocolVersion": revision, "capabilities": {"tools": {}}, "serverInfo": protocol.SERVER_INFO}

    async def discover(self, rpc: Rpc) -> dict[str, Any]:
        capabilities: dict[str, Any] = {"tools": {}, "extensions": {TASKS: {}}}
        return {"supportedVersions": protocol.MODERN_REVISIONS, "capabilities": capabilities, **_NOT_SHARED}

    async def nothing(self, rpc: Rpc) -> dict[str, Any]:
        return {}

    async def list_tools(self, rpc: Rpc) -> dict[str, Any]:
        def render(targets: list[Target]) -> bytes:
            return encode([tool_entry(target, modern=rpc.modern) for target in targets])

        space = self._node.catalog.snapshot.space(rpc.who.tenant)
        space.directory.check_identity(rpc.who)
        return {"tools": Raw(space.view(rpc.who, ("mcp", rpc.modern), render)), **(_NOT_SHARED if rpc.modern else {})}

    async def call_tool(self, rpc: Rpc) -> dict[str, Any]:
        node = self._node
        try:
            request = _request(rpc)
        except ReachError as error:
            raise _invalid(await unreadable(node, rpc.who, "mcp", error)) from None
        if rpc.modern:
            await self._check_mirrored_arguments(rpc, request)
        call = await node.pipeline.call(rpc.who, request)
        if call.status == "rejected" and call.error is not None and call.error.code == "not_found":
            raise _invalid(call)
        if not call.finished:
            if rpc.wants_tasks:
                return {"resultType": "task", **task_of(call), "_meta": {AUDIT_ID: call.audit_id}}
            if request.wait is None and (call.status == "running" or call.reason == "starting"):
                # This client cannot poll, so it stays on the line.
                call = await node.jobs.await_outcome(call, call.budget_until or node.clock() + 86400)
        return call_result(call, node.clock(), modern=rpc.modern)

    async def get_task(self, rpc: Rpc) -> dict[str, Any]:
        call = await self._task(rpc)
        task = task_of(call)
        if task["status"] == "completed":
            task["result"] = {"resultType": "complete", **call_result(call, self._node.clock(), modern=True)}
        return task

    async def update_task(self, rpc: Rpc) -> dict[str, Any]:
        await self._task(rpc)  # No task asks for input, and answers to unknown requests are to be ignored.
        return {}

    async def cancel_task(self, rpc: Rpc) -> dict[str, Any]:
        await self._node.control.cancel(await self._task(rpc), f"{rpc.who.caller} cancelled the task.")
        return {}

    async def _task(self, rpc: Rpc) -> Call:
        if not rpc.wants_tasks:
            required: dict[str, Any] = {"requiredCapabilities": {"extensions": {TASKS: {}}}}
            raise RpcError(protocol.MISSING_CAPABILITY, "This method needs the tasks extension.", 400, required)
        try:
            return await self._node.control.own_call(rpc.who, str(rpc.message.params.get("taskId")))
        except ReachError as error:
            if error.code != "not_found":
                raise
            raise RpcError(INVALID_PARAMS, error.message) from None

    async def _check_mirrored_arguments(self, rpc: Rpc, request: Request) -> None:
        """Arguments that a schema marks with `x-mcp-header` must match their headers."""
        space = self._node.catalog.snapshot.space(rpc.who.tenant)
        target = space.spellings.get(request.tool or "")
        if target is None or not _mirrors_arguments(target) or space.directory.denial(rpc.who, target.gate):
            return
        inbound = await asyncio.to_thread(import_module, "mcp.shared.inbound")  # Slow to import, and rarely needed.
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in rpc.http.headers.items()}
        if rejection := inbound.validate_mcp_param_headers(target.parameters, request.arguments, headers):
            await unreadable(self._node, rpc.who, "mcp", ReachError("invalid_request", rejection.message))
            raise RpcError(rejection.code, rejection.message, 400)


@lru_cache(maxsize=4096)
def _mirrors_arguments(target: Target) -> bool:
    return b'"x-mcp-header"' in encode(target.parameters)


def _request(rpc: Rpc) -> Request:
    params, meta = rpc.message.params, rpc.message.meta
    name, arguments, wait = params.get("name"), params.get("arguments"), meta.get("agent-reach/wait")
    if name is None or not (arguments is None or type(arguments) is dict):
        raise ReachError("invalid_request", "tools/call needs a `name`, and its `arguments` must be an object.")
    if wait is not None and not (type(wait) in (int, float) and 0 <= wait <= MAX_WAIT):
        raise ReachError("invalid_request", f"agent-reach/wait must be a number from 0 to {MAX_WAIT}.")
    request = Request("mcp", arguments or {}, label(name, "The tool's name"), None, wait)
    request.turn_id = label(meta.get("agent-reach/turn-id"), "agent-reach/turn-id")
    request.idempotency_key = label(meta.get("agent-reach/idempotency-key"), "agent-reach/idempotency-key")
    return with_headers(request, rpc.http)


def _invalid(call: Call) -> RpcError:
    return RpcError(INVALID_PARAMS, call.error.message if call.error else "", data={AUDIT_ID: call.audit_id})
