import time

import pytest

from tests.harness.programs import Postgres, Redis, until
from tests.harness.server import ADMIN_KEY, Server

ENV_KEY = "an app key from the environment, any text of 32 or more"


@pytest.fixture
def payroll(either, upstream):
    either.define("users", "ann", roles=["staff"])
    either.define("users", "bob")
    either.tool("payroll", upstream.url, allow={"roles": ["staff"]})
    either.tool("open", upstream.url)
    return either


def listed(tenant, key):
    return [tool["name"] for tool in tenant.request("GET", "/v1/tools", key=key).json()["tools"]]


def test_refusals_send_nothing_upstream_and_are_recorded(payroll, upstream):
    other = payroll.server.tenant()
    other.tool("theirs", upstream.url)
    payroll.tool("typed", upstream.url, parameters={"properties": {"n": {"type": "integer"}}})
    ann, bob = payroll.session("ann"), payroll.session("bob")
    refusals = {
        "a user without a session": (payroll.execute("payroll", user_id="ann"), 403),
        "another user's session": (payroll.execute("payroll", user_id="ann", session_id=bob["session_id"]), 403),
        "an unknown session": (payroll.execute("open", session_id="made-up"), 403),
        "another app's session": (
            payroll.execute("open", session_id=ann["session_id"], key=payroll.app("b", can_call=["*"])),
            403,
        ),
        "another session than the token's": (
            payroll.execute("payroll", session_id=ann["session_id"], key=bob["token"]),
            403,
        ),
        "another app's id": (payroll.execute("open", headers={"X-App-Id": "b"}), 403),
        "a missing role": (payroll.execute("payroll", key=bob["token"]), 403),
        "no user": (payroll.execute("payroll"), 403),
        "no grant": (payroll.execute("open", key=payroll.app("c")), 403),
        "another tenant's tool": (payroll.execute("theirs", key=ann["token"]), 404),
        "bad arguments": (payroll.execute("typed", {"n": "one"}), 422),
    }
    assert {why: answer.http for why, (answer, _) in refusals.items()} == {
        why: status for why, (_, status) in refusals.items()
    }
    assert {payroll.record(answer.audit_id)["status"] for answer, _ in refusals.values()} == {"rejected"}
    assert payroll.record(refusals["a user without a session"][0].audit_id)["user_id"] is None
    assert upstream.seen == []


def test_a_session_carries_its_user_by_id_or_by_token(payroll):
    session = payroll.session("ann", session_id="sess_001")
    by_id = payroll.execute("payroll", session_id="sess_001", user_id="ann", headers={"X-App-Id": "app"})
    by_token = payroll.execute("payroll", key=session["token"])
    for answer in (by_id, by_token):
        record = payroll.record(answer.audit_id)
        assert (record["status"], record["caller"], record["user_id"], record["session_id"]) == (
            "succeeded",
            "app",
            "ann",
            "sess_001",
        )
    assert payroll.request("POST", "/v1/sessions", {"user_id": "bob", "session_id": "sess_001"}).status_code == 409
    assert payroll.request("POST", "/v1/sessions", {"user_id": "bob"}, session["token"]).status_code == 403


def test_a_caller_lists_only_what_it_may_call(payroll):
    assert listed(payroll, payroll.key) == listed(payroll, payroll.session("bob")["token"]) == ["open"]
    assert listed(payroll, payroll.session("ann")["token"]) == ["open", "payroll"]
    assert listed(payroll, payroll.app("none")) == []
    assert "payroll" not in payroll.execute("payrol").message


def test_allow_narrows_a_grant(tenant, upstream):
    other = tenant.app("other", can_call=["*"])
    tenant.tool("tool", upstream.url, allow={"apps": ["app"]})
    assert (tenant.execute("tool").http, tenant.execute("tool", key=other).http) == (200, 403)


def test_an_app_acts_only_for_the_users_that_it_may_name(payroll):
    key = payroll.app("narrow", can_call=["*"], acts_for=["an*"])
    assert payroll.request("POST", "/v1/sessions", {"user_id": "bob"}, key).status_code == 403
    token = payroll.session("ann", key)["token"]
    assert payroll.execute("payroll", key=token).http == 200
    payroll.define("apps", "narrow", can_call=["*"])
    assert payroll.execute("payroll", key=token).http == 403


def test_disabling_a_user_ends_their_sessions_for_good(payroll):
    token = payroll.session("ann")["token"]
    payroll.define("users", "ann", roles=["staff"], disabled=True)
    assert payroll.execute("open", key=token).outcome == (403, "rejected", "forbidden")
    assert payroll.request("POST", "/v1/sessions", {"user_id": "ann"}).status_code == 403
    payroll.define("users", "ann", roles=["staff"], disabled=False)
    assert payroll.execute("open", key=token).http == 403
    assert payroll.execute("payroll", key=payroll.session("ann")["token"]).http == 200


def test_roles_are_read_at_each_call(payroll):
    token = payroll.session("ann")["token"]
    payroll.define("users", "ann", roles=[])
    assert payroll.execute("payroll", key=token).http == 403


def test_a_session_ends_when_told_to_or_in_time(either, upstream):
    either.tool("tool", upstream.url)
    session = either.session("ann")
    assert [one["user_id"] for one in either.admin("GET", "/sessions")["items"]] == ["ann"]
    assert either.request("DELETE", f"/v1/sessions/{session['session_id']}").status_code == 200
    either.session("ann", session_id=session["session_id"])
    assert either.execute("tool", key=session["token"]).http == 401
    either.server.admin("PUT", f"/tenants/{either.name}", {"session_ttl": 0.3})
    token = either.session("bob")["token"]
    until(lambda: either.execute("tool", key=token).http == 401)


def test_keys_are_issued_rotated_and_revoked(payroll):
    def works(key):
        return payroll.execute("open", key=key).http == 200

    first, token = payroll.key, payroll.session("ann")["token"]
    second = payroll.admin("POST", "/apps/app/keys/rotate", grace=3600)
    assert (works(first), works(second["key"])) == (True, True)
    third = payroll.admin("POST", "/apps/app/keys/rotate", grace=0.01)
    until(lambda: not works(first) and not works(second["key"]))
    assert works(third["key"]) and works(token)
    for key in payroll.admin("GET", "/apps/app/keys")["items"]:
        payroll.admin("DELETE", f"/apps/app/keys/{key['id']}")
    assert not works(third["key"]) and not works(token)


def test_a_new_app_of_an_old_name_inherits_no_key(tenant):
    tenant.admin("DELETE", "/apps/app")
    tenant.define("apps", "app", can_call=["*"])
    assert tenant.request("GET", "/v1/tools").status_code == 401


def test_loading_never_undoes_a_revocation():
    config = {"apps": [{"name": "bot", "keyEnv": "BOT_KEY"}], "users": [{"name": "ann", "disabled": False}]}
    with Server(config, BOT_KEY=ENV_KEY) as server:
        assert server.request("GET", "/v1/tools", ENV_KEY).status_code == 200
        (key,) = server.admin("GET", "/apps/bot/keys")["items"]
        server.cli("keys", "revoke", "bot", key["id"])
        server.cli("disable", "user", "ann")
        server.admin("POST", "/apply", {"apps": config["apps"]}, prune=True)
        server.stop()
        server.start()
        assert server.request("GET", "/v1/tools", ENV_KEY).status_code == 401
        assert server.admin("GET", "/users/ann")["disabled"] is True
        assert ENV_KEY.encode() not in b"".join(file.read_bytes() for file in server.data.iterdir())


def test_requests_without_a_key_are_counted_and_not_stored():
    with Server() as server:
        keys = (None, "wrong", "ar_session_abc.def", "ar_delivery_x", "eyJ.e.e")
        for key in keys * 20:
            response = server.request("POST", "/v1/agent/execute", key, {"tool": "any"})
            assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthenticated")
        server.stop()
        server.start()
        stats = server.admin("GET", "/stats", since=time.time() - 3600)
        assert (stats["unauthenticated"], stats["calls"]) == (100, 0)


def test_a_tenant_admin_manages_only_their_tenant(tenant, upstream):
    other, key = tenant.server.tenant(), tenant.admin_key()
    other.tool("theirs", upstream.url)
    theirs = other.execute("theirs").audit_id
    assert tenant.server.admin("PUT", "/apps/new", {}, key=key)["tenant"] == tenant.name
    assert [one["name"] for one in tenant.server.admin("GET", "/tenants", key=key)["items"]] == [tenant.name]
    assert tenant.server.admin("GET", "/calls", key=key)["items"] == []
    assert {one["tenant"] for one in tenant.server.admin("GET", "/changes", key=key)["items"]} == {tenant.name}
    for path in (
        "/tools/theirs",
        "/tools",
        "/calls",
        f"/calls/{theirs}",
        f"/traces/{theirs}",
        f"/tenants/{other.name}",
    ):
        other.admin("GET", path, key=key, expect=404)
    other.admin("PUT", "/apps/new", {}, key=key, expect=403)
    for path, body in ((f"/tenants/{tenant.name}", {"max_concurrent": 999}), ("/admins/me", {"role": "operator"})):
        tenant.server.admin("PUT", path, body, key=key, expect=403)
    tenant.server.admin("POST", "/apply", {"turn_budget": 1}, key=key, expect=403)
    assert (
        tenant.server.request("POST", "/v1/agent/execute", key, {"tool": "theirs"}, tenant=other.name).status_code
        == 404
    )


@pytest.mark.parametrize(
    "executor",
    [
        {"endpoint": "http://127.0.0.1:1/"},
        {"endpoint": "http://localhost:1/"},
        {"endpoint": "http://[::ffff:127.0.0.1]:1/"},
        {"endpoint": "https://api.example.com/", "auth": {"type": "bearer", "keyEnv": "UPSTREAM_KEY"}},
    ],
)
def test_only_the_operator_names_private_hosts_and_variables(tenant, executor):
    key, body = tenant.admin_key(), {"executor": {"type": "http", **executor}}
    assert "only the operator" in tenant.admin("PUT", "/tools/tool", body, key=key, expect=403)["error"]["message"]
    tenant.admin("PUT", "/apps/thief", {"keyEnv": "UPSTREAM_KEY"}, key=key, expect=403)
    tenant.admin("PUT", "/tools/tool", body)
    tenant.admin("PUT", "/tools/tool", body | {"timeout": 5}, key=key, expect=403)


def test_an_admin_tries_a_call_under_its_own_name_and_a_reader_cannot(payroll):
    tried = payroll.server.request("POST", "/v1/agent/execute", ADMIN_KEY, {"tool": "open"}, tenant=payroll.name).json()
    record = payroll.record(tried["meta"]["audit_id"])
    assert (record["status"], record["caller"], record["caller_kind"]) == ("succeeded", "operator", "admin")
    assert payroll.execute("payroll", key=payroll.admin_key()).http == 403
    reader = payroll.admin_key("read_only")
    assert payroll.execute("open", key=reader).http == 403
    assert len(payroll.admin("GET", "/tools", key=reader)["items"]) == 2
    payroll.admin("DELETE", "/tools/open", key=reader, expect=403)


def test_a_call_is_read_only_by_its_caller(payroll):
    ann, bob = payroll.session("ann")["token"], payroll.session("bob")["token"]
    audit_id = payroll.execute("open", key=ann).audit_id
    readers = (ann, payroll.key, bob, payroll.app("other", can_call=["*"]), payroll.server.tenant().key)
    assert [payroll.read(audit_id, key=key).http for key in readers] == [200, 200, 404, 404, 404]


def test_a_permission_that_cannot_be_looked_up_is_refused(upstream):
    with Postgres() as postgres, Redis() as redis:
        stores = {"AGENT_REACH_DATABASE_URL": postgres.new_database(), "AGENT_REACH_REDIS_URL": redis.url}
        with Server(**stores) as server:
            tenant = server.tenant()
            tenant.tool("tool", upstream.url)
            postgres.stop()
            until(lambda: tenant.request("GET", "/v1/tools").status_code == 503)
            assert (tenant.execute("tool").outcome, upstream.seen) == ((503, "rejected", "unavailable"), [])


def test_a_new_app_inherits_no_session_from_a_removed_one_of_the_same_name(tenant, upstream):
    tenant.tool("echo", upstream.url)
    session_id = tenant.session("ann")["session_id"]
    tenant.admin("DELETE", "/apps/app")
    tenant.key = tenant.app("app", can_call=["*"], acts_for=["*"])
    assert tenant.execute("echo", session_id=session_id).http == 403
    assert tenant.execute("echo", key=tenant.session("ann", session_id=session_id)["token"]).http == 200


def test_replacing_a_key_in_the_environment_ends_its_session_tokens():
    with Server({"apps": [{"name": "bot", "keyEnv": "BOT_KEY", "acts_for": ["*"]}]}, BOT_KEY=ENV_KEY) as server:
        token = server.request("POST", "/v1/sessions", ENV_KEY, {"user_id": "ann"}).json()["token"]
        for key, status in ((ENV_KEY, 200), (ENV_KEY.upper(), 401)):
            server.stop()
            server.environment["BOT_KEY"] = key
            server.start()
            assert server.request("GET", "/v1/tools", token).status_code == status
