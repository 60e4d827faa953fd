"""What tool code cannot reach, on each isolating back end, under a server that is root and one that is not."""

import socket

import pytest

from tests.harness.server import ADMIN_KEY, UPSTREAM_KEY
from tests.sandbox.hosts import SERVER_ONLY, CodeTool


def test_code_cannot_reach_the_host_the_server_or_another_tenant(place):
    host, tool, neighbour = place.host, place.tool(), place.tool()
    canary = host.own_folder() / "canary"
    canary.write_text("outside")
    canary.chmod(0o666)
    answer = neighbour("write", path="notes")
    assert neighbour("read", path=answer.output).output == "written"
    assert {"sandbox": place.backend}.items() <= adapter_notes(neighbour, answer).items()

    for path in (canary, host.folder / "config.json", host.data / "agent-reach.db", answer.output):
        assert tool.denied("read", path=str(path)), path
    assert tool.denied("listing", path=str(host.data))
    assert tool.denied("write", path=str(canary))
    assert tool.denied("chmod", path=str(canary), mode=0o600)
    assert (canary.read_text(), canary.stat().st_mode & 0o777) == ("outside", 0o666)

    assert tool.denied("read", path=f"/proc/{host.process.pid}/environ")
    assert tool.denied("signal_to", pid=host.process.pid)
    names = tool("environment").output.keys()
    assert not {"SERVER_ONLY", "UPSTREAM_KEY", "AGENT_REACH_ADMIN_KEY", "CONTAINERS_CONF"} & names
    if place.backend != "landlock":
        first = str(tool("attempt", what="read", path="/proc/1/environ").output)
        assert SERVER_ONLY not in first and ADMIN_KEY not in first and "AGENT_REACH" not in first

    assert tool.denied("connect", port=host.port)
    with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.socket(socket.AF_UNIX) as unix:
        udp.bind(("127.0.0.1", 0))
        unix.bind(str(path := canary.with_name("socket")))
        path.chmod(0o666)
        unix.listen()
        assert tool.denied("unix_connect", path=str(path))
        tool.denied("datagram", port=udp.getsockname()[1])
        with pytest.raises(BlockingIOError):
            udp.recv(10, socket.MSG_DONTWAIT)


def adapter_notes(tool, answer):
    event = next(one for one in tool.tenant.record(answer.audit_id)["events"] if "adapter" in one.values())
    return next((value for value in event.values() if isinstance(value, dict)), event)


def test_code_gets_the_mounts_and_secrets_that_it_declares(place):
    inbox, outbox = place.host.own_folder(), place.host.own_folder()
    (inbox / "letter").write_text("hello")
    mounts = [{"path": str(inbox)}, {"path": str(outbox), "writable": True}]
    tool = place.tool({"mounts": mounts}, risk="low", executor={"secrets": {"TOKEN": {"keyEnv": "UPSTREAM_KEY"}}})

    assert tool("read", path=str(inbox / "letter")).output == "hello"
    assert tool.denied("write", path=str(inbox / "letter"))
    assert not tool.denied("write", path=str(outbox / "reply"))
    assert (outbox / "reply").read_text() == "written"
    assert tool("environment").output["TOKEN"] == "***"
    assert tool("fail", message=UPSTREAM_KEY).message.count("***") == 1
    assert "TOKEN" not in place.tool(tenant=tool.tenant)("environment").output
    if place.backend != "container":
        assert tool.denied("chmod", path=str(outbox / "reply"), mode=0o4755)


def test_only_listed_hosts_are_reached(host, upstream):
    tool = CodeTool(host, {"network": [f"127.0.0.1:{host.port}"]})
    other = int(upstream.url.rpartition(":")[2])

    for through in ("direct", "proxy", "tunnel"):
        assert tool("fetch", port=host.port, through=through).output == 200
    assert tool("fetch", port=other, through="proxy").output == 403
    assert tool.denied("fetch", port=other, through="tunnel")
    assert tool.denied("fetch", port=other, through="direct")


def test_a_plain_process_needs_an_opt_in_and_is_marked_in_the_ledger(host):
    tool = CodeTool(host, {"backend": "process"})
    answer = tool("read", path=str(host.folder / "config.json"))

    assert answer.output == "{}"
    assert {"sandbox": "process", "isolated": False}.items() <= adapter_notes(tool, answer).items()
    assert "SERVER_ONLY" not in tool("environment").output


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_code_does_not_run_as_root(host, backend):
    assert CodeTool(host, {"backend": backend})("identity").output > 0
