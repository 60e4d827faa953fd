"""Agent-Reach, taskiq and NATS JetStream, set up alike for round trips of a 200-byte echo."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from benchmarks.gateways import KEY
from benchmarks.peers.echo import agent_key
from benchmarks.rig import ROOT, ROUNDS, SECONDS, Figures, cpu_seconds, median
from tests.harness.programs import Program, Redis, require
from tests.harness.server import Server, clean_environment


class Nats(Program):
    def command(self):
        return [
            require("nats-server", "nats-server"),
            "-a",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-js",
            "-sd",
            self.folder,
        ]


class End:
    """A worker or a caller process."""

    def __init__(self, *arguments, **environment):
        command = [sys.executable, "-m", "benchmarks.peers.echo", *map(str, arguments)]
        variables = clean_environment(BENCH_KEY=KEY, **environment)
        self.process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self):
        assert self.process.stdout.readline() == "ready\n"
        return self

    def __exit__(self, *exception):
        self.process.communicate()


class System:
    def __init__(self, servers, workers, caller):
        self.servers, self.workers, self.caller = servers, workers, caller

    def measure(self, in_flight, seconds):
        """CPU time is summed over every process."""
        everyone = (*self.servers, *self.workers, self.caller)
        before = cpu_seconds(*everyone)
        print(in_flight, seconds, file=self.caller.process.stdin, flush=True)
        got = json.loads(self.caller.process.stdout.readline())
        cpu_ms = (cpu_seconds(*everyone) - before) * 1000 / got["count"]
        return Figures(got["count"] / got["seconds"], cpu_ms, got["p50"] * 1000, got["p99"] * 1000)


@contextmanager
def system(name, url, servers, *, agents=2, callers=1, capacity=64, **environment):
    with ExitStack() as stack:
        halves = [(0, agents // 2), (agents // 2, agents - agents // 2)]
        workers = [stack.enter_context(End("worker", name, url, *half, capacity)) for half in halves]
        yield System(servers, workers, stack.enter_context(End("caller", name, url, callers, **environment)))


@contextmanager
def agent_reach(*, agents=2, redis=False, database=None, **shape):
    definitions = [
        {"name": f"bench.echo.n{n}.v1", "keyEnv": f"KEY_{n}", "abilities": ["echo", "echo_once"]} for n in range(agents)
    ]
    definitions.append({"name": "bench.absent.n0.v1", "abilities": ["unserved"]})
    config = {"apps": [{"name": "bench", "keyEnv": "BENCH_KEY", "can_call": ["*"]}], "agents": definitions}
    with ExitStack() as stack:
        stores = [stack.enter_context(Redis())] if redis else []
        variables = {f"KEY_{n}": agent_key(n) for n in range(agents)} | {
            "AGENT_REACH_REDIS_URL": stores[0].url if redis else None
        }
        variables["AGENT_REACH_DATABASE_URL"] = database and database.new_database()
        server = stack.enter_context(Server(config, BENCH_KEY=KEY, **variables))
        yield stack.enter_context(
            system("reach", server.url, [server, *stores, *filter(None, [database])], agents=agents, **shape)
        )


@contextmanager
def taskiq(sync="everysec", **shape):
    """Syncing once a second is its fastest set-up, and may lose that second. Agent-Reach syncs every commit."""
    with Redis("--appendfsync", sync) as redis, system("taskiq", redis.url, [redis], **shape) as running:
        yield running


@contextmanager
def nats(**shape):
    with Nats() as server, system("nats", f"nats://127.0.0.1:{server.port}", [server], **shape) as running:
        yield running


def side_by_side(systems, in_flight):
    rounds = {name: [] for name in systems}
    for number in range(ROUNDS + 1):
        for name, one in systems.items():
            rounds[name].append(one.measure(in_flight, SECONDS if number else 1))
    return {name: median(runs[1:]) for name, runs in rounds.items()}
