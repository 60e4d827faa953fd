"""While a store is away or hung, calls get a retryable 503 and `/readyz` says why. All recovers by itself."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from redis import Redis as RedisClient

from tests.cluster.nodes import frozen, kill, readiness, refusal, variables
from tests.harness.agents import ManualAgent
from tests.harness.programs import Postgres, Redis, until
from tests.harness.server import SECRET_KEY, Server


@pytest.fixture(scope="module")
def rig():
    with Postgres() as postgres, Redis() as redis:
        stores = variables(postgres.new_database(), redis.url)
        with Server(AGENT_REACH_MAX_OUTBOX_MB="0.2", **stores) as server:
            yield server, {"PostgreSQL": postgres, "Redis": redis}


@contextmanager
def killed(program):
    kill(program)
    try:
        yield
    finally:
        program.start()


@pytest.mark.parametrize("fault", [killed, frozen])
@pytest.mark.parametrize("store", ["Redis", "PostgreSQL"])
def test_an_outage_gives_503_and_loses_nothing(rig, upstream, store, fault):
    server, programs = rig
    tenant = server.tenant()
    tenant.tool("order", upstream.url, "POST")
    agent = ManualAgent(tenant)
    with ThreadPoolExecutor(1) as threads:
        sender = threads.submit(tenant.send, 1, abilities=["work"], wait=60)
        (delivery,) = agent.collect()
        with fault(programs[store]):
            until(lambda: store in (readiness(server) or ""))
            began, refused = time.monotonic(), [tenant.execute("order", {"n": n}) for n in range(10)]
            assert time.monotonic() - began < 5  # Had each waited for the store, this would take far longer.
            assert {one.outcome for one in refused} == {(503, "rejected", "unavailable")}
            assert all(one.body["error"]["retryable"] and one.response.headers["retry-after"] for one in refused)
            assert server.http.get("/healthz").status_code == 200
        until(lambda: readiness(server) is None)
        assert agent.ack(delivery, output="done")["confirmed"]
        assert sender.result().output == "done"
    assert not upstream.seen
    assert tenant.record(tenant.execute("order").audit_id)["status"] == "succeeded"


def test_the_outbox_is_bounded_while_the_ledger_takes_nothing(rig, upstream):
    server, programs = rig
    tenant, postgres = server.tenant(), programs["PostgreSQL"]
    tenant.tool("read", upstream.answer("/read", 1))

    def sql(statement):
        psql = [postgres.programs / "psql", server.environment["AGENT_REACH_DATABASE_URL"], "-c", statement]
        subprocess.run(psql, check=True, capture_output=True)

    sql("ALTER TABLE calls ADD CONSTRAINT refuse CHECK (false) NOT VALID")
    answers = []
    until(lambda: answers.append(tenant.execute("read", {"text": "x" * 5000})) or answers[-1].http == 503)
    assert "ledger is behind" in readiness(server)
    sql("ALTER TABLE calls DROP CONSTRAINT refuse")
    until(lambda: readiness(server) is None)
    assert {call["audit_id"] for call in tenant.calls(limit=1000)} == {one.audit_id for one in answers[:-1]}
    with RedisClient(port=programs["Redis"].port) as client:
        assert client.xlen(f"reach:{{{tenant.name}}}:outbox") == 0


def test_a_redis_that_is_made_unsafe_stops_the_node_until_it_is_put_right(rig):
    server, programs = rig
    with RedisClient(port=programs["Redis"].port) as client:
        client.config_set("maxmemory-policy", "allkeys-lru")
        until(lambda: "maxmemory-policy" in (readiness(server) or ""))
        client.config_set("maxmemory-policy", "noeviction")
    until(lambda: readiness(server) is None)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (("--appendonly", "no", "--appendfsync", "everysec"), "`appendonly` is no, and must be yes; `appendfsync` is"),
        (("--rename-command", "CONFIG", ""), "refuses CONFIG GET"),
    ],
)
def test_an_unsafe_redis_is_refused_unless_the_loss_is_accepted(tmp_path, options, named):
    with Redis(*options) as redis:
        said = refusal("serve", "--port", 0, "--data", tmp_path, AGENT_REACH_REDIS_URL=redis.url)
        assert named in said and "AGENT_REACH_REDIS_ACCEPT_LOSS" in said
        with Server(AGENT_REACH_REDIS_URL=redis.url, AGENT_REACH_REDIS_ACCEPT_LOSS="true") as server:
            assert readiness(server) is None
            assert "may lose accepted messages" in server.log


def test_a_store_that_cannot_be_used_at_the_start_is_named_without_its_password(tmp_path, redis):
    def said(**environment):
        return refusal("serve", "--port", 0, "--data", tmp_path, AGENT_REACH_SECRET_KEY=SECRET_KEY, **environment)

    redis.stop()
    place = f"me:hunter2@127.0.0.1:{redis.port}"
    answers = {
        "Redis is unavailable": said(AGENT_REACH_REDIS_URL=f"redis://{place}"),
        "PostgreSQL is unavailable": said(AGENT_REACH_DATABASE_URL=f"postgresql://{place}/x"),
        "must have the form": said(AGENT_REACH_REDIS_URL=f"redis+sentinel://{place}"),
    }
    for expected, answer in answers.items():
        assert expected in answer and "hunter2" not in answer
