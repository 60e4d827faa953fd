"""sandboxed Python tools: warm, fresh, and beside a tenant that spins"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.gateways import KEY, agent_reach
from benchmarks.rig import (
    CITY,
    GATEWAY_CORE,
    ROUNDS,
    WEATHER,
    Nginx,
    load,
    median,
    rest,
    side_by_side,
    table,
)
from tests.harness.programs import require, until

SOURCE = f"""
import time

def weather(city):
    return {json.dumps(WEATHER)}

def spin(number):
    until = time.monotonic() + 60
    while time.monotonic() < until:
        pass
"""
SPINNERS = 4


def bare_start_ms():
    """`python -c pass`, on the gateway's core."""
    timer = (
        "import subprocess, sys, time\n"
        "for _ in range(40):\n"
        "    began = time.perf_counter()\n"
        "    subprocess.run([sys.executable, '-c', 'pass'])\n"
        "    print((time.perf_counter() - began) * 1000)"
    )
    return statistics.median(map(float, subprocess.check_output([*GATEWAY_CORE, sys.executable, "-c", timer]).split()))


def while_spinning(tenant, measure):
    calls = [tenant.execute("spin", {"number": time.time()}, wait=0).audit_id for _ in range(SPINNERS)]
    time.sleep(1)
    figures = measure()
    for audit_id in calls:
        assert tenant.read(audit_id).status == "running"
        tenant.request("POST", f"/v1/calls/{audit_id}/cancel")
    until(lambda: all(tenant.read(audit_id).status != "running" for audit_id in calls))
    return figures


def run():
    require("bwrap", "bubblewrap")
    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "tools.py")
        file.write_text(SOURCE)
        upstream = stack.enter_context(Nginx())
        server = stack.enter_context(agent_reach(upstream.url))
        executor = {"type": "python", "file": str(file), "function": "weather"}
        tools = {
            "warm": {"idempotent": True},
            "warm_write": {},
            "fresh": {"idempotent": True, "risk": "high", "sandbox": {"backend": "bubblewrap"}},
        }
        for name, fields in tools.items():
            server.admin("PUT", f"/tools/{name}", {"parameters": CITY, "executor": executor, **fields})
        neighbour = server.tenant()
        neighbour.define("tools", "spin", executor=executor | {"function": "spin"}, timeout=60, idempotent=True)
        shots = {name: rest(server.url, KEY, name, {"city": "Hangzhou"}) for name in ("weather_0", "order", *tools)}

        for name in ("warm", "warm_write"):  # The first calls wait for the probe, and for their workers to start.
            load(shots[name], server, seconds=5)
        busy = side_by_side({name: (shot, server) for name, shot in shots.items() if name != "fresh"})
        pairs = {"Idempotent": ("warm", "weather_0"), "Not idempotent": ("warm_write", "order")}
        table(
            ["Warm Python tool", "Calls/s", "HTTP tool, calls/s", "Ratio (at least 0.5)"],
            [[name, busy[a].rate, busy[b].rate, busy[a].rate / busy[b].rate] for name, (a, b) in pairs.items()],
        )

        # No CPU time is reported below, so the idle upstream stands in for a server whose children come, go and spin.
        fresh, bare = (
            side_by_side({"fresh": (shots["fresh"], upstream)}, connections=1)["fresh"].p50_ms,
            bare_start_ms(),
        )
        table(
            ["Fresh bubblewrap call, p50 ms", "Bare interpreter, ms", "Ratio (at most 3)"],
            [[fresh, bare, fresh / bare]],
        )

        def measure():
            return load(shots["warm"], upstream)

        rounds = [(measure(), while_spinning(neighbour, measure)) for _ in range(ROUNDS)]
        quiet, noisy = (median(runs).p99_ms for runs in zip(*rounds, strict=True))
        table(
            ["Warm p99 ms, quiet", f"With {SPINNERS} calls of another tenant spinning", "Ratio (at most 2)"],
            [[quiet, noisy, noisy / quiet]],
        )
