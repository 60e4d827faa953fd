"""With no room to write, nothing is done unrecorded, each refusal says why, and room is all it takes to recover."""

import resource
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.harness.agents import ManualAgent
from tests.harness.programs import require, until
from tests.harness.server import Server

MOUNT = 'mkdir -p data && mount -t tmpfs -o size=16m,mode=700 none data && exec "$@"'
MUCH = {"text": "x" * 50_000}


@contextmanager
def filled(server):
    """The server's own small file system, seen through its process."""
    ballast = Path(f"/proc/{server.process.pid}/root{server.data}/ballast")
    with suppress(OSError):
        ballast.write_bytes(bytes(16 * 2**20))
    yield
    ballast.unlink()


@contextmanager
def limited(server):
    """No file may grow, the log included."""
    before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    yield
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)


@pytest.fixture(params=[filled, limited])
def cramped(request, tmp_path):
    prefix = ()
    if request.param is filled:
        prefix = (require("unshare", "util-linux"), "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh")
        if subprocess.run([*prefix, "true"], cwd=tmp_path, capture_output=True).returncode:
            pytest.skip("needs user namespaces, to mount a small file system")
    with Server(prefix=prefix) as server:
        yield server, request.param(server)


def test_a_full_disk_refuses_clearly_and_the_server_recovers_by_itself(cramped, upstream):
    server, no_room = cramped
    tenant = server.tenant()
    tenant.tool("read", upstream.answer("/read", {}))
    tenant.tool("write", upstream.answer("/write", {}), "POST")
    tenant.tool("hold", f"{upstream.url}/hold", "POST")
    agent = ManualAgent(tenant)
    done, message = tenant.execute("write"), tenant.send("kept", abilities=["work"], wait=0)
    under_way = tenant.execute("hold", MUCH, wait=0)
    upstream.wait_for(2)

    with no_room:
        until(lambda: tenant.execute("read", {"text": "x" * 1000}).status != "succeeded")
        until(lambda: server.http.get("/readyz").status_code == 503)
        sent = len(upstream.seen)
        for refused in (tenant.execute("write", MUCH), tenant.send(MUCH, abilities=["work"], wait=0)):
            assert (refused.http, refused.code) == (503, "unavailable"), refused
            assert "disk" in refused.message and "retry-after" in refused.response.headers
        assert len(upstream.seen) == sent
        assert "disk" in tenant.admin("PUT", "/users/late", {"roles": ["staff"]}, expect=503)["error"]["message"]
        assert "disk" in server.http.get("/readyz").json()["reason"]
        assert server.http.get("/healthz").status_code == 200
        assert tenant.record(done.audit_id)["status"] == "succeeded"
        upstream.release()
        until(lambda: upstream.at_once == 0)

    until(lambda: server.http.get("/readyz").status_code == 200)
    assert tenant.execute("write", MUCH).status == "succeeded"
    assert tenant.read(under_way.audit_id, wait=30).status == "succeeded"
    tenant.admin("GET", "/users/late", expect=404)
    agent.register(instance=agent.instance)
    (delivery,) = agent.collect()
    agent.ack(delivery, output="answered")
    assert tenant.read(message.audit_id, wait=10).output == "answered"
    assert [seen.target for seen in upstream.seen if seen.method == "POST"] == ["/write", "/hold", "/write"]


def test_a_server_that_cannot_write_at_its_start_says_so_and_starts_once_it_can():
    server = Server()
    command = [require("prlimit", "util-linux"), "--fsize=2000", *server.command()]
    variables = server.variables() | {"PYTHONDONTWRITEBYTECODE": "1"}
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert "disk" in ended.stderr and "Traceback" not in ended.stderr, ended.stderr
    with server:
        assert server.tenant().calls() == []
