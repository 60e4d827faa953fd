import base64
import json

import pytest

from tests.adapters.systems import GrpcShop, shop_descriptors
from tests.harness.programs import until
from tests.harness.server import UPSTREAM_KEY

ORDER = {
    "order_id": str(2**63 - 1),
    "note": "茶",
    "receipt": "AP8=",
    "state": "PAID",
    "placed_at": "2024-02-12T09:30:00Z",
    "counts": {"tea": 2},
    "parts": [{"order_id": "1", "note": "", "receipt": "", "state": "STATE_UNSPECIFIED", "counts": {}, "parts": []}],
    "person": "ann",
}


@pytest.fixture
def descriptor_set(tmp_path):
    (tmp_path / "shop.binpb").write_bytes(shop_descriptors())
    return str(tmp_path / "shop.binpb")


def define(tenant, shop, method, executor=None, **fields):
    executor = {"type": "grpc", "url": shop.url, "method": f"shop.v1.Orders/{method}", **(executor or {})}
    tenant.define("tools", method, executor=executor, **fields)


def listed(tenant):
    return {tool["name"]: tool for tool in tenant.request("GET", "/v1/tools").json()["tools"]}


def test_a_method_is_called_through_reflection(tenant, shop):
    define(tenant, shop, "Echo")
    assert tenant.execute("Echo", ORDER).output == ORDER
    assert tenant.execute("Echo", {"order": 1}).outcome == (422, "rejected", "invalid_arguments")
    define(tenant, shop, "Ecko")
    assert "Did you mean 'shop.v1.Orders/Echo'" in tenant.execute("Ecko").message


@pytest.mark.parametrize("reflects", [True, False])
def test_a_source_offers_every_method_that_takes_one_request(tenant, descriptor_set, reflects):
    with GrpcShop(reflects) as shop:
        tenant.define("sources", "shop", type="grpc", url=shop.url, descriptor_set=None if reflects else descriptor_set)
        tools = listed(tenant)
        assert tools.keys() == {f"shop.Orders.{name}" for name in ("Echo", "Place", "Watch", "WhoAmI", "Double")}
        assert tenant.execute("shop.Orders.Echo", ORDER).output == ORDER
        assert tenant.execute("shop.Orders.Double", {"value": 21}).output == 42
        assert "PAID" in tenant.execute("shop.Orders.Echo", {"parts": [{"state": "LOST"}]}).message
        assert tenant.execute("shop.Orders.Echo", {"person": "a", "company": "b"}).code == "invalid_arguments"
        assert [tenant.admin("GET", f"/tools/shop.Orders.{name}")["idempotent"] for name in ("Echo", "Place")] == [
            True,
            False,
        ]
    if not reflects:
        assert tools["shop.Orders.Echo"]["description"] == "Gives an order back as it came."
        assert tools["shop.Orders.Echo"]["parameters"]["properties"]["order_id"]["description"] == "The order's number."


def test_a_descriptor_set_gives_a_tool_its_schema_and_checks_its_method(tenant, descriptor_set):
    with GrpcShop(reflects=False) as shop:
        define(tenant, shop, "Place", {"descriptor_set": descriptor_set})
        assert listed(tenant)["Place"]["parameters"]["properties"]["size"] == {"type": "integer"}
        assert tenant.execute("Place", {"size": 2}).output["note"] == "xx"
        for method, file, cause in (("Import", descriptor_set, "stream"), ("Echo", __file__, "protoc")):
            executor = {"type": "grpc", "url": shop.url, "method": f"shop.v1.Orders/{method}", "descriptor_set": file}
            assert cause in json.dumps(tenant.admin("PUT", "/tools/bad", {"executor": executor}, expect=422))
        refusal = tenant.admin("PUT", "/sources/shop", {"type": "grpc", "url": shop.url}, expect=422)
        assert "no reflection" in json.dumps(refusal)


def test_streams_and_messages_are_bounded(tenant, shop):
    define(tenant, shop, "Watch", {"max_messages": 3}, max_output_bytes=2000)
    define(tenant, shop, "Place", max_output_bytes=2000)
    for count, truncated in ((3, False), (10**9, True)):
        output = tenant.execute("Watch", {"count": count}).output
        assert ([one["order_id"] for one in output["messages"]], output["truncated"]) == (["0", "1", "2"], truncated)
    until(lambda: len(shop.ended) == 2)
    assert tenant.execute("Watch", {"count": 3, "size": 900}).outcome == (502, "failed", "output_too_large")
    assert tenant.execute("Place", {"size": 10**7}).outcome == (502, "failed", "output_too_large")


def test_an_answer_is_a_failure_and_silence_is_unknown(tenant, shop):
    define(tenant, shop, "Place")
    refused = tenant.execute("Place", {"status": "NOT_FOUND"})
    assert refused.outcome == (502, "failed", "upstream_error") and "NOT_FOUND" in refused.message
    define(tenant, shop, "Place", timeout=1.5)
    assert tenant.execute("Place", {"hold": True}).outcome == (504, "unknown", "timeout")
    until(lambda: len(shop.ended) == 2)

    define(tenant, shop, "Place")
    audit_id = tenant.execute("Place", {"hold": True, "count": 1}, wait=0).audit_id
    until(lambda: len(shop.wishes) == 3)
    shop.stop()
    assert (tenant.read(audit_id, 20).status, len(shop.wishes)) == ("unknown", 3)
    until(lambda: "Nothing was sent" in tenant.execute("Place", {"count": 2}).message)
    with shop:
        assert tenant.execute("Place").status == "succeeded"


def test_credentials_travel_over_mutual_tls_on_each_tenants_own_connection(embedded_server, localhost_pem):
    files = {"tls": dict.fromkeys(("ca_file", "cert_file", "key_file"), str(localhost_pem))}
    with GrpcShop(pem=localhost_pem) as shop:
        for tenant in (embedded_server.tenant(), embedded_server.tenant()):
            define(tenant, shop, "WhoAmI", files | {"auth": {"type": "bearer", "keyEnv": "UPSTREAM_KEY"}})
            output = tenant.execute("WhoAmI").output
            assert shop.token == f"Bearer {UPSTREAM_KEY}"
            assert output["note"].strip("*") == base64.b64decode(output["receipt"]).decode().strip("*") == "Bearer "
        assert len(set(shop.peers)) == 2
        define(tenant, shop, "WhoAmI", files | {"url": shop.url.replace("localhost", "127.0.0.1")})
        assert tenant.execute("WhoAmI").outcome == (502, "failed", "upstream_error")


def test_only_the_operator_names_a_private_server(tenant, shop):
    tenant.admin("PUT", "/sources/shop", {"type": "grpc", "url": shop.url}, key=tenant.admin_key(), expect=403)


def test_a_running_call_can_be_cancelled_after_its_twin_was_interrupted(tenant, shop):
    define(tenant, shop, "Place")
    twins = [tenant.execute("Place", {"hold": True}, wait=0).audit_id for _ in range(2)]
    until(lambda: len(shop.wishes) == 2)
    for audit_id in twins:
        assert tenant.request("POST", f"/v1/calls/{audit_id}/cancel").status_code < 500
        answer = tenant.read(audit_id, 20)
        assert (answer.status, answer.code) == ("cancelled", "interrupted")
    until(lambda: len(shop.ended) == 2)
