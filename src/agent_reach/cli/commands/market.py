"""The tool market."""

from typing import Annotated, Any

import typer

from agent_reach.cli.display import show
from agent_reach.cli.remote import AsJson, Data, Key, Remote, Tenant, Url
from agent_reach.folder import DEFAULT_DATA

market = typer.Typer(help="Share tools between tenants: submit, review, subscribe, grant, revoke.")
Note = Annotated[str, typer.Option(help="For the other side to read.")]
_MARKET = "/v1/admin/market"


@market.callback(invoke_without_command=True)
def listings(
    context: typer.Context, as_json: AsJson = False, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA
) -> None:
    if context.invoked_subcommand is None:

        def of(state: str, field: str) -> Any:
            return lambda listing: (listing.get(state) or {}).get(field)

        columns = {"owner": "owner", "tool": "tool", "approved": of("approved", "version")}
        columns |= {"in review": of("submitted", "version"), "description": of("approved", "description")}
        show(Remote(url, key, data).pages(f"{_MARKET}/listings"), columns, as_json, "The market is empty.")


@market.command()
def subscriptions(as_json: AsJson = False, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA) -> None:
    """List your tenant's subscriptions, and those to its tools."""
    columns = {name: name for name in ("subscriber", "name", "owner", "tool", "state", "quota", "note")}
    show(Remote(url, key, data).pages(f"{_MARKET}/subscriptions"), columns, as_json, "No subscriptions.")


@market.command()
def submit(tool: str, tenant: Tenant = None, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA) -> None:
    """Submit a tool's current version for review."""
    Remote(url, key, data, tenant).json("POST", f"{_MARKET}/listings/{tool}")
    print(f"Submitted {tool}. An operator can now review it.")


@market.command()
def withdraw(tool: str, tenant: Tenant = None, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA) -> None:
    """Take a tool off the market, and end every subscription to it."""
    Remote(url, key, data, tenant).json("DELETE", f"{_MARKET}/listings/{tool}")
    print(f"Withdrew {tool}.")


@market.command()
def review(
    owner: str,
    tool: str,
    version: int,
    approve: Annotated[bool, typer.Option("--approve/--decline", help="The verdict.")],
    note: Note = "",
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Approve or decline a submitted version. `market --json` shows it in full."""
    verdict = "approve" if approve else "decline"
    Remote(url, key, data).json(
        "POST", f"{_MARKET}/reviews/{owner}/{tool}/{verdict}", {"version": version, "note": note}
    )
    print(f"{verdict.capitalize()}d version {version} of {tool}.")


@market.command()
def subscribe(
    owner: str,
    tool: str,
    name: Annotated[str | None, typer.Option(help="Its name in your tenant. Default: OWNER.TOOL.")] = None,
    note: Note = "",
    tenant: Tenant = None,
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Ask a tool's owner for a subscription."""
    wish = {"owner": owner, "tool": tool, "name": name, "note": note}
    print(f"Requested {Remote(url, key, data, tenant).json('POST', f'{_MARKET}/subscriptions', wish)['requested']}.")


@market.command()
def grant(
    subscriber: str,
    name: str,
    quota: Annotated[int, typer.Option(help="Calls a day.")],
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Grant a subscription to one of your tools, or change its quota."""
    Remote(url, key, data).json("POST", f"{_MARKET}/subscriptions/{subscriber}/{name}/grant", {"quota": quota})
    print(f"Granted {name} to {subscriber}, for {quota} calls a day.")


@market.command()
def revoke(subscriber: str, name: str, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA) -> None:
    """End a subscription to one of your tools, or decline a request."""
    Remote(url, key, data).json("POST", f"{_MARKET}/subscriptions/{subscriber}/{name}/revoke")
    print(f"Revoked {name} from {subscriber}.")


@market.command()
def unsubscribe(subscriber: str, name: str, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA) -> None:
    """Give up one of your own subscriptions."""
    Remote(url, key, data).json("DELETE", f"{_MARKET}/subscriptions/{subscriber}/{name}")
    print(f"Removed {name}.")


def register(app: typer.Typer) -> None:
    app.add_typer(market, name="market")
