"""The blocking twin of the client."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from functools import wraps
from os import PathLike
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from agent_reach.client.caller import Client

P = ParamSpec("P")
T = TypeVar("T")


class Blocking:
    """Runs an async twin's methods on an event loop in another thread."""

    _twin: Any
    _loop: asyncio.AbstractEventLoop


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def wait_for(self: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return asyncio.run_coroutine_threadsafe(method(self._twin, *args, **kwargs), self._loop).result()

    return wait_for


class SyncClient(Blocking):
    """It takes the same arguments as `Client`, and may be shared between threads."""

    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        outbox: str | PathLike[str] | None = None,
        websocket: bool = True,
    ) -> None:
        self._twin = Client(url, key=key, outbox=outbox, websocket=websocket)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="agent-reach", daemon=True)
        self._thread.start()
        blocking(Client.__aenter__)(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.is_closed():
            blocking(Client.close)(self)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    call = blocking(Client.call)
    send = blocking(Client.send)
    wait = blocking(Client.wait)
    cancel = blocking(Client.cancel)
    tools = blocking(Client.tools)
    open_session = blocking(Client.open_session)
