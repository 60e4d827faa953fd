"""Starting a server, and checking on it."""

import os
from pathlib import Path
from typing import Annotated

import typer

from agent_reach.cli.remote import Data, Remote, Url
from agent_reach.folder import DEFAULT_DATA
from agent_reach.model.errors import ReachError


def serve(
    config: Annotated[
        Path | None, typer.Option(envvar="AGENT_REACH_CONFIG", help="A YAML or JSON file to load.")
    ] = None,
    data: Data = DEFAULT_DATA,
    host: Annotated[str | None, typer.Option(help="The address to listen on.  [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on.  [default: 8080]")] = None,
    workers: Annotated[int | None, typer.Option(help="How many processes serve, in a cluster.  [default: 1]")] = None,
) -> None:
    """Run the server."""
    from agent_reach import serving
    from agent_reach.settings import load_settings

    settings = load_settings(data=data, host=host, port=port, workers=workers)
    if settings.workers == 1:
        serving.run(serving.serve(settings, config, os.environ))
    else:
        from agent_reach.workers import supervise

        supervise(settings, config)


def init(file: Annotated[Path, typer.Argument(help="Where to write it.")] = Path("agent-reach.yaml")) -> None:
    """Write a commented starter configuration."""
    file = file / "agent-reach.yaml" if file.is_dir() else file
    try:
        with file.open("xb") as starter:
            starter.write((Path(__file__).parents[1] / "starter.yaml").read_bytes())
    except OSError as error:
        raise ReachError("misconfigured", f"{file} was not written: {error.strerror}.") from None
    print(f"Wrote {file}. Next:\n  agent-reach serve --config {file}\n  agent-reach call gateway_health")


def healthcheck(
    url: Url = None,
    data: Data = DEFAULT_DATA,
    port: Annotated[
        int | None, typer.Option(envvar="AGENT_REACH_PORT", help="Short for a --url on this machine.")
    ] = None,
) -> None:
    """Exit with 0 if the server is ready, else with 1. It needs no key."""
    status, answer = Remote(url or (f"http://127.0.0.1:{port}" if port else None), None, data).exchange(
        "GET", "/readyz"
    )
    if status != 200:
        raise ReachError("unavailable", f"Not ready: {answer.get('reason', status)}")
    print("ready")


def register(app: typer.Typer) -> None:
    for command in (serve, init, healthcheck):
        app.command()(command)
