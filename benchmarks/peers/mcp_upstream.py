"""An MCP server of both eras that does as little as it can: PORT TOOLS ANSWER, or `stdio` for the port."""

import json
import os
import sys

port, count, answer = sys.argv[1:]
city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [
    {
        "name": f"weather_{number}",
        "description": f"Current weather for a city, from station {number}",
        "inputSchema": city,
        "annotations": {"readOnlyHint": True},
    }
    for number in range(int(count))
]
hints, hello = {"ttlMs": 60_000, "cacheScope": "public"}, {"capabilities": {"tools": {}}}
results = {
    "initialize": hello | {"protocolVersion": "2025-11-25", "serverInfo": {"name": "weather", "version": "1"}},
    "server/discover": hello | hints | {"supportedVersions": ["2026-07-28"]},
    "tools/list": hints | {"tools": tools},
    "tools/call": {"content": [{"type": "text", "text": answer}], "isError": False},
}
replies = {method: '"result":' + json.dumps(one | {"resultType": "complete"}) for method, one in results.items()}
unknown = '"error":{"code":-32601,"message":"Method not found"}'


def reply_to(data):
    message = json.loads(data)
    if "id" not in message:
        return b""
    return f'{{"jsonrpc":"2.0","id":{json.dumps(message["id"])},{replies.get(message["method"], unknown)}}}\n'.encode()


async def app(scope, receive, send):
    body = reply_to((await receive())["body"]) if scope["method"] == "POST" else b""
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    status = 200 if body else 202 if scope["method"] == "POST" else 405
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if port == "stdio":
    os.sched_setaffinity(0, {1})  # It would inherit the gateway's core.
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(reply_to(line))
        sys.stdout.buffer.flush()
else:
    import uvicorn

    uvicorn.run(
        app, port=int(port), loop="uvloop", http="httptools", lifespan="off", log_level="error", access_log=False
    )
