"""Keys and secrets."""

import sys
from typing import Annotated, Any

import typer

from agent_reach.cli.display import print_json, show, when
from agent_reach.cli.remote import AsJson, Data, Key, Remote, Tenant, Url
from agent_reach.folder import DEFAULT_DATA
from agent_reach.model.errors import ReachError, suggest

Owner = Annotated[
    str, typer.Argument(help="The name of an app, an agent or an admin; `admins/NAME` if it is ambiguous.")
]
keys = typer.Typer(help="List, issue, rotate and revoke keys.")
secrets = typer.Typer(help="List, store and delete upstream secrets. They cannot be read back.")


def _owners(remote: Remote) -> list[str]:
    return [
        f"{kind}/{one['name']}" for kind in ("apps", "agents", "admins") for one in remote.pages(f"/v1/admin/{kind}")
    ]


def _keys_path(remote: Remote, name: str) -> str:
    owners = _owners(remote)
    fitting = [owner for owner in owners if name in (owner, owner.partition("/")[2])]
    if len(fitting) > 1:
        raise ReachError("conflict", f"Say which: {' or '.join(fitting)}.")
    if not fitting:
        hint = suggest(name, (owner.partition("/")[2] for owner in owners))
        raise ReachError("not_found", f"There is no app, agent or admin {name!r}.{hint}")
    return f"/v1/admin/{fitting[0]}/keys"


def _print_key(issued: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(issued)
    print(f"The key {issued['id']} is shown only this once:", file=sys.stderr)
    return print(issued["key"])


@keys.callback(invoke_without_command=True)
@keys.command("list")
def list_keys(
    context: typer.Context,
    tenant: Tenant = None,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """List, issue, rotate and revoke keys."""
    if context.invoked_subcommand is None:
        remote = Remote(url, key, data, tenant)
        items = [
            {"owner": owner, **one} for owner in _owners(remote) for one in remote.pages(f"/v1/admin/{owner}/keys")
        ]
        plain = {name: name for name in ("owner", "id", "source", "state")}
        show(
            items,
            {**plain, "expires": lambda one: when(one["expires_at"])},
            as_json,
            "No keys. Issue one with `keys issue`.",
        )


@keys.command()
def issue(
    owner: Owner,
    tenant: Tenant = None,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Print a new key. The owner's other keys keep working."""
    remote = Remote(url, key, data, tenant)
    _print_key(remote.json("POST", _keys_path(remote, owner)), as_json)


@keys.command()
def rotate(
    owner: Owner,
    grace: Annotated[float, typer.Option(help="Seconds for which the old keys still work.")] = 0,
    tenant: Tenant = None,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Print a new key, and end the owner's others."""
    remote = Remote(url, key, data, tenant)
    _print_key(remote.json("POST", _keys_path(remote, owner) + "/rotate", grace=grace), as_json)


@keys.command()
def revoke(
    owner: Owner, key_id: str, tenant: Tenant = None, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA
) -> None:
    """Revoke one key for good, by the id that `keys` shows."""
    remote = Remote(url, key, data, tenant)
    remote.json("DELETE", f"{_keys_path(remote, owner)}/{key_id}")
    print(f"Revoked {key_id}.")


@secrets.callback(invoke_without_command=True)
@secrets.command("list")
def list_secrets(
    context: typer.Context,
    tenant: Tenant = None,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """List the stored secrets, without their values."""
    if context.invoked_subcommand is None:
        columns: Any = {"name": "name", "origins": lambda one: " ".join(one["origins"]), "by": "changed_by"}
        columns["changed"] = lambda one: when(one["changed_at"])
        show(Remote(url, key, data, tenant).pages("/v1/admin/secrets"), columns, as_json, "No secrets.")


@secrets.command("set")
def set_secret(
    name: str,
    origin: Annotated[
        list[str], typer.Option(help="Where it may be sent, such as https://api.example.com. Repeatable.")
    ],
    tenant: Tenant = None,
    url: Url = None,
    key: Key = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Store a secret, read from standard input so that it stays out of the shell's history."""
    value = (
        typer.prompt("Value", hide_input=True) if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    )
    stored = Remote(url, key, data, tenant).json(
        "PUT", f"/v1/admin/secrets/{name}", {"value": value.rstrip("\r\n"), "origins": origin}
    )
    print(f"Stored {name}, for {' and '.join(stored['origins'])} only.")


@secrets.command()
def delete(name: str, tenant: Tenant = None, url: Url = None, key: Key = None, data: Data = DEFAULT_DATA) -> None:
    """Delete a secret that no tool uses."""
    Remote(url, key, data, tenant).json("DELETE", f"/v1/admin/secrets/{name}")
    print(f"Deleted {name}.")


def register(app: typer.Typer) -> None:
    app.add_typer(keys, name="keys")
    app.add_typer(secrets, name="secrets")
