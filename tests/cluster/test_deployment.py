"""The Compose file's services, run as processes with its own commands and variables."""

import re
import secrets
from pathlib import Path

import yaml

from tests.cluster.nodes import run
from tests.harness.programs import Program, Redis
from tests.harness.server import COMMAND, Server, clean_environment

ROOT = Path(__file__).parents[2]
COMPOSE = (ROOT / "compose.yaml").read_text()
EXAMPLE = dict(re.findall(r"^(\w+)=(.*)$", (ROOT / ".env.example").read_text(), re.MULTILINE))


def test_every_secret_is_required_and_none_has_a_default():
    assert dict.fromkeys(re.findall(r"\$\{(\w+):\?", COMPOSE), "") == EXAMPLE
    assert set(re.findall(r"\$\{(\w+):-", COMPOSE)) == {"GATEWAY_ADDRESS", "AGENT_REACH_WORKERS"}


class Executor(Program):
    def __init__(self, service):
        super().__init__()
        self.service = service

    def local(self, words):
        return [{"9000": str(self.port), "0.0.0.0": "127.0.0.1"}.get(word, word) for word in words]

    def command(self):
        return [COMMAND, *self.local(self.service["command"])]

    def variables(self):
        return clean_environment(**self.service["environment"])


def test_the_composed_topology_runs_tool_code_in_its_executor(postgres, tmp_path):
    values = {name: "x" + secrets.token_hex(32) for name in EXAMPLE}
    filled = re.sub(r"\$\{(\w+):[?-]([^}]*)\}", lambda found: values.get(found[1], found[2]), COMPOSE)
    services = yaml.safe_load(filled)["services"]
    gateway = services["gateway"]
    assert gateway["depends_on"] == {name: {"condition": "service_healthy"} for name in services if name != "gateway"}

    (tmp_path / "tools.py").write_text("def count(text):\n    return len(text.split())\n")
    tool = {"name": "count", "executor": {"type": "python", "file": str(tmp_path / "tools.py"), "function": "count"}}
    with Redis(*services["redis"]["command"][1:]) as redis, Executor(services["executor"]) as executor:
        assert "ready" in run(*executor.local(services["executor"]["healthcheck"]["test"][2:]))
        environment = {
            name: str(value)
            .replace("redis:6379", f"127.0.0.1:{redis.port}")
            .replace("executor:9000", f"127.0.0.1:{executor.port}")
            for name, value in gateway["environment"].items()
        }
        with Server({"tools": [tool]}, **environment | {"AGENT_REACH_DATABASE_URL": postgres.new_database()}) as server:
            assert "ready" in run("healthcheck", AGENT_REACH_PORT=str(server.port))
            call, key = ("call", "count", '{"text": "one two three"}'), values["AGENT_REACH_ADMIN_KEY"]
            assert "3" in server.cli(*call, AGENT_REACH_ADMIN_KEY=key)
            executor.stop()
            assert "executor" in server.cli(*call, expect=1, AGENT_REACH_ADMIN_KEY=key)
