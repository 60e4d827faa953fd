"""Python functions as tools, and the pools that run them."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_reach.model.sandbox import Sandbox
from agent_reach.sandbox import pools
from agent_reach.sandbox.host import Host as SandboxHost
from agent_reach.sandbox.launch import Launch
from agent_reach.sandbox.tasks import Code, Task
from tests.sandbox.hosts import TOOLS, CodeTool

WORD_COUNT = """
tools:
  - name: word_count
    description: Count the words in a text
    parameters: {type: object, properties: {text: {type: string}}}
    executor: {type: python, file: tools.py, function: word_count}
    sandbox: {memory_mb: 256}
"""


def python_tool(server, source, **executor):
    (file := server.own_folder() / "tool.py").write_text(source)
    tenant = server.tenant()
    tenant.define("tools", "tool", executor={"type": "python", "file": str(file), "function": "run", **executor})
    return tenant, file


def test_a_function_beside_the_configuration_works_with_the_defaults(host):
    (file := host.folder / "words.yaml").write_text(WORD_COUNT)
    host.cli("apply", file)

    assert json.loads(host.cli("call", "word_count", '{"text": "one 杭州 three"}'))["output"] == 3


def test_values_and_errors_come_back_as_json(server):
    tool = CodeTool(server, {})
    value = {"text": "杭州 😀\n\u2028\0", "numbers": [1, 2.5, 2**62, None, True]}

    assert tool("later", value=value).output == value
    assert tool("rich").output == {"day": "2026-01-02", "tags": ["a"]}
    assert tool("opaque").code == "invalid_output"
    failed = tool("fail", message="no such order")
    assert failed.outcome == (502, "failed", "tool_error")
    assert "ValueError: no such order (tools.py, line" in failed.message
    assert tool.tenant.execute(tool.name, {}).outcome == (422, "rejected", "invalid_arguments")
    assert "giving up" in tool("leave").message


def test_modules_beside_the_file_are_imported_and_edits_are_picked_up(server):
    tenant, file = python_tool(server, "def run(): return 1")
    assert tenant.execute("tool").output == 1

    (file.parent / "rates").mkdir()
    (file.parent / "rates" / "__init__.py").write_text("from .table import RATE")
    (file.parent / "rates" / "table.py").write_text("RATE = 7")
    (file.parent / "private.py").write_text("KEY = 'unseen'")
    file.write_text(
        "import rates, yaml\nasync def run(other=None): return __import__(other).KEY if other else rates.RATE"
    )
    assert tenant.execute("tool").output == 7
    assert "ModuleNotFoundError" in tenant.execute("tool", {"other": "private"}).message

    file.write_text("def run(:")
    assert "not valid Python" in tenant.execute("tool").message


def test_a_tool_can_have_an_environment_of_its_own(server):
    venv = server.own_folder() / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "only_here.py").write_text("NAME = 'mine'")
    source = "import only_here\ndef run(): return only_here.NAME"

    assert python_tool(server, source, interpreter=str(venv))[0].execute("tool").output == "mine"
    assert "No module named 'only_here'" in python_tool(server, source)[0].execute("tool").message


def test_low_risk_workers_are_reused_within_one_tool_and_high_risk_ones_never(server):
    warm, other_tenants = CodeTool(server, {}), CodeTool(server, {})
    fresh = CodeTool(server, {}, tenant=warm.tenant, risk="high")
    writer = CodeTool(server, {"mounts": [{"path": str(server.own_folder()), "writable": True}]})

    assert [warm("count").output for _ in range(3)] == [1, 2, 3]
    assert [tool("count").output for tool in (other_tenants, fresh, fresh, writer, writer)] == [1] * 5
    assert fresh.leaves_nothing()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: warm("later", value=n).output, range(40))) == list(range(40))


def test_a_crash_of_code_that_can_write_is_unknown(server):
    tool = CodeTool(server, {"mounts": [{"path": str(server.own_folder()), "writable": True}]})

    assert tool("crash").outcome == (504, "unknown", "tool_crashed")


def test_a_stored_secret_goes_only_to_the_tool_that_it_is_bound_to(server):
    tenant = server.tenant()
    tenant.define("secrets", "token", value="a-stored-credential", origins=["tool:report"])
    executor = {"type": "python", "file": str(server.tools), "function": "environment"}
    executor["secrets"] = {"TOKEN": {"secret": "token"}}
    tenant.define("tools", "report", executor=executor)

    assert tenant.execute("report").output["TOKEN"] == "***"
    tenant.admin("PUT", "/tools/other", {"executor": executor}, expect=403)


@pytest.mark.parametrize(
    ("executor", "sandbox", "words"),
    [
        ({"function": "word_cuont"}, {}, "Did you mean 'word_count'"),
        ({"interpreter": "python-that-is-absent"}, {}, "is not on the PATH"),
        ({}, {"image": "python:3.12"}, "podman image inspect --format '{{index .RepoDigests 0}}' python:3.12"),
        ({}, {"network": ["https://example.com/"]}, "not a URL"),
        ({}, {"mounts": [{"path": "/"}]}, "data folder"),
        ({}, {"memory": 1}, "memory_mb"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(server, executor, sandbox, words):
    executor = {"type": "python", "file": str(server.tools), "function": "act"} | executor
    refusal = server.tenant().admin("PUT", "/tools/bad", {"executor": executor, "sandbox": sandbox}, expect=422)

    assert words in refusal["error"]["message"]


@pytest.mark.parametrize(
    "executor",
    [
        {"type": "python", "file": str(TOOLS), "function": "act"},
        {"type": "command", "command": ["true"]},
        {"type": "files", "root": str(TOOLS.parent)},
    ],
)
def test_only_the_operator_defines_code(server, executor):
    tenant = server.tenant()
    tenant.admin("PUT", "/tools/mine", {"executor": executor}, key=tenant.admin_key(), expect=403)


async def test_idle_workers_are_capped_and_reaped(monkeypatch):
    monkeypatch.setattr(pools, "IDLE_PER_TENANT", 2)
    code = Code("/tools", "tools.py", "act", {"tools.py": TOOLS.read_text()})
    tasks = [Task(name, Launch("tenant", (), Sandbox()), 1000, code, warm=True) for name in "abc"]
    host = SandboxHost()
    patient, hasty = pools.Pools(host), pools.Pools(host, idle_seconds=0.05)

    async def count(pool, task):
        return await pool.run(task, {"action": "count"}, 30, {})

    try:
        assert [await count(patient, tasks[index]) for index in (0, 1, 2, 2, 1, 0)] == [1, 1, 1, 2, 2, 1]
        assert await count(hasty, tasks[0]) == 1
        async with asyncio.timeout(30):
            while await asyncio.sleep(0.2) or await count(hasty, tasks[0]) != 1:
                pass
    finally:
        for part in (patient, hasty, host):
            await part.close()
