"""What a browser holds between requests. It is sealed with the secret key, so any node can read it."""

import secrets
from typing import Literal

import msgspec
from fastapi import Request, Response
from msgspec import Struct

from agent_reach.adapters.contract import Services
from agent_reach.model.errors import ReachError
from agent_reach.model.shapes import DEFAULT_TENANT
from agent_reach.model.wire import encode
from agent_reach.model.writes import Put

Stage = Literal["entering", "console"]
_SECONDS = {"entering": 3600, "console": 8 * 3600}


class Pass(Struct, frozen=True):
    token: str  # Every form must repeat it.
    expires_at: float
    key: str | None = None
    oidc_user: str | None = None
    verifier: str = ""  # While signing in at a provider: the PKCE secret,
    onward: str = ""  # and the page that was asked for.


_PASS = msgspec.json.Decoder(Pass)


class Cookies:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._secure = (services.settings.public_url or "").startswith("https:")

    def new(self, stage: Stage, **fields: str) -> Pass:
        return Pass(secrets.token_urlsafe(24), self._services.clock() + _SECONDS[stage], **fields)

    def give(self, request: Request, response: Response, stage: Stage, held: Pass | None) -> Response:
        """Lax, so that a link in an alert opens signed in. No GET changes anything."""
        response.set_cookie(
            self._name(request, stage),
            self._services.vault.seal(encode(held).decode(), f"console {stage}") if held else "",
            max_age=_SECONDS[stage] if held else 0,
            secure=self._over_tls(request),
            httponly=True,
            samesite="lax",
        )
        return response

    def read(self, request: Request, stage: Stage) -> Pass | None:
        sealed = request.cookies.get(self._name(request, stage), "")
        try:
            held = _PASS.decode(self._services.vault.unseal(sealed, f"console {stage}"))
        except ReachError:
            return None
        return held if held.expires_at > self._services.clock() else None

    async def withdraw(self, held: Pass) -> None:
        """So that a copy of the cookie dies with it."""
        await self._services.live.apply(DEFAULT_TENANT, Put(f"signed-out/{held.token}", "{}", due=held.expires_at))

    async def withdrawn(self, held: Pass) -> bool:
        return await self._services.live.get(DEFAULT_TENANT, f"signed-out/{held.token}") is not None

    def _over_tls(self, request: Request) -> bool:
        return self._secure or request.headers.get("x-forwarded-proto", request.url.scheme) == "https"

    def _name(self, request: Request, stage: Stage) -> str:
        # The prefix keeps a neighbouring subdomain from planting the cookie.
        return f"{'__Host-' if self._over_tls(request) else ''}agent-reach-{stage}"
