"""Redis Cluster, Sentinel and TLS, each with real servers."""

import os
import shutil
import subprocess

import pytest
from redis import Redis as RedisClient

from tests.cluster.nodes import kill, nodes, readiness, refusal, through, together, variables
from tests.harness.agents import ManualAgent
from tests.harness.programs import Postgres, Redis, free_port, require, until
from tests.harness.server import Server


def round_trip(sender, receiver, upstream):
    """A tool call, and a message that goes in at one node and comes out at another."""
    sender.tool("order", upstream.url, "POST")
    called = sender.execute("order", headers={"Idempotency-Key": str(len(upstream.seen))})
    agent = ManualAgent(sender)
    sent = sender.send(1, abilities=["work"], wait=0)
    agent.tenant = receiver
    until(lambda: receiver.request("GET", "/v1/tools", key=agent.key).status_code == 200)
    agent.ack(*agent.collect(), output=2)
    assert sender.read(sent.audit_id, wait=10).output == 2
    assert receiver.record(called.audit_id)["status"] == "succeeded"


def move_slot(clients, tenant):
    """To another primary. Half way, when its keys are in two places, the tenant's calls are refused."""
    slot = clients[0].cluster("keyslot", f"{{{tenant.name}}}")
    source, target, _ = sorted(clients, key=lambda client: -client.cluster("countkeysinslot", slot))
    old, new = (client.execute_command("CLUSTER", "MYID") for client in (source, target))
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", old)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", new)
    keys = source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1000)
    source.migrate("127.0.0.1", target.get_connection_kwargs()["port"], keys, 0, 5000)
    assert tenant.execute("order").outcome == (503, "rejected", "unavailable")
    for client in (target, source):
        client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", new)
    until(lambda: tenant.execute("order").status == "succeeded")


def test_a_redis_cluster_shards_by_tenant_and_outlives_a_primary(postgres, upstream):
    primaries = [Redis("--cluster-enabled", "yes", "--cluster-port", str(free_port())) for _ in range(3)]
    with together(primaries):
        addresses = [f"127.0.0.1:{one.port}" for one in primaries]
        create = [require("redis-cli", "redis-tools"), "--cluster", "create", *addresses, "--cluster-yes"]
        subprocess.run(create, check=True, capture_output=True)
        clients = [RedisClient(port=one.port) for one in primaries]
        until(lambda: all(client.cluster("info")["cluster_state"] == "ok" for client in clients))
        with nodes(2, **variables(postgres.new_database(), primaries[0].url)) as (a, b):
            waiting = []
            while not all(client.keys("reach:{t*}:record:once/*") for client in clients):
                tenant = a.tenant()
                round_trip(tenant, through(b, tenant), upstream)
                tenant.define("agents", "a.b.late.v1", abilities=["later"])
                waiting.append((tenant, tenant.send(1, abilities=["later"], wait=0)))

            move_slot(clients, waiting[0][0])
            kill(primaries[1])
            until(lambda: "Redis" in (readiness(a) or ""))
            primaries[1].start()
            until(lambda: readiness(a) is None and readiness(b) is None, 30)
            for tenant, sent in waiting:
                until(lambda tenant=tenant, sent=sent: tenant.read(sent.audit_id).status == "queued")
                agent = ManualAgent(through(b, tenant), "a.b.late.v1", "later")
                assert [one["audit_id"] for one in agent.collect()] == [sent.audit_id]


class Sentinel(Redis):
    def __init__(self, primary_port, *options):
        super().__init__(*options)
        lines = [f"monitor main 127.0.0.1 {primary_port} 1", "down-after-milliseconds main 500", "auth-pass main pw"]
        (self.folder / "sentinel.conf").write_text("".join(f"sentinel {line}\n" for line in lines))

    def command(self):
        program = require("redis-server", "redis-server")
        return [program, "sentinel.conf", "--sentinel", "--bind", "127.0.0.1", "--port", str(self.port), *self.options]


def test_a_node_follows_a_sentinel_failover(postgres, upstream):
    guarded = ("--requirepass", "pw", "--masterauth", "pw", "--repl-diskless-sync-delay", "0")
    with Redis(*guarded) as primary, Redis(*guarded, "--replicaof", "127.0.0.1", str(primary.port)):
        client = RedisClient(port=primary.port, password="pw")
        until(lambda: client.info("replication").get("slave0", {}).get("state") == "online")
        with Sentinel(primary.port) as sentinel, Redis() as absent:
            absent.stop()
            url = f"redis+sentinel://:pw@127.0.0.1:{absent.port},127.0.0.1:{sentinel.port}/main/2"
            with Server(**variables(postgres.new_database(), url)) as server:
                tenant = server.tenant()
                tenant.define("agents", "a.b.late.v1", abilities=["later"])
                sent = tenant.send(1, abilities=["later"], wait=0)
                client.set("marker", 1)
                assert client.wait(1, 10_000) == 1
                kill(primary)
                until(lambda: readiness(server) is not None)
                until(lambda: readiness(server) is None, 60)
                agent = ManualAgent(tenant, "a.b.late.v1", "later")
                assert [one["audit_id"] for one in agent.collect()] == [sent.audit_id]
                round_trip(tenant, tenant, upstream)


@pytest.fixture
def certificate(tmp_path):
    paths = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-out", paths[0], "-keyout", paths[1])
    subprocess.run([require("openssl", "openssl"), *request.split(), *names], check=True, capture_output=True)
    return [str(path) for path in paths]


def test_tls_works_through_sentinel_and_to_postgres_and_checks_the_certificate(certificate, upstream, tmp_path):
    (cert, key), port, sentinel_port = certificate, free_port(), free_port()
    tls = ("--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert, "--tls-replication", "yes")
    postgres = Postgres()
    for source, name in ((cert, "server.crt"), (key, "server.key")):
        shutil.chown(shutil.copy(source, postgres.folder / "data" / name), postgres.user or os.geteuid())
    (postgres.folder / "data" / "postgresql.auto.conf").write_text("ssl = on\n")
    with (
        postgres,
        Redis("--requirepass", "pw", "--tls-port", str(port), *tls),
        Sentinel(port, "--requirepass", "other", "--tls-port", str(sentinel_port), *tls),
    ):
        own = f"ssl_certfile={cert}&ssl_keyfile={key}"
        direct = f"rediss://:pw@127.0.0.1:{port}?{own}"
        said = refusal("serve", "--port", 0, "--data", tmp_path, AGENT_REACH_REDIS_URL=direct)
        assert "certificate verify failed" in said
        watched = f"rediss+sentinel://:pw@127.0.0.1:{sentinel_port}/main?sentinel_password=other&{own}"
        database = f"{postgres.new_database()}?sslmode=verify-full&sslrootcert={cert}"
        for url in (direct, watched):
            with Server(**variables(database, f"{url}&ssl_ca_certs={cert}")) as server:
                tenant = server.tenant()
                round_trip(tenant, tenant, upstream)
