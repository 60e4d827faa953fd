"""Agent-Reach: one server through which AI agents reach tools and each other. This is its Python SDK."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agent_reach.client.agent import Agent
    from agent_reach.client.blocking import SyncClient
    from agent_reach.client.caller import Client
    from agent_reach.client.handlers import Context
    from agent_reach.client.results import CallError, Result

__version__ = "0.1.0"
__all__ = ["Agent", "CallError", "Client", "Context", "Result", "SyncClient"]

# Loaded on first use, so that the command line and sandboxed workers do not pay for an HTTP client.
_HOMES = {
    "Agent": "agent",
    "CallError": "results",
    "Client": "caller",
    "Context": "handlers",
    "Result": "results",
    "SyncClient": "blocking",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'agent_reach' has no attribute {name!r}")
    return getattr(import_module(f"agent_reach.client.{_HOMES[name]}"), name)
