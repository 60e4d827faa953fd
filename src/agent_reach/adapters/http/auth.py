"""How a request proves itself to its upstream."""

import base64
from typing import Annotated, Literal, Self

from msgspec import Struct, field
from pydantic import Field, model_validator

from agent_reach.adapters.access import Access
from agent_reach.model.errors import ReachError
from agent_reach.model.shapes import EnvName, Name, Shape, Text

HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}$")]


class Auth(Shape):
    """The key, token or password comes from the variable `keyEnv` or from the stored `secret`."""

    type: Literal["apiKey", "bearer", "basic"]
    key_env: EnvName | None = Field(None, alias="keyEnv")
    secret: Name | None = None
    header: HeaderName | None = None
    query: Text | None = None
    username: Text | None = None

    @model_validator(mode="after")
    def _keys_fit_type(self) -> Self:
        if (self.key_env is None) == (self.secret is None):
            raise ValueError("give either `keyEnv` or `secret`")
        if (self.header or self.query) and self.type != "apiKey":
            raise ValueError("`header` and `query` are for the type apiKey")
        if self.header and self.query:
            raise ValueError("give `header` or `query`, not both")
        if self.username and self.type != "basic":
            raise ValueError("`username` is for the type basic")
        return self


class Credentials(Struct, frozen=True):
    headers: dict[str, str] = field(default_factory=dict)
    query: dict[str, str] = field(default_factory=dict)


def credentials_for(auth: Auth | None, access: Access, origin: str) -> Credentials:
    if auth is None:
        return Credentials()
    value = access.credential(auth.key_env, auth.secret, origin)
    if not value.isprintable():
        raise ReachError("invalid_definition", "the credential holds a line break or another control character")
    if auth.type == "bearer":
        return Credentials({"Authorization": f"Bearer {value}"})
    if auth.type == "basic":
        pair = value if auth.username is None else f"{auth.username}:{value}"
        if ":" not in pair:
            raise ReachError("invalid_definition", "basic auth needs a `username`, or a credential `user:password`")
        token = base64.b64encode(pair.encode()).decode()
        access.secrets += [token, pair.partition(":")[2]]
        return Credentials({"Authorization": f"Basic {token}"})
    return Credentials(query={auth.query: value}) if auth.query else Credentials({auth.header or "X-API-Key": value})
