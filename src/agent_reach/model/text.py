"""Reading the YAML and JSON that people write, into plain JSON values."""

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from agent_reach.model.errors import ReachError
from agent_reach.model.wire import MAX_DEPTH, too_deep

MAX_DOCUMENT_BYTES = 32 * 1024 * 1024
_MAX_VALUES = 5_000_000
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.CSafeLoader):
    """YAML 1.2 scalars: `no`, `on`, `12:30`, `007` and dates stay text. Keys are text, and may not repeat."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if getattr(node, "flat", False):
            return
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(
                    None, None, "a key must be text; quote a value that opens with {", key.start_mark
                )
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"the key {key.value!r} appears twice", key.start_mark)
            seen.add(key.value)
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
        super().flatten_mapping(node)
        node.flat = True  # type: ignore[attr-defined]


for _tag, _pattern, _first in (
    ("null", r"~|null|Null|NULL|", ["~", "n", "N", ""]),
    ("bool", r"true|True|TRUE|false|False|FALSE", list("tTfF")),
    ("int", r"[-+]?(0|[1-9][0-9]*)", list("-+0123456789")),
    ("float", r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?", list("-+.0123456789")),
    ("merge", r"<<", ["<"]),
):
    _Loader.add_implicit_resolver(_TAG + _tag, re.compile(rf"(?:{_pattern})\Z"), _first)


def file_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_DOCUMENT_BYTES + 1)
    except OSError as error:
        raise ReachError("invalid_definition", f"{path} cannot be read: {error.strerror}.") from None


def read_file(path: Path) -> Any:
    return read_document(file_bytes(path), path.name)


def read_document(data: bytes, name: str) -> Any:
    """Parse a file's bytes: as JSON if its name says so, else as YAML."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise ReachError("too_large", f"{name} is larger than {MAX_DOCUMENT_BYTES // 2**20} MB.")
    try:
        if name.lower().endswith(".json"):
            return json.loads(data, object_pairs_hook=_unique_keys, parse_constant=_no_constant)
        _check_size(data, name)
        return yaml.load(data, _Loader)
    except RecursionError:
        raise too_deep(name) from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        cause = " ".join(filter(None, (error.context, error.problem)))
        hint = (
            " Indent with spaces, not tabs." if mark and b"\t" in b"".join(data.splitlines()[mark.line :][:1]) else ""
        )
        raise ReachError("invalid_definition", f"{name}{where}: {cause}.{hint}") from None
    except (yaml.reader.ReaderError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise ReachError("invalid_definition", f"{name} is not UTF-8 text ({cause}). Save it as UTF-8.") from None
    except ValueError as error:
        raise ReachError("invalid_definition", f"{name}: {error}.") from None


def _check_size(data: bytes, name: str) -> None:
    """Refuse what would exhaust the stack or, through aliases, the memory, before any of it is built."""
    values = 0
    open_collections: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = size = 1 + len(event.value) // 64
            values += size
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            anchored[event.anchor] = _MAX_VALUES  # An alias inside its own anchor never ends.
            values += 1
            if len(open_collections) > MAX_DEPTH:
                raise too_deep(name)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            anchored[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += anchored.get(event.anchor, 0)
        if values > _MAX_VALUES:
            raise ReachError("too_large", f"{name} has more than {_MAX_VALUES:,} values once its aliases are expanded.")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice in one object")
        mapping[key] = value
    return mapping


def _no_constant(word: str) -> None:
    raise ValueError(f"{word} is not a JSON value")
