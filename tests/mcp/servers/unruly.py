"""A stdio server of a handshake revision that starts at once, and misbehaves on demand."""

import json
import os
import sys
import time
import uuid
from pathlib import Path

ME = uuid.uuid4().hex
TOOLS = ("who", "crash", "hang", "huge", "chatter", "read", "ask", "hold")
asking = {}


def send(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def call(number, name, arguments):
    text = ME
    if name == "crash":
        sys.exit("the disk is on fire")
    elif name == "hang":
        time.sleep(600)
    elif name == "huge":
        text = "x" * 3_000_000
    elif name == "chatter":
        print("a banner, where only JSON belongs", flush=True)
        print(f"logging in with {os.environ.get('TOKEN')}", file=sys.stderr, flush=True)
        text = json.dumps(dict(os.environ))
    elif name == "read":
        text = Path(arguments["path"]).read_text() if Path(arguments["path"]).exists() else "absent"
    elif name == "ask":
        asking[f"q{number}"] = number
        schema = {"type": "object", "properties": {}}
        return send(
            id=f"q{number}", method="elicitation/create", params={"message": "Sure?", "requestedSchema": schema}
        )
    elif name == "hold":
        return print("holding", file=sys.stderr, flush=True)
    return send(id=number, result={"content": [{"type": "text", "text": text}]})


for line in sys.stdin:
    message = json.loads(line)
    number, method = message.get("id"), message.get("method")
    if method == "initialize":
        info = {"name": "unruly", "version": "1"}
        send(id=number, result={"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}, "serverInfo": info})
    elif method == "tools/list":
        send(id=number, result={"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]})
    elif method == "tools/call":
        call(number, message["params"]["name"], message["params"]["arguments"])
    elif method is None:
        send(id=asking.pop(number), result={"content": [{"type": "text", "text": line}]})
    elif number is not None:
        send(id=number, error={"code": -32601, "message": "Method not found"})
