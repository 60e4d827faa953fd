"""JSON Schema, compiled once, with complaints that a model can act on."""

from itertools import islice
from typing import Any

import jsonschema_rs

from agent_reach.model.errors import ReachError

_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)


class Schema:
    __slots__ = ("_validator", "accepts", "source")

    def __init__(self, source: dict[str, Any], place: str) -> None:
        self.source = source
        try:
            # Complaints never quote a value: it may be one that a mask hides from the ledger.
            self._validator = jsonschema_rs.validator_for(
                source, offline=True, validate_formats=True, mask="the value", pattern_options=_PATTERNS
            )
        except ValueError as error:
            where = "".join(f".{step}" for step in getattr(error, "instance_path", ()))
            cause = getattr(error, "message", error)
            raise ReachError("invalid_definition", f"{place}{where}: not a valid JSON Schema: {cause}") from None
        self.accepts = self._validator.is_valid

    def refusal(self, target: str, value: Any) -> ReachError:
        message = f"{target} was not called: {self.complaints(value)}. Correct this and call again."
        return ReachError("invalid_arguments", message)

    def complaints(self, value: Any) -> str:
        return "; ".join(self._complaint(error) for error in islice(self._validator.iter_errors(value), 5))

    def _complaint(self, error: jsonschema_rs.ValidationError) -> str:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
        text = f"{path.lstrip('.')[:200]}: {error.message[:400]}" if path else error.message[:400]
        broken: Any = self.source
        for step in error.schema_path[:-1]:
            broken = broken.get(step) if isinstance(broken, dict) else None
        if isinstance(broken, dict):
            if error.schema_path[-1:] == ["additionalProperties"]:
                text += f" (the known ones are: {', '.join(broken.get('properties', ()))[:400] or 'none'})"
            elif error.schema_path[-1:] == ["enum"]:
                text += f" (the choices are: {', '.join(map(str, broken.get('enum', ())))[:400]})"
            elif path and isinstance(broken.get("description"), str):
                text += f" ({broken['description'][:200]})"
        return text
