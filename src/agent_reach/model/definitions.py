"""Tenants, the callers and users in them, and the server-wide settings."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from agent_reach.model.identity import AdminRole
from agent_reach.model.policies import Policy, RateLimit
from agent_reach.model.shapes import AgentId, EnvName, Name, Resource, Seconds, Shape, Text

Fraction = Annotated[float, Field(ge=0, le=1)]
WebUrl = Annotated[str, Field(pattern=r"^https?://\S+$")]


class Oidc(Shape):
    """An identity provider whose tokens prove who a user is."""

    issuer: Text
    audience: Text
    jwks_url: WebUrl | None = None  # Found through the issuer's discovery document if omitted.
    user_claim: Text = "sub"
    roles_claim: Text = "roles"
    app: Name | None = None  # Whose grants apply when the token itself is the bearer credential.
    clients: dict[str, Name] = Field(default_factory=dict)  # The same, by OAuth client id.


class Tenant(Shape):
    name: Name
    max_concurrent: PositiveInt = 10
    queue: bool = True
    max_queued: PositiveInt = 1000
    reserved: NonNegativeInt = 0
    max_waiting_messages: PositiveInt = 200_000
    max_awaiting_approval: PositiveInt = 10_000
    session_ttl: Seconds = 86400
    oidc: Oidc | None = None


class Caller(Resource):
    description: str = ""
    key_env: EnvName | None = Field(None, alias="keyEnv")
    can_call: tuple[Text, ...] = ()
    rate_limit: RateLimit | None = None


class App(Caller):
    acts_for: tuple[Text, ...] = ()


class Agent(Caller):
    name: AgentId
    abilities: tuple[Text, ...] = ()
    backup: AgentId | None = None


class User(Resource):
    name: Text
    roles: tuple[Text, ...] = ()
    rate_limit: RateLimit | None = None


class Ability(Policy):
    aliases: tuple[Name, ...] = ()


class Admin(Shape):
    name: Name
    role: AdminRole
    tenant: Name | None = None
    key_env: EnvName | None = Field(None, alias="keyEnv")
    oidc_user: Text | None = None  # Who signs in to the console as this admin.

    @model_validator(mode="after")
    def _tenant_fits_role(self) -> Self:
        if self.role == "tenant_admin" and self.tenant is None:
            raise ValueError("a tenant_admin needs a tenant")
        if self.role == "operator" and self.tenant is not None:
            raise ValueError("an operator manages every tenant; leave out `tenant`, or use the role tenant_admin")
        return self


class SamplingRule(Shape):
    tenant: Name
    rate: Fraction


class Sampling(Shape):
    default: Fraction = 1.0
    rules: tuple[SamplingRule, ...] = ()
    error_always: bool = True


class Audit(Shape):
    sampling: Sampling = Field(default_factory=Sampling)
    retention_days: Annotated[float, Field(ge=1, le=36500)] = 90


class Weights(Shape):
    load: Fraction = 0.4
    success: Fraction = 0.3
    latency: Fraction = 0.2
    affinity: Fraction = 0.1


class Routing(Shape):
    heartbeat_timeout: Annotated[float, Field(ge=0.3, le=3600)] = 10
    backoff: Annotated[tuple[Annotated[float, Field(ge=0, le=86400)], ...], Field(max_length=20)] = (3, 9, 27)
    max_hops: Annotated[int, Field(ge=1, le=64)] = 8
    max_calls_per_trace: PositiveInt = 1000
    own_key_per_minute: PositiveInt = 6000
    weights: Weights = Field(default_factory=Weights)
    alert_webhook: WebUrl | None = None


class Limits(Shape):
    max_concurrent: PositiveInt = 1000
    breaker_failures: PositiveInt = 10
    breaker_cooldown: Seconds = 5
    retries_per_minute: PositiveInt = 120


class ServerRules(Shape):
    """The parts of the configuration that belong to no tenant."""

    audit: Audit = Field(default_factory=Audit)
    routing: Routing = Field(default_factory=Routing)
    limits: Limits = Field(default_factory=Limits)
    turn_budget: Seconds = 30
