"""`agent-reach executor`, and a gateway in front of it."""

import subprocess

import httpx2
import pytest

from tests.harness.programs import Program
from tests.harness.server import COMMAND, clean_environment
from tests.sandbox.hosts import CodeTool, Host

SECRET = "an executor secret, 杭州, 0123456789abcdef"


class Service(Program):
    secret = SECRET

    def command(self):
        return [COMMAND, "executor", "--port", str(self.port)]

    def variables(self):
        return clean_environment(AGENT_REACH_EXECUTOR_SECRET=self.secret)


@pytest.mark.parametrize("secret", ["", "too-short-a-secret"])
def test_it_refuses_to_start_without_a_strong_secret(secret):
    variables = clean_environment(AGENT_REACH_EXECUTOR_SECRET=secret)
    done = subprocess.run([COMMAND, "executor", "--port", "0"], env=variables, capture_output=True, text=True)

    assert done.returncode == 1
    assert "AGENT_REACH_EXECUTOR_SECRET" in done.stderr and "too-short" not in done.stderr


def test_a_gateway_uses_it_whenever_it_is_up():
    service = Service()
    url = f"http://127.0.0.1:{service.port}"
    with Host(AGENT_REACH_EXECUTOR_ENDPOINT=url, AGENT_REACH_EXECUTOR_SECRET=SECRET) as gateway:
        tool = CodeTool(gateway, {"memory_mb": 64}, executor={"secrets": {"TOKEN": {"keyEnv": "UPSTREAM_KEY"}}})
        tenant = tool.tenant
        tenant.tool("health", f"{gateway.url}/healthz")
        tenant.define("tools", "echo", executor={"type": "command", "command": ["echo", "{text}"]})
        assert tool("count").outcome == (502, "failed", "unavailable")
        assert tenant.execute("health").status == "succeeded"

        with service:
            assert [tool("count").output for _ in range(2)] == [1, 2]
            assert tenant.execute("echo", {"text": "hi"}).output["stdout"] == "hi\n"
            variables = tool("environment").output
            assert variables["TOKEN"] == "***" and "AGENT_REACH_EXECUTOR_SECRET" not in variables
            assert tool("allocate").code == "memory_limit"
            assert httpx2.post(f"{url}/v1/run", json={}, trust_env=False).status_code == 401
            assert gateway.cli("healthcheck", "--url", url) == "ready\n"

            running = tool.begin("hang", processes=2)
            tenant.request("POST", f"/v1/calls/{running.audit_id}/cancel")
            assert tool.leaves_nothing()

            tool = CodeTool(gateway, {}, tenant=tenant)
            running = tool.begin("hang", processes=2)
            service.stop(9)
            assert tenant.read(running.audit_id, wait=30).status == "unknown"
            assert tool.leaves_nothing()

            service.secret = SECRET[::-1]
            service.start()
            assert "AGENT_REACH_EXECUTOR_SECRET" in tool("count").message
            service.stop()
            service.secret = SECRET
            service.start()
            assert tool("count").output == 1
            log = (service.folder / "log").read_text() + gateway.log
        assert SECRET not in log and "Traceback" not in log and "WARNING" not in log
