"""Several nodes behind one port, each a process of its own, under a parent that starts and replaces them."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

from agent_reach import serving
from agent_reach.logs import log_to_stderr
from agent_reach.model.errors import ReachError
from agent_reach.settings import Settings

log = logging.getLogger(__name__)

_PROCESSES = multiprocessing.get_context("spawn")


class _Worker:
    """It reports on a pipe how its start went, and drains when the pipe closes, as it does if the parent dies."""

    def __init__(self, settings: Settings, config: Path | None, listener: socket.socket) -> None:
        self.listener = listener
        self.line, far_end = _PROCESSES.Pipe()
        self.process = _PROCESSES.Process(target=_work, args=(settings, config, listener, far_end))
        self.process.start()
        far_end.close()

    def trouble(self) -> str | None:
        """Waits until it is ready, or says why it never will be."""
        try:
            return self.line.recv() or None
        except EOFError:
            return "A worker ended before it was ready."


def supervise(settings: Settings, config: Path | None) -> None:
    if not settings.clustered:
        raise ReachError(
            "misconfigured",
            "Workers are nodes of a cluster, so --workers needs AGENT_REACH_DATABASE_URL and AGENT_REACH_REDIS_URL.",
        )
    log_to_stderr()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workers: list[_Worker] = []
    try:
        with ExitStack() as stack, suppress(KeyboardInterrupt):
            listeners = [stack.enter_context(one) for one in _listeners(settings)]
            workers += (_Worker(settings, config, listener) for listener in listeners)
            for worker in workers:
                if trouble := worker.trouble():
                    raise ReachError("misconfigured", trouble)
            serving.announce(settings, serving.url_of(settings, listeners[0]))
            while True:
                _replace_the_dead(settings, workers)
    finally:
        _stop(workers)


def _replace_the_dead(settings: Settings, workers: list[_Worker]) -> None:
    wait([worker.process.sentinel for worker in workers])
    for position, worker in enumerate(workers):
        if not worker.process.is_alive():
            log.error("The worker %s ended with %s. Starting another", worker.process.pid, worker.process.exitcode)
            worker.line.close()
            # Without the file: loading it again would undo what has been changed through the API since.
            workers[position] = _Worker(settings, None, worker.listener)
            if trouble := workers[position].trouble():
                log.error("%s", trouble)
                time.sleep(1)


def _stop(workers: list[_Worker]) -> None:
    try:
        for worker in workers:
            worker.line.close()
        for worker in workers:
            worker.process.join()
    except KeyboardInterrupt:
        for worker in workers:
            worker.process.kill()


def _listeners(settings: Settings) -> list[socket.socket]:
    first = serving.bound(settings)  # Not shared, so that a port in use is noticed.
    if sys.platform != "linux":
        return [first] * settings.workers
    # Linux spreads connections evenly over several sockets, where one socket would favour the quickest worker.
    with first:
        settings = settings.model_copy(update={"port": first.getsockname()[1]})
    return [serving.bound(settings, shared=True) for _ in range(settings.workers)]


def _work(settings: Settings, config: Path | None, listener: socket.socket, line: Connection) -> None:
    async def work() -> None:
        async with serving.listening(settings, config, os.environ, listener):
            loop, stop = asyncio.get_running_loop(), asyncio.create_task(serving.until_signalled())
            loop.add_reader(line.fileno(), stop.cancel)
            with suppress(OSError):
                line.send("")
            await asyncio.wait([stop])
            loop.remove_reader(line.fileno())

    try:
        with suppress(KeyboardInterrupt):
            serving.run(work())
    except ReachError as error:
        with suppress(OSError):
            line.send(error.message)
        sys.exit(1)
