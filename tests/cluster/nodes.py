"""Several servers on the same stores."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from copy import copy

import psutil

from tests.harness.server import COMMAND, Server, clean_environment


def variables(database_url, redis_url):
    return {"AGENT_REACH_DATABASE_URL": database_url, "AGENT_REACH_REDIS_URL": redis_url}


@contextmanager
def together(programs):
    """Start them all at the same moment."""
    with ExitStack() as stack:
        for program in programs:
            stack.push(program)
        with ThreadPoolExecutor(len(programs)) as threads:
            list(threads.map(lambda program: program.start(), programs))
        yield programs


def nodes(count, config=None, **options):
    return together([Server(config, **options) for _ in range(count)])


def through(server, tenant):
    """The same tenant, reached through another node."""
    other = copy(tenant)
    other.server, other.url = server, server.url
    return other


@contextmanager
def frozen(program):
    """Its connections stay open, and it answers nothing."""
    parent = psutil.Process(program.process.pid)
    parent.send_signal(signal.SIGSTOP)
    family = [parent, *parent.children()]
    _signal(family, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(family, signal.SIGCONT)


def kill(program):
    """`kill -9`, for PostgreSQL's child processes too."""
    parent = psutil.Process(program.process.pid)
    parent.send_signal(signal.SIGSTOP)
    children = parent.children()
    _signal(children, signal.SIGKILL)
    program.stop(signal.SIGKILL)
    psutil.wait_procs(children, timeout=3)


def readiness(server):
    """None if it is ready, else why not."""
    return server.http.get("/readyz").json().get("reason")


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def refusal(*arguments, **environment):
    """What the command says when it refuses to do something."""
    return run(*arguments, expect=1, **environment)


def run(*arguments, expect=0, **environment):
    done = subprocess.run(
        [COMMAND, *map(str, arguments)],
        env=clean_environment(**environment),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr
