"""JSON Schema, compiled once, with complaints that a model can act on."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import jsonschema_rs

from agent_reach.model.errors import ReachError
from agent_reach.model.wire import freeze
from agent_reach.rules.effort import BACKTRACK_LIMIT, Effort

_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=BACKTRACK_LIMIT)


class Schema:
    __slots__ = ("_effort", "_validator", "accepts", "pattern_size", "source")

    def __init__(self, source: dict[str, Any], place: str) -> None:
        self.source = source
        freeze(source, place)
        self._effort = Effort(source, place)
        self.pattern_size = self._effort.pattern_size
        try:
            # Complaints never quote a value: it may be one that a mask hides from the ledger.
            self._validator = jsonschema_rs.validator_for(
                source, offline=True, validate_formats=True, mask="the value", pattern_options=_PATTERNS
            )
        except ValueError as error:
            where = "".join(f".{step}" for step in getattr(error, "instance_path", ()))
            cause = getattr(error, "message", error)
            raise ReachError("invalid_definition", f"{place}{where}: not a valid JSON Schema: {cause}") from None
        self.accepts: Callable[[Any], bool] = self._validator.is_valid if self._effort.is_slight else self._accepts

    def refusal(self, target: str, value: Any) -> ReachError:
        message = f"{target} was not called: {self.complaints(value)}. Correct this and call again."
        return ReachError("invalid_arguments", message)

    def complaints(self, value: Any) -> str:
        if not self._effort.can_judge(value):
            return "checking so large a value against this schema would take too long; make it smaller"
        if self._effort.can_list_errors(value):
            return "; ".join(self._complaint(error) for error in islice(self._validator.iter_errors(value), 5))
        if not self._effort.branches:
            try:
                self._validator.validate(value)
            except jsonschema_rs.ValidationError as error:
                return self._complaint(error)
        return "the value does not fit the schema, and finding the place would take too long; try a smaller one"

    def _accepts(self, value: Any) -> bool:
        return self._effort.can_judge(value) and self._validator.is_valid(value)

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
