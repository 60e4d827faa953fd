"""LlamaIndex, with the gateway as its MCP server."""

import asyncio
import os
import sys

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai_like import OpenAILike
from llama_index.tools.mcp import BasicMCPClient, McpToolSpec


async def main(question):
    headers = {"Authorization": f"Bearer {os.environ['AGENT_REACH_KEY']}"}
    gateway = BasicMCPClient(f"{os.environ['AGENT_REACH_URL']}/mcp?names=vendor", headers=headers)
    model = OpenAILike(
        model=os.environ["MODEL"],
        api_base=os.environ.get("OPENAI_BASE_URL"),
        is_chat_model=True,
        is_function_calling_model=True,
    )
    agent = FunctionAgent(tools=await McpToolSpec(gateway).to_tool_list_async(), llm=model, streaming=False)
    print(await agent.run(question))


asyncio.run(main(sys.argv[1]))
