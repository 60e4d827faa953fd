"""Commands and folders as tools."""

import base64
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.adapters.code.templates import CommandTemplate
from agent_reach.model.errors import ReachError


def define(server, sandbox=None, fields=None, **executor):
    tenant = server.tenant()
    tenant.define("tools", "tool", executor=executor, sandbox=sandbox, **(fields or {}))
    return lambda **arguments: tenant.execute("tool", arguments)


def test_a_value_reaches_a_command_as_one_word(place):
    script = 'printf "[%s]" "$@"; read -r line; echo "$line" >&2; exit 3'
    command = ["sh", "-c", script, "sh", "--depth={depth}", "{text}", "{more}"]
    tool = define(place.host, place.sandbox, type="command", command=command, stdin="line", exit_codes=[3])
    text = "a b; $(id) `id` * {more}"

    assert tool(text=text, more=[1, "杭州"], line="in").output == {
        "exit_code": 3,
        "stdout": f"[{text}][1][杭州]",
        "stderr": "in\n",
    }
    assert tool(text="--help", more=[]).outcome == (422, "rejected", "invalid_arguments")


def test_a_failing_command_says_why(server):
    failed = define(server, type="command", command=["cat", "--", "{path}"])(path=str(server.tools))
    endless = define(server, type="command", command=["head", "-c", "200M", "/dev/zero"])()
    parsed = define(server, type="command", command=["cat"], stdin="text", output="json")

    assert failed.outcome == (502, "failed", "tool_error")
    assert "status 1" in failed.message and "No such file" in failed.message
    assert endless.code == "output_too_large"
    assert parsed(text={"a": [1]}).output == {"a": [1]}
    assert parsed(text="not json").code == "invalid_output"


@pytest.mark.parametrize("command", ["[./greet.py, '{name}']", "[python3, greet.py, '{name}']"])
def test_a_script_beside_the_configuration_runs_with_its_modules(server, command):
    folder, tenant = server.own_folder(), server.tenant()
    (folder / "words.py").write_text("HELLO = 'hello'")
    (folder / "greet.py").write_text(
        "#!/usr/bin/python3\nimport os, sys, words\nprint(words.HELLO, sys.argv[1], *sorted(os.listdir(sys.path[0])))"
    )
    (folder / "greet.py").chmod(0o755)
    executor = f"{{type: command, command: {command.replace('[python3', '[/usr/bin/python3')}}}"
    (folder / "config.yaml").write_text(f"tools: [{{name: greet, tenant: {tenant.name}, executor: {executor}}}]")
    server.cli("apply", folder / "config.yaml")

    assert tenant.execute("greet", {"name": "Li"}).output["stdout"] == "hello Li greet.py words.py\n"


@pytest.mark.parametrize(
    "command",
    [
        ["{program}"],
        ["sh", "-c", "echo {text}"],
        ["bash", "-o", "pipefail", "-ec", "echo {text}"],
        ["env", "A=1", "python3", "-c", "print({text})"],
        ["node", "{text}"],
        ["echo", "{txet}"],
    ],
)
def test_an_argument_is_never_code(command):
    with pytest.raises(ReachError, match=r"executor\.command"):
        CommandTemplate(command, {"text": {}, "program": {}})


@given(st.text("-ab {}\0", max_size=4), st.sampled_from(["{x}", "{x}.txt", "{empty}{x}", "-{x}", "--{x}"]))
def test_no_value_becomes_an_option(value, word):
    try:
        (filled,) = CommandTemplate(["grep", word], {}).fill({"x": value, "empty": ""})
    except ReachError as error:
        assert error.code == "invalid_arguments"
        assert word.startswith("-") or value.startswith("-") or "\0" in value
    else:
        assert value in filled and not filled.startswith("-")


def test_templates_fill_defaults_and_keep_literal_braces():
    template = CommandTemplate(["awk", "{{print}} ${x}", "-n{n}", "--", "{x}"], {"n": {"default": 5}, "x": {}})

    assert template.fixed == ["awk", "{print} ${x}"]
    assert template.fill({"x": "-1"}) == ["-n5", "--", "-1"]
    with pytest.raises(ReachError, match="'x' is required"):
        template.fill({})
    with pytest.raises(ReachError, match="limit"):
        template.fill({"x": "y" * 200_000})


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "process"])
def test_files_stay_below_their_root(host, backend):
    root, outside = host.own_folder(), host.own_folder()
    (outside / "canary").write_text("outside")
    for name, target in {"out": outside, "leak": outside / "canary", "new": outside / "new", "in": "a/b.txt"}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    tool = define(host, {"backend": backend}, type="files", root=str(root), operations=["list", "read", "write"])

    assert tool(operation="write", path="a/b.txt", content="杭州").output == {"bytes": 6}
    assert tool(operation="read", path="in").output == {"content": "杭州"}
    assert tool(operation="list", path="a").output["entries"] == [{"name": "b.txt", "type": "file", "bytes": 6}]
    assert tool(operation="read", path="pipe").code == "invalid_arguments"
    for path in ("leak", f"../{outside.name}/canary", str(outside / "canary")):
        assert tool(operation="read", path=path).outcome == (403, "rejected", "forbidden")
    for path in ("new", "out/canary"):
        assert tool(operation="write", path=path, content="x").code == "forbidden"
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"canary": "outside"}


def test_files_are_read_only_by_default_and_bounded(server):
    (root := server.folder / "private").mkdir(mode=0o700)
    for number in range(1001):
        (root / f"{number:04}").write_bytes(b"\xff" * number)
    tool = define(server, type="files", root=str(root))
    small = define(server, fields={"max_output_bytes": 100}, type="files", root=str(root), operations=["read"])

    assert tool(operation="write", path="x", content="x").outcome == (422, "rejected", "invalid_arguments")
    assert base64.b64decode(small(path="0002").output["base64"]) == b"\xff\xff"
    assert small(path="1000").code == "output_too_large"
    assert small(path="absent").code == "not_found"
    page = tool(operation="list").output
    assert [one["name"] for one in tool(operation="list", after=page["next"]).output["entries"]] == ["1000"]
