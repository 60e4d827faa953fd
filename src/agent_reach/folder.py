"""The data folder: the embedded database, the generated keys, and where the CLI finds the running server."""

import os
from pathlib import Path

DEFAULT_DATA = Path(".agent-reach")
DATABASE = "agent-reach.db"
ADMIN_KEY = "admin.key"
SECRET_KEY = "secret.key"
URL = "url"
LOCK = "lock"


def prepare(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(mode=0o700, parents=True)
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
    with draft.open("w") as file:
        file.write(value + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / name)
    return value
