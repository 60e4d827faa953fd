import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.programs import free_port, listens, until
from tests.harness.server import COMMAND, Server, clean_environment


def run(folder, *arguments, **environment):
    return subprocess.run(
        [COMMAND, *arguments], cwd=folder, env=clean_environment(**environment), capture_output=True, text=True
    )


def test_the_first_steps_work_with_no_settings(tmp_path):
    port = free_port()
    assert run(tmp_path, "init").returncode == 0
    assert "File exists" in run(tmp_path, "init").stderr
    config = tmp_path / "agent-reach.yaml"
    config.write_text(config.read_text().replace("8080", str(port)))
    assert run(tmp_path, "healthcheck", "--port", str(port)).returncode == 1
    server = subprocess.Popen(
        [COMMAND, "serve", "--config", config, "--port", str(port)], cwd=tmp_path, env=clean_environment()
    )
    try:
        until(lambda: listens(port) and run(tmp_path, "healthcheck", "--port", str(port)).stdout == "ready\n", 60)
        assert (tmp_path / ".agent-reach/admin.key").stat().st_mode & 0o777 == 0o600
        key = run(tmp_path, "keys", "issue", "my-app").stdout.strip()
        reply = json.loads(run(tmp_path, "call", "gateway_health", "--user", "user_42", AGENT_REACH_KEY=key).stdout)
        assert reply["output"] == {"status": "ready"}
        assert (
            "my-app → gateway_health" in run(tmp_path, "trace", reply["meta"]["audit_id"], AGENT_REACH_KEY=key).stdout
        )
        for command, expected in (
            ("tools", "gateway_health"),
            ("calls", "user_42"),
            ("keys", "apps/my-app"),
            ("changes", "my-app"),
        ):
            assert expected in run(tmp_path, command).stdout
            assert expected in json.dumps(json.loads(run(tmp_path, command, "--json").stdout))
        assert run(tmp_path, "call", "gateway_helth").returncode == 1
        assert "not JSON" in run(tmp_path, "call", "gateway_health", "{city: Oslo}").stderr
        assert "Cannot listen" in run(tmp_path, "serve", "--port", str(port), "--data", "other").stderr
        assert "Another server is using the data folder" in run(tmp_path, "serve", "--port", str(free_port())).stderr
    finally:
        server.terminate()
    assert server.wait(60) == 0


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        (["--config", "missing.yaml"], {}, "missing.yaml cannot be read"),
        (["--config", "bad.yaml"], {}, "unknown key 'tool'. Did you mean 'tools'?"),
        ([], {"AGENT_REACH_ADMIN_KEY": "short"}, "AGENT_REACH_ADMIN_KEY: it must have 32 characters or more"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, arguments, environment, cause):
    (tmp_path / "bad.yaml").write_text("tool: []")
    done = run(tmp_path, "serve", "--port", str(free_port()), *arguments, **environment)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False), done.stderr


def test_stopping_lets_running_calls_finish(upstream):
    with Server() as server, ThreadPoolExecutor() as threads:
        tenant = server.tenant()
        tenant.tool("tool", upstream.url + "/hold", "POST")
        waiting, detached = threads.submit(tenant.execute, "tool", {"n": 1}), tenant.execute("tool", {"n": 2}, wait=0)
        upstream.wait_for(2)
        server.process.send_signal(signal.SIGTERM)
        until(lambda: "Stopping" in server.log)
        upstream.release()
        assert (waiting.result().status, server.process.wait(60)) == ("succeeded", 0)
        server.start()
        assert tenant.read(detached.audit_id).status == "succeeded"
