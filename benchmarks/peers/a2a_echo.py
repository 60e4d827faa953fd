"""An agent that says it back: `PORT` serves it with a2a-sdk, and `PORT URL KEY` joins it to Agent-Reach instead."""

import asyncio
import sys

import uvicorn
import uvloop
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCard, Artifact, Task
from starlette.applications import Starlette

from agent_reach import Agent

NAME = "bench.echo.a2a.v1"


class Echo(AgentExecutor):
    async def execute(self, context, event_queue):
        ids = {"id": context.task_id, "context_id": context.context_id}
        made = Artifact(artifact_id="a", parts=context.message.parts)
        await event_queue.enqueue_event(Task(**ids, status={"state": "TASK_STATE_COMPLETED"}, artifacts=[made]))

    async def cancel(self, context, event_queue):
        raise NotImplementedError


def serve(port):
    way = {"url": f"http://127.0.0.1:{port}/", "protocol_binding": "JSONRPC", "protocol_version": "1.0"}
    card = AgentCard(name="echo", supported_interfaces=[way], skills=[{"id": "echo", "name": "echo"}])
    handler = DefaultRequestHandler(agent_executor=Echo(), task_store=InMemoryTaskStore(), agent_card=card)
    app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])
    uvicorn.run(app, port=port, log_level="error")


async def join(port, url, key):
    agent = Agent(NAME, url=url, key=key, max_concurrent=64)

    @agent.ability("echo")
    async def echo(text: str) -> str:
        return text

    # The open port says that the agent has registered.
    async with agent, await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", port) as ready:
        await ready.serve_forever()


if __name__ == "__main__":
    port, *gateway = sys.argv[1:]
    uvloop.run(join(int(port), *gateway)) if gateway else serve(int(port))
