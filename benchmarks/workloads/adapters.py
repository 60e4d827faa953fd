"""SQL, Redis, gRPC and XML-RPC tools, with results of 1 and of 1,000 items"""

import sqlite3
from contextlib import ExitStack, closing

import redis

from benchmarks.gateways import KEY
from benchmarks.rig import GATEWAY_CORE, OTHER_CORE, ROUNDS, SECONDS, Peer, load, median, rest, table
from tests.harness.programs import Postgres, Redis
from tests.harness.server import Server

SIZES = (1, 1000)
QUERY = """
    WITH RECURSIVE n(id) AS (SELECT 0 UNION ALL SELECT id + 1 FROM n WHERE id + 1 < :count)
    SELECT id, 'owner-' || id AS owner FROM n"""


def run():
    with ExitStack() as stack:
        postgres, cache = stack.enter_context(Postgres()), stack.enter_context(Redis())
        grpc, xmlrpc = (
            stack.enter_context(Peer("rpc_servers", kind, prefix=OTHER_CORE)) for kind in ("grpc", "xmlrpc")
        )
        with closing(sqlite3.connect(file := cache.folder / "empty.db")) as connection:
            connection.execute("CREATE TABLE empty (id)")
        with redis.Redis(port=cache.port) as client:
            client.rpush("app:owners", *(f"owner-{number}" for number in range(max(SIZES))))
        executors = {
            "SQLite": {"type": "sql", "file": str(file), "query": QUERY},
            "PostgreSQL": {"type": "sql", "url": postgres.new_database(), "query": QUERY},
            "Redis": {"type": "redis", "url": cache.url, "commands": ["LRANGE"], "prefix": "app:"},
            "gRPC": {"type": "grpc", "url": f"grpc://127.0.0.1:{grpc.port}", "method": "shop.v1.Orders/Place"},
            "XML-RPC": {"type": "xmlrpc", "endpoint": f"{xmlrpc.url}/RPC2", "method": "documents", "params": ["count"]},
        }
        config = {
            "apps": [{"name": "bench", "keyEnv": "BENCH_KEY", "can_call": ["*"]}],
            "tools": [{"name": name, "executor": executor, "idempotent": True} for name, executor in executors.items()],
        }
        server = stack.enter_context(Server(config, prefix=GATEWAY_CORE, BENCH_KEY=KEY))
        rows = []
        for name in executors:
            rows.append([name])
            for size in SIZES:
                arguments = {"Redis": {"args": ["owners", 0, size - 1]}, "gRPC": {"parts": size}}.get(
                    name, {"count": size}
                )
                shot = rest(server.url, KEY, name, arguments, expect=f'"owner-{size - 1}"')
                load(shot, server, 8, 1)
                figures = median([load(shot, server, 8, min(SECONDS, 2)) for _ in range(ROUNDS)])
                rows[-1] += [figures.rate, figures.cpu_ms]
        table(["Adapter", "Calls/s, 1 item", "CPU ms", "Calls/s, 1,000 items", "CPU ms"], rows)
