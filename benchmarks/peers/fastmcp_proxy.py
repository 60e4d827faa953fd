"""FastMCP in front of an MCP server, over one connected client: PORT UPSTREAM KEY."""

import sys

import uvicorn
import uvloop
from fastmcp import Client
from fastmcp.server import create_proxy
from fastmcp.server.auth import StaticTokenVerifier


async def main(port, upstream, key):
    async with Client(upstream) as client:
        proxy = create_proxy(client, auth=StaticTokenVerifier({key: {"client_id": "bench", "scopes": []}}))
        app = proxy.http_app(stateless_http=True, json_response=True)
        config = uvicorn.Config(app, port=int(port), http="httptools", log_level="error", access_log=False)
        await uvicorn.Server(config).serve()


uvloop.run(main(*sys.argv[1:]))
