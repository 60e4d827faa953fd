"""The data folder: the embedded database, the generated keys, and where the CLI finds the running server."""

import os
from pathlib import Path

DEFAULT_DATA = Path(".agent-reach")
DATABASE = "agent-reach.db"
ADMIN_KEY = "admin.key"
SECRET_KEY = "secret.key"
URL = "url"
LOCK = "lock"
MOVED = "moved"


def prepare(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        keep(folder, ".gitignore", "*")


def recall(folder: Path, name: str) -> str | None:
    try:
        return (folder / name).read_text().strip() or None
    except FileNotFoundError:
        return None


def keep(folder: Path, name: str, value: str) -> str:
    """Write a value that only this user can read, whole or not at all."""
    draft = folder / f"{name}.{os.getpid()}.new"
    draft.touch(mode=0o600)
    draft.write_text(value + "\n")
    publish(draft, folder / name)
    return value


def publish(draft: Path, path: Path) -> None:
    """Give a finished file its name, once it is on disk."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.replace(path)
