"""FastMCP in front of an HTTP API: PORT UPSTREAM KEY TOOLS."""

import sys

import httpx2
import uvicorn
from fastmcp import FastMCP
from fastmcp.server.auth import StaticTokenVerifier

port, upstream, key, count = sys.argv[1:]
city = {"name": "city", "in": "query", "required": True, "description": "The city's name", "schema": {"type": "string"}}
paths = {
    f"/weather/{number}": {
        "get": {
            "operationId": f"weather_{number}",
            "description": f"Current weather for a city, from station {number}",
            "parameters": [city],
            "responses": {"200": {"description": "The weather"}},
        }
    }
    for number in range(int(count))
}
server = FastMCP.from_openapi(
    {"openapi": "3.1.0", "info": {"title": "Weather", "version": "1"}, "paths": paths},
    client=httpx2.AsyncClient(base_url=upstream, trust_env=False),
    auth=StaticTokenVerifier({key: {"client_id": "bench", "scopes": []}}),
)
app = server.http_app(stateless_http=True, json_response=True)
uvicorn.run(app, port=int(port), loop="uvloop", http="httptools", log_level="error", access_log=False)
