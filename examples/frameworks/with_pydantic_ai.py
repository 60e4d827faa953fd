"""Pydantic AI, with the gateway as its MCP server."""

import os
import sys

from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.openai import OpenAIChatModel

headers = {"Authorization": f"Bearer {os.environ['AGENT_REACH_KEY']}"}
gateway = MCPToolset(f"{os.environ['AGENT_REACH_URL']}/mcp?names=vendor", headers=headers)
agent = Agent(OpenAIChatModel(os.environ["MODEL"]), toolsets=[gateway])
print(agent.run_sync(sys.argv[1]).output)
