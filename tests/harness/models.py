"""A scripted server that speaks the OpenAI chat API. No real model is behind it."""

import asyncio
import json

from aiohttp import web

USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}


def says(text):
    return {"role": "assistant", "content": text}


def calls(*wanted):
    """An answer that calls tools: each is a name and its arguments."""
    made = [
        {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(wanted)
    ]
    return {"role": "assistant", "content": None, "tool_calls": made}


def script(upstream, *messages, path="/v1", piece=3, stop_after=None, then="hang"):
    """Answer with each message in turn, and then with the last. Returns the base URL.

    A stream comes in pieces of `piece` characters. After `stop_after` chunks it does as `then` says: hang or drop.
    """
    left = list(messages)

    async def handler(request):
        body = await request.json()
        message = left.pop(0) if len(left) > 1 else left[0]
        reason = "tool_calls" if message.get("tool_calls") else "stop"
        head = {"id": f"chatcmpl-{len(upstream.seen)}", "created": 1, "model": body["model"]}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": reason}
            return web.json_response({**head, "object": "chat.completion", "choices": [choice], "usage": USAGE})
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in _deltas(message, piece)]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
        if body.get("stream_options", {}).get("include_usage"):
            chunks.append({"choices": [], "usage": USAGE})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for number, chunk in enumerate(chunks):
            if number == stop_after:
                if then == "hang":
                    await asyncio.Event().wait()
                return response
            text = json.dumps({**head, "object": "chat.completion.chunk", **chunk})
            await response.write(f": alive\r\n\r\ndata: {text}\r\n\r\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response

    upstream.handlers[f"{path}/chat/completions"] = handler
    return upstream.url + path


def _deltas(message, piece):
    def pieces(text):
        return [text[start : start + piece] for start in range(0, len(text), piece)]

    yield {"role": "assistant", "content": ""}
    yield from ({"content": text} for text in pieces(message["content"] or ""))
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {
            "tool_calls": [{**call, "index": index, "function": {"name": call["function"]["name"], "arguments": ""}}]
        }
        for text in pieces(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
