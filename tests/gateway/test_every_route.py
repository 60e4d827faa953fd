"""Every route, with every kind of credential. A new route without a row fails this."""

import re

import pytest

from tests.harness.agents import ManualAgent
from tests.harness.server import ADMIN_KEY, Server
from tests.harness.upstream import Upstream

NOBODY = {"no key", "wrong key"}
CALLERS = {"app", "session", "agent", "delivery"}
READERS = {"operator", "tenant admin", "reader"}
WRITERS = {"operator", "tenant admin"}
OUTSIDERS = {"other app", "other admin"}
EVERYONE = NOBODY | CALLERS | READERS | OUTSIDERS

# Who gets past the guard. A caller's key acts in its own tenant whatever `?tenant=` says, so the other app does too.
ROWS = [
    (r"GET /(healthz|readyz|\.well-known/.*)|\w+ /(connect|oauth)/.*", None),
    (r"POST /v1/agents/.*", {"agent"}),
    (r"POST /v1/agent/preview", WRITERS),
    (r"POST /v1/sessions", {"app", "other app"} | WRITERS),
    (r"DELETE /v1/sessions/.*", {"app", "agent", "other app"} | WRITERS),
    (r"POST /v1/logins", {"session"}),
    (r"\w+ /v1/logins.*", {"session"} | WRITERS),
    (r"\w+ /(mcp|a2a).*|\w+ /v1/(agent|messages|calls|tools|models|chat).*", CALLERS | WRITERS | {"other app"}),
    (
        r"GET /metrics|GET /v1/admin/(settings|market/.*|tenants.*|admins.*|calls/\{.*|traces/.*)",
        READERS | {"other admin"},
    ),
    (r"GET /v1/admin/.*", READERS),
    (r"\w+ /v1/admin/(tenants|admins).*|POST /v1/admin/market/reviews/.*", {"operator"}),
    (r"POST /v1/admin/(apply|calls/.*|traces/.*)|\w+ /v1/admin/market/subscriptions/.*", WRITERS | {"other admin"}),
    (r"\w+ /v1/admin/.*", WRITERS),
]


@pytest.fixture(scope="module")
def world():
    with Server({"routing": {"heartbeat_timeout": 3600}}) as server, Upstream() as upstream:
        yield World(server, upstream)


class World:
    def __init__(self, server, upstream):
        self.server, self.tenant, other = server, server.tenant(), server.tenant()
        tenant = self.tenant
        tenant.tool("private_tool", upstream.url, description="the tenant's private text")
        self.audit_id = tenant.execute("private_tool").audit_id
        agent = ManualAgent(tenant, can_call=["*"])
        tenant.send(1, abilities=["work"], wait=0, timeout=3600)
        self.keys = {
            "no key": "",
            "wrong key": "x" * 40,
            "app": tenant.key,
            "session": tenant.session("ann")["token"],
            "agent": agent.key,
            "delivery": agent.collect()[0]["token"],
            "operator": ADMIN_KEY,
            "tenant admin": tenant.admin_key(),
            "reader": tenant.admin_key("read_only"),
            "other app": other.key,
            "other admin": other.admin_key(),
        }

    def routes(self):
        paths = self.server.http.get("/openapi.json").json()["paths"]
        return [(method.upper(), path) for path, operations in paths.items() for method in operations]

    def attempt(self, credential, method, path, **values):
        known = {"kind": "apps", "action": "cancel", "verdict": "approve", **values}
        url = re.sub(r"\{(\w+)\}", lambda name: known.get(name[1], "absent"), path)
        query = {"tenant": self.tenant.name, "user_id": "ann", "version": 1} | ({"wait": 0} if "inbox" in path else {})
        return self.server.request(
            method, url, self.keys[credential], None if method == "GET" else self.body(path), **query
        )

    def body(self, path):
        """One that is well-formed, and names nothing that exists."""
        for pattern, body in (
            (r"/sessions$", {"user_id": "ann"}),
            (r"/agent/(execute|preview)", {"tool": "absent"}),
            (r"/messages", {"payload": 1, "abilities": ["absent"]}),
            (r"/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}),
            (r"/logins", {"code": "absent"}),
            (r"/calls/\{action\}$", {"audit_ids": ["absent"]}),
            (r"/reviews/", {"version": 1}),
            (r"/grant", {"quota": 1}),
            (r"/subscriptions$", {"owner": "absent", "tool": "absent"}),
        ):
            if re.search(pattern, path):
                return body
        return {"no such key": 1} if re.search(r"/admin/(?!calls|apply|traces|.*accept)", path) else {}


def test_every_route_answers_each_credential_as_its_row_says(world):
    wrong = []
    for method, path in world.routes():
        rows = [allowed for pattern, allowed in ROWS if re.fullmatch(pattern, f"{method} {path}")]
        assert rows, f"{method} {path} has no row"
        for credential in sorted(EVERYONE) if rows[0] is not None else ():
            response = world.attempt(credential, method, path)
            status, refused = response.status_code, response.status_code in (401, 403)
            if credential in NOBODY:
                right = status == 401
            elif credential in rows[0]:
                right = not refused and status < 500
            else:
                right = refused or status == 404
            if not right:
                wrong.append((method, path, credential, status, response.text[:200]))
    assert not wrong, "\n".join(map(str, wrong))


def test_no_route_shows_or_changes_another_tenants_things(world):
    before = world.server.admin("GET", "/changes", tenant=world.tenant.name), world.tenant.record(world.audit_id)
    real = {"name": "private_tool", "tool": "private_tool", "audit_id": world.audit_id, "trace_id": world.audit_id}
    for method, path in world.routes():
        for credential in OUTSIDERS | NOBODY:
            for values in (real, real | {"name": "app"}, real | {"name": world.tenant.name}):
                text = world.attempt(credential, method, path, **values).text
                assert "private text" not in text and f'"tenant":"{world.tenant.name}"' not in text, (method, path)
    assert before == (
        world.server.admin("GET", "/changes", tenant=world.tenant.name),
        world.tenant.record(world.audit_id),
    )
