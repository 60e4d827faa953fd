"""The official conformance suite, run against the SDK's own fixture server as seen through `/mcp/{source}`."""

import json
import subprocess
import sys

import aiohttp
import pytest
import yaml
from aiohttp import web

from tests.harness.node import node, node_modules
from tests.harness.programs import Program
from tests.harness.server import clean_environment
from tests.harness.upstream import Upstream
from tests.mcp.fetched import conformance_fixture

ALSO_PASSED = (
    "json-schema-2020-12",
    "http-header-validation",
    "http-custom-header-server-validation",
    "server-session-lifecycle",
)


class Fixture(Program):
    def command(self):
        return [sys.executable, "-m", "mcp_everything_server", "--port", str(self.port), "--log-level", "ERROR"]

    def variables(self):
        return clean_environment(PYTHONPATH=str(conformance_fixture()))


class KeyAdder(Upstream):
    """The suite cannot send a key. This adds one, and passes everything else on, Host and Origin too."""

    def __init__(self, tenant):
        super().__init__()
        self.tenant = tenant

    async def _behave(self, request, seen):
        headers = [*request.headers.items(), ("Authorization", f"Bearer {self.tenant.key}")]
        url = self.tenant.url + request.raw_path
        async with aiohttp.request(request.method, url, headers=headers, data=seen.body or None) as answer:
            response = web.StreamResponse(status=answer.status, headers=answer.headers)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        return response


@pytest.fixture(scope="module")
def url(embedded_server):
    tenant = embedded_server.tenant()
    with Fixture() as fixture, KeyAdder(tenant) as front:
        tenant.define("sources", "everything", type="mcp", url=f"http://127.0.0.1:{fixture.port}/mcp")
        yield f"{front.url}/mcp/everything"
        tenant.admin("DELETE", "/sources/everything")
        fixture.stop(9)


@pytest.mark.parametrize(("revision", "count"), [("2025-11-25", 30), ("2026-07-28", 37)])
def test_every_required_scenario_passes(url, tmp_path, revision, count):
    suite = node_modules() / "@modelcontextprotocol" / "conformance"
    command = [node(22), suite / "dist" / "index.js", "server", "--url", url, "--requirements", revision]
    done = subprocess.run([*command, "-o", tmp_path], capture_output=True, text=True)
    failures = {
        path.parent.name.removeprefix("server-")[:-25]: [
            f"{check['id']}: {check.get('errorMessage')}"
            for check in json.loads(path.read_text())
            if check["status"] == "FAILURE"
        ]
        for path in tmp_path.glob("*/checks.json")
    }
    required = yaml.safe_load((suite / "requirements" / f"{revision}.yaml").read_text())["server"]
    assert len(required) == count
    assert {name: failures[name] for name in required if failures[name]} == {}
    assert {name: failures[name] for name in ALSO_PASSED if failures.get(name)} == {}
    assert done.returncode == 0, done.stdout
