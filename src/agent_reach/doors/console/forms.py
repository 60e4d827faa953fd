"""Reading what people type into forms."""

import asyncio
from typing import Any

from agent_reach.model.errors import ReachError
from agent_reach.model.text import read_document


async def mapping(text: str, label: str) -> dict[str, Any]:
    """A field that holds YAML or JSON."""
    value = await asyncio.to_thread(read_document, text.encode(), label)
    if value is not None and not isinstance(value, dict):
        raise ReachError("invalid_definition", f"{label}: this should be a mapping of keys to values.")
    return value or {}


def filled(form: dict[str, str], *names: str) -> dict[str, Any]:
    return {name: form[name].strip() for name in names if form.get(name, "").strip()}


def merged(base: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in base.keys() & more.keys() if isinstance(base[key], dict) and isinstance(more[key], dict)}
    return base | more | {key: merged(base[key], more[key]) for key in both}


def auth_of(form: dict[str, str]) -> dict[str, Any]:
    return {"auth": {"type": form.get("auth_type"), "secret": form["secret"]}} if form.get("secret") else {}
