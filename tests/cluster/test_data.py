"""Backup, restore, the move into a cluster, and retention."""

import stat
import time
from contextlib import AsyncExitStack

from agent_reach.model.document import Row
from agent_reach.records.definitions import DefinitionRecords
from agent_reach.records.ledger import Ledger
from agent_reach.records.retention import apply_retention
from agent_reach.settings import Settings
from agent_reach.stores import open_stores
from tests.cluster.nodes import refusal, run, through
from tests.harness.agents import ManualAgent
from tests.harness.server import SECRET_KEY, Server


def in_use(server, upstream):
    """A tenant with a secret, a finished call under a key, a session, and a message that waits for its agent."""
    tenant = server.tenant()
    tenant.admin("PUT", "/secrets/token", {"value": "a-stored-upstream-secret", "origins": [upstream.url]})
    tenant.tool("order", upstream.url, "POST", {"auth": {"type": "bearer", "secret": "token"}})
    tenant.define("agents", "a.b.manual.v1", abilities=["work"])
    token = tenant.session("ann")["token"]
    done = tenant.execute("order", key=token, headers={"Idempotency-Key": "k"})
    return tenant, token, done, tenant.send(1, abilities=["work"], wait=0)


def check_carried_over(tenant, token, done, upstream):
    assert tenant.execute("order", key=token, headers={"Idempotency-Key": "k"}).audit_id == done.audit_id
    assert tenant.execute("order").status == "succeeded"
    assert [seen.headers["authorization"] for seen in upstream.seen] == ["Bearer a-stored-upstream-secret"] * 2


def test_a_backup_of_a_running_server_restores_without_repeating_what_ran_since(tmp_path, upstream):
    file = tmp_path / "backup.zip"
    with Server(AGENT_REACH_SECRET_KEY=None) as server:
        tenant, token, done, waiting = in_use(server, upstream)
        assert "secret.key" in run("backup", file, "--data", server.data)
        assert "exists already" in refusal("backup", file, "--data", server.data)
        assert "Another server" in refusal("restore", file, "--data", server.data)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600

    restored = Server(AGENT_REACH_SECRET_KEY=None)
    assert "may have run after the backup: 1." in run("restore", file, "--data", restored.data)
    assert "holds a database already" in refusal("restore", file, "--data", restored.data)
    with restored:
        tenant = through(restored, tenant)
        check_carried_over(tenant, token, done, upstream)
        assert tenant.read(waiting.audit_id).outcome == (200, "unknown", "restored")
        assert ManualAgent(tenant).collect(wait=0) == []

    resumed = Server(AGENT_REACH_SECRET_KEY=None)
    run("restore", file, "--data", resumed.data, "--resume")
    with resumed:
        assert [one["audit_id"] for one in ManualAgent(through(resumed, tenant)).collect()] == [waiting.audit_id]

    file.write_bytes(file.read_bytes()[:-40])
    assert "was not restored" in refusal("restore", file, "--data", tmp_path / "other")


def test_a_move_carries_everything_into_a_cluster_once(shared, upstream):
    with Server() as server:
        tenant, token, done, waiting = in_use(server, upstream)
        agent = ManualAgent(tenant, "a.b.busy.v1", "busy")
        held = tenant.send(2, abilities=["busy"], wait=0)
        (delivery,) = agent.collect()
        move, keyed = ("move-to-cluster", "--data", server.data), shared | {"AGENT_REACH_SECRET_KEY": SECRET_KEY}
        assert "Another server" in refusal(*move, **keyed)
        server.crash()
        assert "AGENT_REACH_SECRET_KEY" in refusal(*move, **shared)
        assert "calls: 3" in run(*move, **keyed)
        assert "moved into a cluster already" in refusal(*move, **keyed)
        assert "was moved into a cluster" in refusal("serve", "--port", 0, "--data", server.data)

    with Server(**shared) as node:
        agent.tenant = tenant = through(node, tenant)
        check_carried_over(tenant, token, done, upstream)
        assert agent.ack(delivery, output=3)["confirmed"]
        late = ManualAgent(tenant)
        late.ack(*late.collect(), output=4)
        assert [tenant.record(one.audit_id)["output"] for one in (held, waiting)] == [3, 4]


async def test_retention_keeps_each_version_until_its_successor_is_old_too(stores, tmp_path):
    settings, day = Settings(data=tmp_path, database_url=stores.get("AGENT_REACH_DATABASE_URL")), 86400
    ages = [("busy", 50), ("busy", 40), ("busy", 35), ("busy", 5), ("busy", 1), ("quiet", 90)]
    rows = [
        Row("users", "t", name, {}, version=number % 5 + 1, revision=number + 1, changed_at=time.time() - age * day)
        for number, (name, age) in enumerate(ages)
    ]
    async with AsyncExitStack() as stack:
        database, _ = await open_stores(settings, "node", stack)
        records = DefinitionRecords(database)
        for row in rows:
            assert await records.append([row], after=row.revision - 1)
        await apply_retention(Ledger(database), time.time() - 30 * day)
        kept = [(row.name, row.version) for row in await records.history(limit=10)]
    assert kept == [("quiet", 1), ("busy", 5), ("busy", 4), ("busy", 3)]
