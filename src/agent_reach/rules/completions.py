"""A streamed chat completion: its chunks cleaned of credentials, and put together into the whole."""

from collections.abc import Iterator
from typing import Any

from agent_reach.model.wire import encode
from agent_reach.rules.masking import Scrubber

Json = dict[str, Any]
_SENT_WHOLE = ("role", "id", "type")  # Some servers repeat these in each chunk. All other text comes in pieces.


class StreamScrubber:
    """A credential may be cut across chunks, so the end of a text waits while it could be the start of one."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._held: dict[tuple[int, int | None, str], str] = {}  # By choice, tool call and field.

    def clean(self, chunk: Json) -> Json:
        if not self._scrubber.secrets:
            return chunk
        for choice in chunk["choices"]:
            for call, holder, field in _texts(choice["delta"]):
                place = (choice["index"], call, field)
                text = self._scrubber.scrub_text(self._held.pop(place, "") + holder[field])
                cut = self._scrubber.safe_length(text)
                holder[field], self._held[place] = text[:cut], text[cut:]
        cleaned: Json = self._scrubber.scrub(chunk) if self._scrubber.found_in(encode(chunk)) else chunk
        return cleaned

    def rest(self) -> Iterator[Json]:
        """Choices that carry what was still held back when the stream ended."""
        for (index, call, field), text in self._held.items():
            if text:
                delta = {field: text} if call is None else {"tool_calls": [{"index": call, "function": {field: text}}]}
                yield {"index": index, "delta": delta}


def _texts(delta: Json) -> Iterator[tuple[int | None, Json, str]]:
    for field, value in delta.items():
        if isinstance(value, str) and field not in _SENT_WHOLE:
            yield None, delta, field
    for position, call in enumerate(delta.get("tool_calls") or ()):
        if isinstance((call.get("function") or {}).get("arguments"), str):
            yield call.get("index", position), call["function"], "arguments"


class Assembly:
    """The completion that the chunks so far amount to."""

    def __init__(self) -> None:
        self.head: Json = {}
        self._choices: dict[int, Json] = {}
        self._calls: dict[int, dict[int, Json]] = {}

    def add(self, chunk: Json) -> None:
        self.head |= {key: value for key, value in chunk.items() if value and key != "choices"}
        for choice in chunk["choices"]:
            index, delta = choice["index"], dict(choice["delta"])
            if index not in self._choices:
                self._choices[index] = {"index": index, "message": {"role": "assistant", "content": None}}
            for position, call in enumerate(delta.pop("tool_calls", None) or ()):
                whole = self._calls.setdefault(index, {}).setdefault(call.get("index", position), {})
                _append(whole, {key: value for key, value in call.items() if key != "index"})
            _append(self._choices[index]["message"], delta)
            if choice.get("finish_reason"):
                self._choices[index]["finish_reason"] = choice["finish_reason"]

    @property
    def finished(self) -> bool:
        return bool(self._choices) and all("finish_reason" in choice for choice in self._choices.values())

    def completion(self) -> Json:
        for index, calls in self._calls.items():
            self._choices[index]["message"]["tool_calls"] = list(calls.values())
        choices = [{"finish_reason": "stop", **choice} for choice in self._choices.values()]
        return {**self.head, "object": "chat.completion", "choices": choices}


def _append(whole: Json, piece: Json) -> None:
    for key, value in piece.items():
        if isinstance(value, dict):
            _append(whole.setdefault(key, {}), value)
        elif isinstance(value, str | list) and whole.get(key) and key not in _SENT_WHOLE:
            whole[key] += value
        elif value is not None and (value != "" or not whole.get(key)):
            whole[key] = list(value) if isinstance(value, list) else value


def token_counts(completion: Json) -> dict[str, int]:
    usage = completion.get("usage")
    names = ("prompt_tokens", "completion_tokens", "total_tokens") if isinstance(usage, dict) else ()
    return {name: completion["usage"][name] for name in names if type(completion["usage"].get(name)) is int}
