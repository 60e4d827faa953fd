"""Seeded values that fit a JSON Schema."""

import base64
from re import _parser as regex

import jsonschema

_FORMATS = {
    "date-time": "2024-02-29T12:30:00Z",
    "date": "2024-02-29",
    "time": "12:30:00Z",
    "uuid": "123e4567-e89b-42d3-a456-426614174000",
    "email": "someone@example.com",
    "uri": "https://example.com/a?b=c&d",
    "url": "https://example.com/a?b=c&d",
    "byte": "aGVsbG8=",
}
_WORDS = ("plain", "two words", "a&b=c", "50%", "x+y", "naïve")


def example(schema, random, fullness):
    """`fullness` is the chance that an optional field is given."""
    validator = jsonschema.Draft202012Validator(schema)
    for attempt in range(40):
        value = _Maker(schema, random, fullness * 0.9**attempt).value(schema, 0)
        if validator.is_valid(value):
            return value
    raise AssertionError(f"no value fits: {jsonschema.exceptions.best_match(validator.iter_errors(value)).message}")


class _Maker:
    def __init__(self, root, random, fullness):
        self.root, self.random, self.fullness = root, random, fullness

    def flat(self, schema):
        schema = dict(schema)
        parts = list(schema.pop("allOf", ()))
        if "$ref" in schema:
            parts.append(self.root["$defs"][schema.pop("$ref").rpartition("/")[2]])
        for key in ("anyOf", "oneOf"):
            if choices := schema.pop(key, None):
                parts.append(self.random.choice([one for one in choices if one != {"type": "null"}] or choices))
        for part in map(self.flat, parts):
            both = {
                "properties": part.get("properties", {}) | schema.get("properties", {}),
                "required": [*part.get("required", ()), *schema.get("required", ())],
            }
            schema = part | schema | {key: value for key, value in both.items() if value}
        return schema

    def value(self, schema, depth):
        schema, random = self.flat(schema), self.random
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return random.choice([one for one in schema["enum"] if one is not None] or [None])
        kind = schema.get("type", "object" if "properties" in schema else "array" if "items" in schema else "string")
        kind = kind[0] if isinstance(kind, list) else kind
        if kind == "object":
            return self.object(schema, depth)
        if kind == "array":
            count = min(max(schema.get("minItems", 0), random.randint(1, 2) * (depth < 6)), schema.get("maxItems", 9))
            return [self.value(schema.get("items", {}), depth + 1) for _ in range(count)]
        if kind in ("integer", "number"):
            low = schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
            return int(min(max(low, 1), schema.get("maximum", 2**31)))
        if kind != "string":
            return random.random() < 0.5 if kind == "boolean" else None
        if "pattern" in schema:
            return self.matching(regex.parse(schema["pattern"]))
        word = random.choice(_WORDS)[: schema.get("maxLength")].ljust(schema.get("minLength", 0), "x")
        return _FORMATS.get(schema.get("format"), word)

    def object(self, schema, depth):
        fields, required = schema.get("properties", {}), schema.get("required", ())
        if fields.keys() >= {"base64", "filename"}:
            return {"base64": base64.b64encode(b"some\r\n--bytes").decode(), "filename": "a file.bin"}
        names = [name for name in fields if name not in required and self.random.random() < self.fullness / (1 + depth)]
        for name in names:
            names += [other for other in schema.get("dependentRequired", {}).get(name, ()) if other not in names]
        value = {name: self.value(fields.get(name, {}), depth + 1) for name in (*required, *names)}
        if not fields and schema.get("additionalProperties") is not False:
            value["key"] = self.value(schema.get("additionalProperties", {}), depth + 1)
        return value

    def matching(self, pattern):
        text = ""
        for operation, argument in pattern:
            if operation is regex.LITERAL:
                text += chr(argument)
            elif operation is regex.RANGE:
                text += chr(self.random.randint(*argument))
            elif operation is regex.IN:
                text += self.matching([self.random.choice(argument)])
            elif operation in (regex.CATEGORY, regex.ANY):
                text += "7"
            elif operation in (regex.MAX_REPEAT, regex.MIN_REPEAT):
                text += "".join(self.matching(argument[2]) for _ in range(argument[0] + (argument[1] > argument[0])))
            elif operation is regex.SUBPATTERN:
                text += self.matching(argument[3])
            elif operation is regex.BRANCH:
                text += self.matching(self.random.choice(argument[1]))
        return text
