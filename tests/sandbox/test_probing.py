"""A host is trusted only with what it has been seen to enforce."""

import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.model.sandbox import Sandbox
from agent_reach.sandbox import cgroups
from agent_reach.sandbox.backends.native import Landlock
from agent_reach.sandbox.host import Host as SandboxHost
from agent_reach.sandbox.host import sandbox_problem
from agent_reach.sandbox.launch import Launch
from agent_reach.sandbox.network import grant_for
from tests.harness.programs import require
from tests.sandbox.hosts import CodeTool, Host


def test_without_namespaces_a_plain_install_still_isolates(tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with Host(PATH=str(tmp_path)) as host:
        tool = CodeTool(host, {})
        assert tool("word_count", text="a b").output == 2
        assert tool.denied("read", path=str(host.folder / "config.json"))
        assert "only bubblewrap" in CodeTool(host, {"network": ["localhost:1024"]})("count").message
        assert "apt-get install podman" in CodeTool(host, {"image": "sha256:" + "0" * 64})("count").message
        printed = host.cli("doctor", PATH=str(tmp_path))

    assert "bubblewrap: unavailable: it did not start (bwrap: No permissions" in printed
    assert "Tools run in landlock by default." in printed


async def test_a_back_end_that_protects_nothing_is_found_out(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(Landlock, "_restrictions", lambda *_: (None, None))

    problem = await sandbox_problem()
    assert "sudo apt-get install bubblewrap" in problem
    assert "unprotected: files, environment, network." in problem


async def test_this_host_has_a_sandbox_and_macos_has_none(monkeypatch):
    require("bwrap", "bubblewrap")
    assert await sandbox_problem() is None
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "bubblewrap: it needs Linux. landlock: it needs Linux." in await sandbox_problem()


@pytest.mark.parametrize("abi", [1, 4])
async def test_the_rules_for_older_landlock_hold(tmp_path, abi):
    (readable := tmp_path / "readable").write_text("kept")
    script = (
        "import os, sys\n"
        "for attempt in (lambda: os.kill(int(sys.argv[2]), 0), lambda: os.truncate(sys.argv[1], 0),\n"
        "                lambda: os.open(sys.argv[1], os.O_TRUNC)):\n"
        "    try: attempt()\n"
        "    except PermissionError: print('denied')"
    )
    readable.chmod(0o666)
    sandbox = Sandbox(backend="landlock", mounts=[{"path": str(readable)}])
    host = SandboxHost()
    try:
        (await host.backend_for(sandbox))._abi = abi
        process = await host.start(
            Launch("t", (sys.executable, "-c", script, str(readable), str(os.getpid())), sandbox)
        )
        assert (await process.stdout.read()).split() == [b"denied"] * 3
    finally:
        await host.close()
    assert readable.read_text() == "kept"


def test_doctor_reports_what_each_user_can_enforce(host):
    enforces = host.report["bubblewrap"]["enforces"]

    assert {"memory_mb", "processes", "scratch_mb", "network"} <= enforces.keys()
    assert ("cpu" in enforces) == enforces["memory_mb"].startswith("cgroup")
    assert "network" not in json.dumps(host.report["landlock"])


def test_a_delegated_v2_cgroup_is_laid_out_by_tenant(tmp_path):
    """On a folder shaped like the kernel's, since the host of the tests may have its controllers on v1."""
    (own := tmp_path / "fs" / "service").mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/service\n")
    (tmp_path / "mountinfo").write_text(f"30 23 0:26 / {tmp_path}/fs rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n")
    (own / "cgroup.controllers").write_text("cpu io memory pids\n")
    (own / "cgroup.subtree_control").write_text("")
    (own / "cgroup.procs").write_text(f"1\n{os.getpid()}\n")
    assert not cgroups.Cgroups(tmp_path).roots

    (own / "cgroup.procs").write_text(f"{os.getpid()}\n")
    group = cgroups.Cgroups(tmp_path).create("shop")
    group.limit(Launch("shop", (), Sandbox(memory_mb=64, cpu=0.5, processes=8)), helpers=2)
    folder = group.folders["memory"]

    assert (folder.parent.name, (folder.parent / "cgroup.subtree_control").read_text()) == (
        "tenant-shop",
        "+memory +pids +cpu",
    )
    assert {file.name: file.read_text() for file in folder.iterdir()} == {
        "memory.max": str(64 * 2**20), "memory.swap.max": "0", "pids.max": "10", "cpu.max": "50000",
    }  # fmt: skip
    (folder / "memory.events").write_text("max 4\noom 1\noom_kill 1\n")
    assert group.reached() == "memory"


@given(st.text("ab.", max_size=4), st.text("ab.", max_size=2), st.sampled_from([22, 80, 443, 8443]))
def test_a_grant_covers_its_own_names_and_ports_only(before, after, port):
    host = f"{before}example.com{after}"
    whole = after in ("", ".")

    assert bool(grant_for(["example.com"], host, port)) == (whole and not before and port in (80, 443))
    assert bool(grant_for(["*.example.com:8443"], host, port)) == (whole and before.endswith(".") and port == 8443)
