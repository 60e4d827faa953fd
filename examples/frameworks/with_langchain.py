"""LangChain, with the gateway as its MCP server."""

import asyncio
import os
import sys

from fastmcp import Client
from langchain.agents import create_agent
from langchain.mcp import MCPAdapter
from langchain_openai import ChatOpenAI


async def main(question):
    client = Client(f"{os.environ['AGENT_REACH_URL']}/mcp?names=vendor", auth=os.environ["AGENT_REACH_KEY"])
    async with MCPAdapter(client) as gateway:
        agent = create_agent(ChatOpenAI(model=os.environ["MODEL"]), await gateway.list_tools())
        result = await agent.ainvoke({"messages": [{"role": "user", "content": question}]})
    print(result["messages"][-1].text)


asyncio.run(main(sys.argv[1]))
