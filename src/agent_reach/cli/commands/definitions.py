"""Loading definitions, listing them, and switching them off."""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from agent_reach.cli.display import print_json, printable, show, when
from agent_reach.cli.remote import AsJson, Data, Key, Remote, Tenant, Url
from agent_reach.folder import DEFAULT_DATA

_SIGNS = {"create": "+", "update": "~", "delete": "-"}


class Switchable(StrEnum):
    tool = "tool"
    source = "source"
    ability = "ability"
    app = "app"
    agent = "agent"
    user = "user"
    model = "model"

    @property
    def kind(self) -> str:
        return "abilities" if self is Switchable.ability else f"{self}s"


def apply(
    file: Annotated[Path, typer.Argument(help="A configuration, or one tool, in YAML or JSON.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove what came from a file and is not in this one.")
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Load a configuration into the running server, entirely or not at all."""
    from agent_reach.model.text import file_bytes

    options = {"dry_run": dry_run, "prune": prune, "base": file.resolve().parent, "filename": file.name}
    answer = Remote(url, key, data).json("POST", "/v1/admin/apply", file_bytes(file), **options)
    if as_json:
        return print_json(answer)
    for change in answer["changes"]:
        tenant = "" if change["tenant"] in (None, "default") else f" in {change['tenant']}"
        print(
            printable(
                f"{_SIGNS[change['action']]} {change['kind']}/{change['name']}{tenant} (version {change['version']})"
            )
        )
        if change["before"] and change["after"]:
            for line in _differences("", change["before"], change["after"]):
                print(f"    {line}")
    count = len(answer["changes"])
    return print(
        f"{count} change{'s' * (count != 1)}{' would be made' if dry_run else ' made'}." if count else "No changes."
    )


def _differences(place: str, before: Any, after: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in dict.fromkeys((*before, *after)):
            yield from _differences(f"{place}.{name}".lstrip("."), before.get(name), after.get(name))
    elif before != after:
        yield f"{printable(place)}: {printable(before) or '(default)'} → {printable(after) or '(default)'}"


def tools(
    query: Annotated[str | None, typer.Argument(help="List the best matches for these words first.")] = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """List the tools and abilities that the key may call; for an admin key, all that are defined."""
    remote = Remote(url, key, data, tenant, admin=False)
    found = {tool["name"]: tool for tool in remote.json("GET", "/v1/tools", query=query)["tools"]}
    columns = {"name": "name", "description": "description"}
    if query is None and remote.exchange("GET", "/v1/admin/tools", limit=1)[0] == 200:
        for tool in remote.pages("/v1/admin/tools"):
            found[tool["name"]] = tool | {"state": tool.get("problem") or ("disabled" if tool["disabled"] else "ready")}
        found, columns = (
            dict(sorted(found.items())),
            {"name": "name", "version": "version", "state": "state", **columns},
        )
    show(list(found.values()), columns, as_json, "No tools.")


def changes(
    tenant: Tenant = None,
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 30,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Show who changed which definition, and when."""
    items = Remote(url, key, data, tenant).json("GET", "/v1/admin/changes", limit=limit)["items"]
    plain = {name: name for name in ("action", "tenant", "kind", "name", "version")}
    show(
        items, {"time": lambda change: when(change["changed_at"]), "by": "changed_by", **plain}, as_json, "No changes."
    )


def disable(
    kind: Switchable, name: str, tenant: Tenant = None, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA
) -> None:
    """The kill switch: refuse something's calls, and cancel those under way."""
    Remote(url, key, data, tenant).json("POST", f"/v1/admin/{kind.kind}/{name}/disable")
    print(f"Disabled the {kind} {name}.")


def enable(
    kind: Switchable, name: str, tenant: Tenant = None, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA
) -> None:
    """Lift a kill switch."""
    Remote(url, key, data, tenant).json("POST", f"/v1/admin/{kind.kind}/{name}/enable")
    print(f"Enabled the {kind} {name}.")


def register(app: typer.Typer) -> None:
    for command in (apply, tools, changes, disable, enable):
        app.command()(command)
