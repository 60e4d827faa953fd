"""Each example runs as a user would run it, with the framework's real client. The model is a script."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from aiohttp import web

from tests.harness.server import clean_environment

EXAMPLES = Path(__file__).parents[2] / "examples" / "frameworks"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NO_UPLOADS = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}


async def model(request):
    """It calls the first tool that it is offered, and then repeats the result. Like OpenAI, it refuses a dot."""
    body = await request.json()
    names = [tool["function"]["name"] for tool in body["tools"]]
    if not all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names):
        return web.json_response({"error": {"message": f"Invalid tool name among {names}"}}, status=400)
    last = body["messages"][-1]
    if last["role"] == "tool":
        reason, message = "stop", {"content": f"The tool said {last['content']}"}
    else:
        function = {"name": names[0], "arguments": json.dumps({"city": "Hangzhou"})}
        reason, message = "tool_calls", {"tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
    choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", "content": None, **message}}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    head = {"id": f"c{len(body['messages'])}", "object": "chat.completion", "created": 1, "model": body["model"]}
    return web.json_response({**head, "choices": [choice], "usage": usage})


@pytest.mark.parametrize(
    ("example", "package"),
    [
        ("openai", "openai"),
        ("openai_agents", "agents"),
        ("langchain", "langchain"),
        ("llamaindex", "llama_index"),
        ("pydantic_ai", "pydantic_ai"),
    ],
)
def test_the_framework_lists_and_calls_a_tool(tenant, upstream, example, package):
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed. Run: uv sync --group frameworks")
    tenant.tool("weather.now", upstream.answer("/weather", {"temp": 21.5}), description="Weather", parameters=CITY)
    tenant.tool("admin_only", upstream.url)
    upstream.handlers["/v1/chat/completions"] = model
    variables = clean_environment(
        AGENT_REACH_URL=tenant.url,
        AGENT_REACH_KEY=tenant.app("assistant", can_call=["weather.*"]),
        OPENAI_BASE_URL=f"{upstream.url}/v1",
        OPENAI_API_BASE=f"{upstream.url}/v1",
        OPENAI_API_KEY="unused",
        MODEL="scripted",
        NO_PROXY="127.0.0.1",
        **NO_UPLOADS,
    )
    command = [sys.executable, EXAMPLES / f"with_{example}.py", "How warm is it in Hangzhou?"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=150)

    assert done.returncode == 0, done.stderr
    assert "The tool said" in done.stdout and "21.5" in done.stdout
    [offered] = upstream.seen[0].json["tools"]
    assert offered["function"]["parameters"]["properties"]["city"]["type"] == "string"
    [call] = tenant.calls(target="weather.now")
    assert (call["caller"], call["status"]) == ("assistant", "succeeded")
    assert upstream.seen[1].target == "/weather?city=Hangzhou"
