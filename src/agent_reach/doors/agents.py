"""The agent protocol over plain HTTP."""

from typing import Any

import msgspec

from agent_reach.doors.asgi import Endpoint, Http
from agent_reach.doors.node import Node
from agent_reach.mesh.instances import Instance
from agent_reach.model.bodies import MAX_WAIT
from agent_reach.model.frames import Ack, Heartbeat, Register, Registered
from agent_reach.model.wire import MAX_FRAME_BYTES, decode

_REGISTER = msgspec.json.Decoder(Register)
_HEARTBEAT = msgspec.json.Decoder(Heartbeat)
_ACKS: msgspec.json.Decoder[Any] = msgspec.json.Decoder(Ack | list[Ack])


class AgentDoor:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.endpoints = [
            Endpoint("POST", "/v1/agents/register", self.register, "Register an instance", Register, Registered),
            Endpoint(
                "POST",
                "/v1/agents/{instance}/heartbeat",
                self.heartbeat,
                "Stay online and renew leases",
                Heartbeat,
                dict,
            ),
            Endpoint(
                "POST", "/v1/agents/{instance}/inbox", self.inbox, "Collect deliveries", None, dict, ("wait", "limit")
            ),
            Endpoint("POST", "/v1/agents/{instance}/ack", self.acknowledge, "Answer deliveries", Ack | list[Ack], dict),
            Endpoint("POST", "/v1/agents/{instance}/unregister", self.unregister, "Go offline", None, dict),
        ]

    async def register(self, http: Http) -> None:
        who = await self._node.identities.caller(http.bearer)
        self._node.registry.check_agent(who)
        _, registered = await self._node.exchange.register(who, decode(_REGISTER, await http.body()))
        await http.json(registered)

    async def heartbeat(self, http: Http) -> None:
        instance = await self._instance(http)
        await http.json(
            {"cancel": await self._node.exchange.heartbeat(instance, decode(_HEARTBEAT, await http.body() or b"{}"))}
        )

    async def inbox(self, http: Http) -> None:
        instance = await self._instance(http)
        wait, limit = http.number("wait", 20, MAX_WAIT), int(http.number("limit", 100, 10_000))
        await http.json({"deliveries": await self._node.exchange.poll(instance, wait, limit, http.hung_up())})

    async def acknowledge(self, http: Http) -> None:
        instance = await self._instance(http)
        acks = decode(_ACKS, await http.body(MAX_FRAME_BYTES))
        confirmed, late = await self._node.exchange.acknowledge(instance, acks if isinstance(acks, list) else [acks])
        await http.json({"confirmed": confirmed, "late": late})

    async def unregister(self, http: Http) -> None:
        await self._node.exchange.unregister(await self._instance(http))
        await http.json({})

    async def _instance(self, http: Http) -> Instance:
        return await self._node.registry.find(await self._node.identities.caller(http.bearer), http.params["instance"])
