"""The OpenAI Agents SDK, with the gateway as its MCP server."""

import asyncio
import os
import sys

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI


async def main(question):
    set_tracing_disabled(True)  # Otherwise the SDK uploads each call's arguments and result to OpenAI.
    where = {
        "url": f"{os.environ['AGENT_REACH_URL']}/mcp?names=vendor",
        "headers": {"Authorization": f"Bearer {os.environ['AGENT_REACH_KEY']}"},
        "timeout": 60,
    }
    async with MCPServerStreamableHttp(where, client_session_timeout_seconds=60) as gateway:
        model = OpenAIChatCompletionsModel(os.environ["MODEL"], AsyncOpenAI())
        result = await Runner.run(Agent("assistant", model=model, mcp_servers=[gateway]), question)
    print(result.final_output)


asyncio.run(main(sys.argv[1]))
