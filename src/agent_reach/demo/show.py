"""Running the demo: a real server with a throwaway data folder, used only through its public interfaces."""

import socket
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from agent_reach.client.caller import Client
from agent_reach.client.sockets import to_json
from agent_reach.demo.agents import TEAM, agent_named
from agent_reach.demo.library import library
from agent_reach.rules.sealing import new_key
from agent_reach.sandbox.host import sandbox_problem
from agent_reach.serving import listening, until_signalled
from agent_reach.settings import Settings

QUESTION = "How did revenue develop in 2026, and what are the risks?"


def configuration(library_url: str, sandboxed: bool) -> dict[str, Any]:
    def tool(name: str, description: str, path: str, argument: str) -> dict[str, Any]:
        auth = {"type": "apiKey", "keyEnv": "LIBRARY_KEY"}
        return {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]},
            "executor": {"type": "http", "method": "GET", "endpoint": library_url + path, "auth": auth},
            "mask": {"patterns": ["email"]},
        }

    word_count = {
        "name": "word_count",
        "description": "Count the words in a text",
        "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
        "executor": {"type": "python", "file": str(Path(__file__).with_name("tools.py")), "function": "word_count"},
        "idempotent": True,
    }
    return {
        "apps": [{"name": "demo", "can_call": ["*"], "acts_for": ["*"]}],
        "users": [{"name": "user_42", "roles": ["analyst"]}],
        "agents": [
            {"name": name, "abilities": [one.__name__], "can_call": grants} for name, (one, grants) in TEAM.items()
        ],
        "tools": [
            tool("docs.search", "Find the documents that mention some words", "/documents", "query"),
            tool(
                "doc_meta.query",
                "When a document was updated, and whether it is a draft",
                "/documents/{doc_id}",
                "doc_id",
            ),
            *([word_count] if sandboxed else []),
        ],
    }


async def demo(question: str, port: int | None, stay: bool, draw: Callable[[list[Any]], Iterable[str]]) -> None:
    library_key, admin_key = new_key("library"), new_key("admin")
    no_sandbox = await sandbox_problem()
    async with AsyncExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agent-reach-demo-")))
        # Not from the environment, which may name someone's real database.
        settings = Settings.model_construct(data=data, port=_port(port), admin_key=admin_key)
        library_url = await stack.enter_async_context(library(library_key))
        _, url = await stack.enter_async_context(listening(settings, None, {"LIBRARY_KEY": library_key}))
        admin = (await stack.enter_async_context(Client(url, key=admin_key))).connection
        await admin.json("POST", "/v1/admin/apply", to_json(configuration(library_url, no_sandbox is None)))
        for name in TEAM:
            issued = await admin.json("POST", f"/v1/admin/agents/{name}/keys")
            await stack.enter_async_context(agent_named(name, url, issued["key"]))
        key = (await admin.json("POST", "/v1/admin/apps/demo/keys"))["key"]
        print(_how_to_connect(url, key, admin_key, stay))
        if no_sandbox is not None:
            print(f"Left out: the tool word_count, as this machine has no sandbox for it. {no_sandbox}\n")

        client = await stack.enter_async_context(Client(url, key=key))
        session = await client.open_session("user_42")
        asked = {"question": question, "count_words": no_sandbox is None}
        result = await client.send(asked, abilities=["answer_question"], session_id=session.session_id)
        print(f"Question: {question}\n\n{_answer(result.output)}\n")
        print(*draw((await admin.json("GET", f"/v1/admin/traces/{result.trace_id}"))["calls"]), sep="\n", flush=True)
        if stay:
            await until_signalled()


def _port(wanted: int | None) -> int:
    """The usual one if it is free, else any."""
    if wanted is not None:
        return wanted
    try:
        socket.create_server(("127.0.0.1", 8080)).close()
    except OSError:
        return 0
    return 8080


def _how_to_connect(url: str, key: str, admin_key: str, stay: bool) -> str:
    lifetime = "until you press Ctrl-C" if stay else "for this one question; with --stay it keeps running"
    return f"""Agent-Reach is serving at {url}, {lifetime}. To connect:

  export AGENT_REACH_URL={url} AGENT_REACH_KEY={key}
  REST    curl $AGENT_REACH_URL/v1/agent/execute -H "Authorization: Bearer $AGENT_REACH_KEY" \\
            -d '{{"tool": "docs.search", "arguments": {{"query": "revenue"}}}}'
  MCP     {url}/mcp, with the same header
  Python  from agent_reach import SyncClient; SyncClient().call("docs.search", {{"query": "revenue"}}).output
  Console {url}/console, with the key in: export AGENT_REACH_ADMIN_KEY={admin_key}
"""


def _answer(output: dict[str, Any]) -> str:
    if not output["sources"]:
        return "No document mentions any of that."
    parts = [output["summary"], output["chart"], [f"Risk: {risk}" for risk in output["risks"]]]
    length = f"; {output['words']} words in the summary" if output["words"] else ""
    parts.append([f"Sources: {', '.join(output['sources'])}{length}"])
    return "\n\n".join("\n".join(f"  {line}" for line in part) for part in parts if part)
