"""SIGTERM drains, and `--workers` runs several nodes behind one port."""

import asyncio
import signal

import psutil

from agent_reach import Client
from tests.cluster.nodes import nodes, readiness, refusal, variables
from tests.cluster.relay import Relay
from tests.harness.agents import agent_of
from tests.harness.programs import listens, until
from tests.harness.server import SECRET_KEY, Server


async def test_sigterm_lets_running_calls_and_messages_end(stores, upstream):
    with Server(AGENT_REACH_DRAIN_DELAY="0.5", **stores) as server:
        tenant, started, released = server.tenant(), asyncio.Event(), asyncio.Event()
        tenant.tool("order", upstream.url + "/hold", "POST")

        async def work(payload):
            started.set()
            await released.wait()
            return payload

        async with (
            agent_of(tenant, "a.b.c.v1", ["work"], work),
            Client(server.url, key=tenant.key) as socket,
            Client(server.url, key=tenant.key, websocket=False) as http,
        ):
            detached = await socket.call("order", wait=0)
            answers = asyncio.gather(socket.call("order"), http.call("order"), socket.send(1, abilities=["work"]))
            await asyncio.gather(started.wait(), asyncio.to_thread(upstream.wait_for, 3))
            server.process.send_signal(signal.SIGTERM)
            until(lambda: readiness(server) == "The server is stopping.")
            await asyncio.to_thread(until, lambda: not listens(server.port))
            released.set()
            upstream.release()
            assert [result.status for result in await answers] == ["succeeded"] * 3
        assert await asyncio.to_thread(server.process.wait, 30) == 0
        server.start()
        assert tenant.read(detached.audit_id).status == "succeeded"


async def test_a_node_leaves_a_cluster_under_load_without_one_failed_call(shared, upstream):
    with nodes(2, **shared) as (a, b), Relay(a.port, b.port) as front:
        tenant, results = a.tenant(), []
        tenant.tool("order", upstream.url + "/slow/0.01", "POST")
        until(lambda: b.request("POST", "/v1/agent/execute", tenant.key, {"tool": "order"}).status_code == 200)

        async def keep_calling():
            while a.process.poll() is None:
                results.append(await client.call("order"))
                if len(results) == 20:
                    a.process.send_signal(signal.SIGTERM)

        async with Client(front.url, key=tenant.key) as client:
            await asyncio.gather(*(keep_calling() for _ in range(4)))
        assert {result.status for result in results} == {"succeeded"}


def workers_of(server):
    return [one for one in psutil.Process(server.process.pid).children() if "spawn_main" in " ".join(one.cmdline())]


async def test_workers_share_a_port_are_replaced_and_end_with_their_parent(shared, upstream):
    with Server(arguments=["--workers", "2"], **shared) as server:
        until(lambda: "is ready at" in server.log, 60)
        tenant, first = server.tenant(), workers_of(server)
        tenant.tool("read", upstream.url)
        first[0].kill()
        until(lambda: "Starting another" in server.log)
        clients = [Client(server.url, key=tenant.key) for _ in range(24)]
        assert {result.status for result in await asyncio.gather(*(one.call("read") for one in clients))} == {
            "succeeded"
        }
        workers = workers_of(server)
        assert len(workers) == 2 and first[0] not in workers
        for worker in workers:
            assert any(one.laddr.port == server.port and one.raddr for one in worker.net_connections())
        await asyncio.gather(*(one.close() for one in clients))
        server.stop()
        assert server.process.returncode == 0 and not any(worker.is_running() for worker in workers)

        server.start()
        workers = workers_of(server)
        server.crash()
        until(lambda: not listens(server.port), 30)
        until(lambda: all(not one.is_running() or one.status() == "zombie" for one in workers), 30)


def test_workers_need_a_cluster_and_say_why_they_cannot_start(tmp_path, shared):
    serve = ("serve", "--workers", 2, "--port", 0, "--data", tmp_path)
    assert "needs AGENT_REACH_DATABASE_URL and AGENT_REACH_REDIS_URL" in refusal(*serve)
    assert refusal(*serve, **shared).count("need the same AGENT_REACH_SECRET_KEY") == 1


def test_two_servers_cannot_share_stores_that_are_for_one(postgres):
    alone = variables(postgres.new_database(), "")
    with Server() as embedded, Server(**alone):
        assert "Another server is using the data folder" in refusal("serve", "--port", 0, "--data", embedded.data)
        said = refusal("serve", "--port", 0, "--data", embedded.data, AGENT_REACH_SECRET_KEY=SECRET_KEY, **alone)
        assert "Another server is using this database" in said
