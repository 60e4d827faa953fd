"""What a tool's code may use: its limits, and the folders, hosts and secrets that it is granted."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from agent_reach.model.shapes import EnvName, HostPath, Name, Shape

Risk = Literal["low", "high"]

_IMAGE = re.compile(r"([A-Za-z0-9][\w./:-]*@)?sha256:[0-9a-f]{64}", re.ASCII)
_HOST = re.compile(r"((?:\*\.)?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?")
INTERPRETER = re.compile(r"(python|pypy|node|nodejs|bun|ruby|perl|php|sh|bash|dash|zsh)[\d.]*")


def host_and_port(entry: str) -> tuple[str, int | None]:
    match = _HOST.fullmatch(entry.lower())
    if match is None or not 0 < int(match[2] or 1) < 65536:
        raise ValueError("give a host, as in api.example.com, *.example.com or 10.0.0.5:8443, and not a URL")
    return match[1].strip("[]"), int(match[2]) if match[2] else None


def script_index(command: tuple[str, ...]) -> int | None:
    """Where the script is in a command such as `node --no-warnings server.js`."""
    if INTERPRETER.fullmatch(Path(command[0]).name):
        for index, word in enumerate(command[1:], 1):
            if word in ("-c", "-m", "--eval"):
                break
            if not word.startswith("-"):
                return index
    return None


def _host(entry: str) -> str:
    host_and_port(entry)
    return entry.lower()


def _pinned(image: str) -> str:
    if _IMAGE.fullmatch(image):
        return image
    name = image if re.fullmatch(r"\w[\w./:-]{0,200}", image) else "IMAGE"
    raise ValueError(
        "a tag can change, so name the image by its digest. This prints it: "
        f"podman image inspect --format '{{{{index .RepoDigests 0}}}}' {name}"
    )


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it cannot contain a NUL character")
    return text


def _program_from_the_file(program: str, info: ValidationInfo) -> str:
    base = (info.context or {}).get("base")
    return str(Path(base, program)) if base is not None and "/" in program else program


def _from_the_file(command: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    if not command:
        raise ValueError("name a program, as in [sort, --unique]")
    base, index = (info.context or {}).get("base"), script_index(command)
    words = [_program_from_the_file(command[0], info), *command[1:]]
    if base is not None and index is not None and len(words[index]) < 256 and Path(base, words[index]).is_file():
        words[index] = str(Path(base, words[index]))
    return tuple(words)


Word = Annotated[str, AfterValidator(_without_nul)]
Program = Annotated[Word, AfterValidator(_program_from_the_file)]
"""A name on the PATH, or a path. A relative one starts at the config file."""
Command = Annotated[tuple[Word, ...], AfterValidator(_from_the_file)]
"""An argument list. A relative path to the program, or to an interpreter's script, starts at the config file."""


class Mount(Shape):
    """A file or folder of the host, which the code sees at the same path."""

    path: HostPath
    writable: bool = False


class SecretSource(Shape):
    key_env: EnvName | None = Field(None, alias="keyEnv")
    secret: Name | None = None


class Sandbox(Shape):
    memory_mb: Annotated[int, Field(ge=16, le=1_048_576)] = 512
    cpu: Annotated[float, Field(ge=0.01, le=1024)] | None = None  # In cores.
    processes: Annotated[int, Field(ge=1, le=32768)] | None = None  # Threads count too.
    scratch_mb: Annotated[int, Field(ge=1, le=1_048_576)] = 64
    network: tuple[Annotated[str, AfterValidator(_host)], ...] = ()
    mounts: tuple[Mount, ...] = ()
    image: Annotated[str, AfterValidator(_pinned)] | None = None
    backend: Literal["auto", "bubblewrap", "landlock", "process"] = "auto"

    @model_validator(mode="after")
    def _one_backend(self) -> Self:
        if self.image is not None and self.backend != "auto":
            raise ValueError("an `image` runs in a container; leave out `backend`")
        return self

    @property
    def has_effects(self) -> bool:
        """Whether the code can change anything that outlasts it."""
        return bool(self.network) or self.backend == "process" or any(mount.writable for mount in self.mounts)
