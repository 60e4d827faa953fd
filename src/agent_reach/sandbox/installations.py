"""What a program needs to see in order to run: the system's libraries, and its own installation."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cachetools.func import ttl_cache

from agent_reach.model.sandbox import script_index
from agent_reach.sandbox.launch import CannotRun
from agent_reach.sandbox.modules import sources_of

# Never a whole prefix: applications and their settings live in places such as /usr/src and /usr/local/etc.
_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "share")
_ETC = (
    "alternatives", "fonts", "ld.so.cache", "localtime", "mime.types", "pki/ca-trust", "pki/tls/certs", "ssl/certs",
    "ssl/openssl.cnf",
)  # fmt: skip
_SYSTEM = (
    *(Path(prefix, part) for prefix in ("/usr", "/usr/local", "/") for part in _PARTS),
    *(Path("/etc", name) for name in _ETC),
)
_SEARCH = ("/usr/local/bin", "/usr/bin", "/bin")


@dataclass(frozen=True)
class Installation:
    command: tuple[str, ...]
    paths: tuple[Path, ...]
    """To be readable, each at its own path. None lies within another."""
    search: str
    """The PATH inside."""


def system_paths() -> list[Path]:
    return [path for path in _SYSTEM if path.exists()]


def locate(program: str) -> Path:
    found = shutil.which(program)
    if found is None:
        where = "is not an executable file" if "/" in program else "is not on the PATH"
        raise CannotRun(f"{program} {where} of the host that runs tools.")
    return Path(os.path.normpath(Path(found).absolute()))


@ttl_cache(maxsize=1024, ttl=2)
def installation_of(command: tuple[str, ...]) -> Installation:
    words, search = [str(locate(command[0])), *command[1:]], list[str]()
    paths = list(_of_program(Path(words[0]), search))
    index = script_index(command)
    if index is not None and words[index].startswith("/") and os.path.isfile(words[index]):  # noqa: PTH113
        words[index] = os.path.realpath(words[index])
        paths += _of_script(Path(words[index]))
    return Installation(tuple(words), outermost(paths), ":".join(dict.fromkeys([*search, *_SEARCH])))


def outermost(paths: list[Path]) -> tuple[Path, ...]:
    kept: list[Path] = []
    for path in sorted(set(paths)):
        if path.exists() and not any(path.is_relative_to(other) for other in (*_SYSTEM, *kept)):
            kept.append(path)
    return tuple(kept)


def _of_program(program: Path, search: list[str], depth: int = 0) -> Iterator[Path]:
    search.append(str(program.parent))
    hop = program
    while True:
        yield hop
        yield from _of_prefix(hop.parent.parent)
        yield from _node_modules_around(hop)
        if not hop.is_symlink():
            break
        hop = Path(os.path.normpath(hop.parent / hop.readlink()))
    if depth < 3 and (interpreter := _interpreter_of(program)):
        yield from _of_script(program.resolve())
        yield from _of_program(locate(interpreter), search, depth + 1)


def _of_prefix(prefix: Path) -> Iterator[Path]:
    settings = prefix / "pyvenv.cfg"
    if settings.is_file():
        yield settings
        if home := re.search(r"^home *= *(/.+)$", settings.read_text(errors="replace"), re.MULTILINE):
            yield from _of_prefix(Path(home[1]).parent)
    if settings.is_file() or (prefix / "conda-meta").is_dir() or any(prefix.glob("lib*/python3*/os.py")):
        yield from (prefix / part for part in ("bin", "lib", "lib64"))


def _of_script(script: Path) -> Iterator[Path]:
    yield script
    yield from _node_modules_around(script)
    if script.suffix == ".py":
        yield from sources_of(script)
    elif script.suffix in (".js", ".mjs", ".cjs", ".ts"):
        yield from (folder / name for folder in script.parents for name in ("node_modules", "package.json"))


def _node_modules_around(path: Path) -> list[Path]:
    return [folder for folder in path.parents if folder.name == "node_modules"]


def _interpreter_of(program: Path) -> str | None:
    try:
        with program.open("rb") as file:
            head = os.fsdecode(file.read(512))
    except OSError as error:
        raise CannotRun(f"{program} cannot be read: {error.strerror}.") from None
    # The second form is what pip and uv write when a venv's path is long or has a space.
    match = re.match(r"""#!/bin/sh\n'''exec' ["']?(/[^"'\n]+?)["']? "\$0\"""", head) or re.match(
        r"#! *(?:\S*/env +(?:-S +)?)?(\S+)", head
    )
    return match[1] if match else None
