"""The code behind `files` tools. It keeps to its root by itself, and its sandbox holds nothing else either."""

# Importing pathlib would slow every fresh sandbox down.
# ruff: noqa: PTH103, PTH105, PTH108, PTH118, PTH120, PTH123, PTH208
from __future__ import annotations

import binascii
import os
import stat

PAGE = 1000


class Refusal(Exception):
    """A code and a message."""


def run(root: str, operation: str, path: str, max_bytes: int, content: str, base64: str, after: str) -> object:
    root = os.path.realpath(root)
    target = os.path.realpath(os.path.join(root, path))
    try:
        if os.path.commonpath([root, target]) != root:
            raise Refusal("forbidden", "That path leads outside the tool's folder. Give one relative to it.")
        if operation == "list":
            return listing(target, after)
        if operation == "read":
            return read(target, max_bytes)
        return write(target, binascii.a2b_base64(base64) if base64 else content.encode())
    except Refusal as refusal:
        return {"refused": refusal.args}
    except FileNotFoundError:
        return {"refused": ("not_found", "There is no such file or folder. List its folder to see what there is.")}
    except OSError as error:
        return {"refused": ("tool_error", f"That path cannot be used: {error.strerror}.")}


def listing(folder: str, after: str) -> object:
    names = sorted(name for name in os.listdir(folder) if name > after and name.isprintable())
    entries = []
    for name in names[:PAGE]:
        status = os.lstat(os.path.join(folder, name))
        kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
        kind = kinds.get(stat.S_IFMT(status.st_mode), "other")
        entries.append({"name": name, "type": kind, "bytes": status.st_size if kind == "file" else None})
    return {"entries": entries, "next": names[PAGE - 1] if len(names) > PAGE else None}


def read(path: str, max_bytes: int) -> object:
    require_file(path)
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise Refusal("output_too_large", f"The file is larger than the limit of {max_bytes:,} bytes.")
    try:
        return {"content": data.decode("utf-8-sig")}
    except UnicodeDecodeError:
        return {"base64": binascii.b2a_base64(data, newline=False).decode()}


def write(path: str, data: bytes) -> object:
    """Whole or not at all."""
    mode = require_file(path) if os.path.lexists(path) else 0o644
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = os.path.join(os.path.dirname(path), f".draft-{os.urandom(8).hex()}")
    os.umask(0)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        os.umask(0o022)
        if os.path.lexists(draft):
            os.unlink(draft)
    return {"bytes": len(data)}


def require_file(path: str) -> int:
    mode = os.lstat(path).st_mode
    if not stat.S_ISREG(mode):
        raise Refusal("invalid_arguments", "That path is not a file.")
    return mode & 0o777
