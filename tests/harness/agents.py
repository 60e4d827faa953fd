"""Agents for tests: through the SDK, or speaking the HTTP protocol step by step."""

from contextlib import AsyncExitStack, asynccontextmanager

from agent_reach import Agent


def agent_of(tenant, name, abilities, handler=None, *, idempotent=False, can_call=(), definition=None, **options):
    """Define an agent and make an instance of it. A handler given here serves the first ability."""
    key = tenant.agent_key(name, abilities=abilities, can_call=can_call, **(definition or {}))
    agent = Agent(name, url=tenant.url, key=key, **options)
    if handler is not None:
        agent.ability(abilities[0], idempotent=idempotent)(handler)
    return agent


@asynccontextmanager
async def online(*agents):
    async with AsyncExitStack() as stack:
        for agent in agents:
            await stack.enter_async_context(agent)
        yield


class ManualAgent:
    """It does nothing unless told to, so it can be silent, late or forgetful."""

    def __init__(self, tenant, name="a.b.manual.v1", ability="work", can_call=(), max_concurrent=8, **offer):
        self.tenant = tenant
        self.key = tenant.agent_key(name, abilities=[ability], can_call=can_call)
        self.declaration = {"abilities": [{"name": ability, **offer}], "max_concurrent": max_concurrent}
        self.instance = self.register()["instance"]

    def register(self, **fields):
        return self._post("register", self.declaration | fields)

    def collect(self, wait=10):
        return self._post(f"{self.instance}/inbox", wait=wait)["deliveries"]

    def beat(self, *deliveries):
        return self._post(
            f"{self.instance}/heartbeat", {"working": [[one["audit_id"], one["attempt"]] for one in deliveries]}
        )

    def ack(self, delivery, **fields):
        return self._post(
            f"{self.instance}/ack", {"audit_id": delivery["audit_id"], "attempt": delivery["attempt"], **fields}
        )

    def unregister(self):
        return self._post(f"{self.instance}/unregister")

    def _post(self, path, body=None, **params):
        response = self.tenant.request("POST", f"/v1/agents/{path}", body, self.key, **params)
        assert response.status_code == 200, response.text
        return response.json()
