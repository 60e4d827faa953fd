"""`POST /v1/chat/completions` and `GET /v1/models`."""

import asyncio
from typing import Any

import msgspec
from msgspec import Struct

from agent_reach.catalog.models import ModelTarget
from agent_reach.doors.asgi import Endpoint, Http
from agent_reach.doors.chat.conversation import Conversation, ToolLoop
from agent_reach.doors.chat.replies import Answer, StreamedAnswer
from agent_reach.doors.node import Node
from agent_reach.doors.rest import with_headers
from agent_reach.model.bodies import Label
from agent_reach.model.calls import Request
from agent_reach.model.errors import ReachError, refusal_status, suggest
from agent_reach.model.identity import Identity
from agent_reach.model.wire import ANY, decode
from agent_reach.rules.completions import Json

_OURS = ("tool_loop", "session_id", "user_id", "turn_id")


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChatBody(Struct):
    """A chat completion request. Fields that are not listed here go to the upstream as they are."""

    model: Label
    messages: list[dict[str, Any]]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    tool_loop: ToolLoop | bool = False
    session_id: Label | None = None
    user_id: Label | None = None
    turn_id: Label | None = None


_BODY = msgspec.json.Decoder(ChatBody)


class ChatDoor:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.endpoints = [
            Endpoint("POST", "/v1/chat/completions", self.complete, "Ask a model", ChatBody, dict, ("tenant",)),
            Endpoint("GET", "/v1/models", self.models, "List the models that you may ask", None, dict, ("tenant",)),
            Endpoint("GET", "/v1/models/{model}", self.models, "Read one of them", None, dict, ("tenant",)),
        ]

    async def models(self, http: Http) -> None:
        try:
            who = await self._node.identities.caller(http.bearer, http.query("tenant"))
            entries = {
                one.name: {"id": one.name, "object": "model", "created": int(one.changed_at), "owned_by": who.tenant}
                for one in self._models(who)
            }
            if (name := http.params.get("model")) is not None and name not in entries:
                raise self._no_model(who, name)
            await http.json({"object": "list", "data": list(entries.values())} if name is None else entries[name])
        except ReachError as error:
            await Answer(http).refuse(error.problem, refusal_status(error.code), error.retry_after)

    async def complete(self, http: Http) -> None:
        node, answer, request = self._node, Answer(http), Request("chat", None)
        try:
            who = await node.identities.caller(http.bearer, http.query("tenant"))
            try:
                body, options = await self._read(http, who, request)
                if body.stream:
                    with_usage = bool(body.stream_options and body.stream_options.include_usage)
                    answer = StreamedAnswer(http, with_usage=with_usage, with_tool_calls=options is None)
                conversation = Conversation(node, who, request, answer)
                watch = asyncio.create_task(_abandon_on_hang_up(http, conversation))
                try:
                    await (conversation.ask() if options is None else conversation.loop(options))
                finally:
                    watch.cancel()
            except ReachError as error:
                request.arguments, answer.first = None, answer.first or request
                await answer.fail(await node.pipeline.reject(node.pipeline.ticket(who, request), error))
        except ReachError as error:
            await answer.refuse(error.problem, refusal_status(error.code), error.retry_after)

    async def _read(self, http: Http, who: Identity, request: Request) -> tuple[ChatBody, ToolLoop | None]:
        data = await http.body()
        body = decode(_BODY, data)
        fields: Json = decode(ANY, data)
        request.tool, request.arguments = body.model, {key: one for key, one in fields.items() if key not in _OURS}
        request.session_id, request.user_id, request.turn_id = body.session_id, body.user_id, body.turn_id
        with_headers(request, http)
        target = self._node.catalog.snapshot.space(who.tenant).spellings.get(body.model)
        if not isinstance(target, ModelTarget):
            raise self._no_model(who, body.model)
        options = ToolLoop() if body.tool_loop is True else body.tool_loop or None
        if options is not None:
            if fields.get("tools") or fields.get("n") not in (None, 1) or not body.messages:
                message = "A `tool_loop` offers the gateway's tools in one conversation: it needs `messages`, and"
                raise ReachError("invalid_request", f"{message} takes neither `tools` nor an `n` above 1.")
            if request.idempotency_key is not None:
                message = "A `tool_loop` takes no Idempotency-Key: a model need not make the same calls twice."
                raise ReachError("invalid_request", f"{message} Give its tools a `business_key` instead.")
        return body, options

    def _models(self, who: Identity) -> list[ModelTarget]:
        space = self._node.catalog.snapshot.space(who.tenant)
        space.directory.check_identity(who)

        def permitted(_: object) -> list[ModelTarget]:
            models = (one for one in space.targets.values() if isinstance(one, ModelTarget))
            return [one for one in models if one.serves(who.caller) and not space.directory.denial(who, one.gate)]

        return space.view(who, "models", permitted)

    def _no_model(self, who: Identity, name: str) -> ReachError:
        hint = suggest(name, (one.name for one in self._models(who))) or " GET /v1/models lists those that you may ask."
        return ReachError("not_found", f"There is no model {name[:256]!r}.{hint}")


async def _abandon_on_hang_up(http: Http, conversation: Conversation) -> None:
    await http.hung_up()
    conversation.abandon()
