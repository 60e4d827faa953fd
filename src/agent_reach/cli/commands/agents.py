"""The live table of agents."""

from typing import Any

import typer

from agent_reach.cli.display import printable, show
from agent_reach.cli.remote import AsJson, Data, Key, Remote, Tenant, Url
from agent_reach.folder import DEFAULT_DATA


def agents(
    tenant: Tenant = None, as_json: AsJson = False, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA
) -> None:
    """Show each agent: whether it is online, what it offers, and how it is doing."""
    table = Remote(url, key, data, tenant).json("GET", "/v1/admin/registry")

    def online(agent: dict[str, Any]) -> list[dict[str, Any]]:
        return [one for one in agent["instances"] if one["status"] == "online"]

    def mean(field: str, form: str) -> Any:
        return lambda agent: (
            format(sum(one[field] for one in online(agent)) / len(online(agent)), form) if online(agent) else ""
        )

    columns = {
        "agent": "name",
        "status": "status",
        "instances": lambda agent: len(online(agent)),
        "running": lambda agent: f"{agent['running']}/{agent['max_concurrent']}",
        "load": mean("load", ".2f"),
        "success": mean("success_rate", ".0%"),
        "ms": mean("latency_ms", ".1f"),
        "abilities": lambda agent: " ".join(agent["abilities"]),
    }
    show(table["items"], columns, as_json, "No agents are defined.")
    for queue in () if as_json else table["waiting"]:
        route = " ".join(filter(None, (queue["dest_agent"], *queue["abilities"], printable(queue["constraints"]))))
        print(printable(f"{queue['messages']} waiting for {route}"))


def register(app: typer.Typer) -> None:
    app.command()(agents)
