import json
import os
import tomllib
from pathlib import Path

import pytest

from agent_reach.adapters.endpoints import Endpoint, allowed_addresses
from agent_reach.model.errors import ReachError
from tests.harness.programs import Program, free_port, require
from tests.harness.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "adapter"


class Memcached(Program):
    def command(self):
        return [require("memcached", "memcached"), "-l", "127.0.0.1", "-p", str(self.port), "-u", "nobody"]


def test_another_packages_adapter_is_found_by_its_entry_point(tmp_path):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    (info := tmp_path / "example-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{a} = {b}\n" for a, b in points.items()))
    path = os.pathsep.join(map(str, (tmp_path, EXAMPLE)))
    with Memcached() as cache, Server(PYTHONPATH=path, PYTHONDONTWRITEBYTECODE="1") as server:
        config = tmp_path / "agent-reach.yaml"
        config.write_text((EXAMPLE / "agent-reach.yaml").read_text().replace("11211", str(cache.port)))
        server.cli("apply", config)
        assert str(cache.process.pid) in server.cli("call", "cache_stats", '{"names": ["pid"]}')
        tenant = server.tenant()
        body = {"executor": {"type": "memcached_stats", "url": f"memcached://127.0.0.1:{cache.port}"}}
        tenant.admin("PUT", "/tools/stats", body, key=tenant.admin_key(), expect=403)
        tenant.admin("PUT", "/tools/stats", body | {"max_output_bytes": 100})
        assert tenant.execute("stats").code == "output_too_large"


def test_a_missing_extra_is_named(tmp_path):
    for module in ("asyncpg", "hiredis", "grpc"):
        (tmp_path / f"{module}.py").write_text("raise ImportError")
    with Server(PYTHONPATH=str(tmp_path)) as server:
        tenant, place = server.tenant(), f"127.0.0.1:{free_port()}"
        for extra, executor in (
            ("cluster", {"type": "sql", "url": f"postgresql://u@{place}/d", "query": "SELECT 1"}),
            ("cluster", {"type": "redis", "url": f"redis://{place}", "commands": ["GET"], "prefix": ""}),
            ("grpc", {"type": "grpc", "url": f"grpc://{place}", "method": "a.B/C"}),
        ):
            answer = server.request("PUT", "/v1/admin/tools/t", tenant.admin_key("operator"), {"executor": executor})
            assert answer.status_code >= 400 and f"pip install '.[{extra}]'" in json.dumps(answer.json())


def test_only_addresses_within_bounds_are_left_to_dial():
    assert allowed_addresses("db", ["10.0.0.1", "8.8.8.8"], private_allowed=False) == ["8.8.8.8"]
    with pytest.raises(ReachError, match="link-local"):
        allowed_addresses("db", ["169.254.0.1"], private_allowed=True)


async def test_a_name_is_judged_by_what_it_resolves_to():
    async def dial(address):
        return address

    assert await Endpoint("localhost", 1, private_allowed=True).connect(dial) in ("127.0.0.1", "::1")
    with pytest.raises(ReachError, match="resolves to a private address"):
        await Endpoint("localhost", 1, private_allowed=False).connect(dial)
