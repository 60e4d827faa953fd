"""JSON-RPC and agent frames. The server's log is checked for tracebacks when it stops."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.harness.agents import ManualAgent
from tests.harness.server import Server
from tests.harness.upstream import Upstream
from tests.robustness.generating import bodies, examples

MODERN = "2026-07-28"
META = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
    "io.modelcontextprotocol/clientInfo": {"name": "fuzz", "version": "1"},
    "agent-reach/turn-id": "turn",
    "agent-reach/idempotency-key": "key",
    "progressToken": 1,
    "traceparent": f"00-{'1' * 32}-{'2' * 16}-01",
}
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {"roots": {}}, "clientInfo": {"name": "a", "version": "1"}}
METHODS = {
    "initialize": HELLO,
    "server/discover": {},
    "tools/list": {"cursor": "1"},
    "tools/call": {"name": "echo", "arguments": {"a": 1}},
    "resources/read": {"uri": "file:///a"},
    "resources/subscribe": {"uri": "file:///a"},
    "prompts/get": {"name": "a", "arguments": {"b": "c"}},
    "completion/complete": {"ref": {"type": "ref/prompt", "name": "a"}, "argument": {"name": "b", "value": ""}},
    "logging/setLevel": {"level": "info"},
    "tasks/get": {"taskId": "a"},
    "notifications/cancelled": {"requestId": 1},
}
OFFER = {"name": "spare", "version": "1", "input_schema": {"properties": {"a": {"type": "string"}}}, "examples": ["a"]}
FRAMES = {
    "register": {"abilities": [OFFER], "instance": "one", "labels": {"a": 1}, "holding": [["a", 1]], "description": ""},
    "heartbeat": {"load": 0.5, "working": [["a", 1]], "draining": False},
    "ack": {"audit_id": "0" * 32, "attempt": 1, "output": {"a": 1}, "error": {"code": "a", "message": "b"}},
}
ASKS = {
    "execute": {"tool": "echo", "arguments": {"a": 1}, "turn_id": "a", "wait": 0},
    "messages": {"payload": 1, "abilities": ["absent@1"], "constraints": {"a": [1]}, "msg_id": "a", "wait": 0},
    "wait": {"audit_id": "0" * 32, "wait": 0},
}


@pytest.fixture(scope="module")
def tenant():
    with Server() as server, Upstream() as upstream:
        tenant = server.tenant()
        tenant.tool("echo", upstream.url, "POST")
        yield tenant
        assert tenant.execute("echo").status == "succeeded"


@pytest.fixture(scope="module")
def agent(tenant):
    return ManualAgent(tenant, max_concurrent=10_000)


@pytest.fixture(scope="module")
def spare_key(tenant):
    return tenant.agent_key("a.b.spare.v1", abilities=["spare"], can_call=["echo"])


@pytest.fixture(scope="module")
def session(tenant):
    hello = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": HELLO}
    return tenant.request("POST", "/mcp", hello).headers["mcp-session-id"]


@examples(300)
@given(data=st.data(), method=st.sampled_from([*METHODS, *["tools/call"] * 4]), modern=st.booleans())
def test_json_rpc(tenant, session, data, method, modern):
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    if modern:
        headers |= {"MCP-Protocol-Version": MODERN, "Mcp-Method": method}
        headers["Mcp-Name"] = METHODS[method].get("name") or "file:///a"
    else:
        headers |= {"MCP-Protocol-Version": "2025-06-18", "Mcp-Session-Id": session}
    meta = {name: value for name, value in META.items() if modern or not name.startswith("io.")}
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": METHODS[method] | {"_meta": meta}}
    body = data.draw(bodies(*[message] * 6, [message, message], {"jsonrpc": "2.0", "id": "a", "result": {}}))
    response = tenant.request("POST", "/mcp", body, headers=headers)
    assert response.status_code != 500 and "Its log has the cause" not in response.text


@examples(100)
@given(data=st.data(), op=st.sampled_from(list(FRAMES)))
def test_agent_frames_over_http(tenant, agent, spare_key, data, op):
    agent.register(instance=agent.instance)
    frame = FRAMES[op]
    if op == "ack":
        tenant.send(1, abilities=["work"], wait=0)
        for delivery in agent.collect(wait=0):
            frame = frame | {"audit_id": delivery["audit_id"], "attempt": delivery["attempt"]}
    path, key = ("register", spare_key) if op == "register" else (f"{agent.instance}/{op}", agent.key)
    assert tenant.request("POST", f"/v1/agents/{path}", data.draw(bodies(frame)), key).status_code < 500


@examples(100)
@given(
    bodies(
        *([{"op": op, **frame}] for op, frame in FRAMES.items()),
        *([{"op": "ask", "id": 1, "route": route, "body": body, "key": "a"}] for route, body in ASKS.items()),
    )
)
def test_agent_frames_over_the_socket(tenant, spare_key, message):
    url, headers = f"ws{tenant.url[4:]}/v1/agents/socket", {"Authorization": f"Bearer {spare_key}"}
    with connect(url, additional_headers=headers, proxy=None) as socket:
        socket.send(json.dumps([{"op": "register", "abilities": [OFFER], "instance": "two"}]))
        socket.recv(30)
        socket.send(message)
        try:
            socket.send(json.dumps([{"op": "ask", "id": 77, "route": "wait", "body": ASKS["wait"]}]))
            while b'"id":77' not in (answer := socket.recv(30)):
                assert b"Its log has the cause" not in answer
        except ConnectionClosed as closed:
            assert closed.rcvd is not None and closed.rcvd.code != 1011
