"""Each limit ends in an error that names it, leaves no process, and lets the next call work."""

import pytest

from tests.harness.programs import until
from tests.sandbox.hosts import CodeTool, Host


def test_runaway_code_ends_in_a_named_error(place):
    sandbox = {"memory_mb": 96, "scratch_mb": 8}
    runaways = {
        "allocate": "memory_limit",
        "flood": "output_too_large",
        "large": "output_too_large",
        "crash": "tool_crashed",
        "fill": "scratch_limit",
    }
    if place.claims("processes"):
        sandbox["processes"] = 12
        runaways["storm"] = "process_limit"
    if place.host.report[place.backend]["enforces"]["memory_mb"] != "rlimit for each process":
        runaways["share"] = "memory_limit"
    tool = place.tool(sandbox)

    for action, code in runaways.items():
        answer = tool(action)
        assert answer.outcome == (502, "failed", code), (action, answer)
        assert tool.leaves_nothing()
        assert tool("chatter").output == {"clean": True}


def test_a_busy_loop_ends_at_the_timeout(place):
    tool = place.tool(timeout=2, idempotent=True)

    assert tool("spin").code == "timeout"
    assert tool.leaves_nothing()
    assert until(lambda: tool("word_count", text="still here").output == 2, 60)


def test_cancelling_kills_the_whole_tree(place):
    tool = place.tool()
    answer = tool.begin("hang", processes=2)
    tool.tenant.request("POST", f"/v1/calls/{answer.audit_id}/cancel")

    assert tool.leaves_nothing()


def test_a_cpu_share_is_enforced_or_refused(place):
    tool = place.tool({"cpu": 0.3})
    answer = tool("spin", seconds=0.8)

    if place.claims("cpu"):
        assert answer.output < 0.35
    else:
        assert answer.code == "misconfigured"
        assert "sandbox.cpu" in answer.message and "Delegate=yes" in answer.message
        assert place.tool(tenant=tool.tenant)("count").output == 1


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "process"])
def test_a_child_does_not_outlive_its_call(host, backend):
    if backend == "process" and "cgroup" not in host.report[backend]["enforces"]["memory_mb"]:
        backend = "auto"  # Nothing holds a plain process's child that starts a session of its own.
    tool = CodeTool(host, {"backend": backend})

    assert [tool("fork_and_return").output for _ in range(2)] == ["parent", "parent"]
    assert tool("abandon").status == "succeeded"
    assert tool.leaves_nothing()


def test_everything_dies_with_the_server(host, image_archive):
    with Host(ordinary=host.switches_user) as doomed:
        places = [{"backend": "bubblewrap"}, {"backend": "landlock"}, {"image": doomed.import_image(image_archive)}]
        tools = [CodeTool(doomed, sandbox) for sandbox in places]
        scratch = tools[1]("write", path="notes").output
        for tool in tools:
            tool.begin("hang", processes=2)
        doomed.crash()

        assert all(tool.leaves_nothing() for tool in tools)
        until(lambda: not (doomed.folder / scratch).parent.exists())
        until(lambda: not doomed.run("podman", "ps", "--all", "--quiet"))
