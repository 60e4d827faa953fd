"""Tool code for the tests. Every storm and allocation has a cap of its own, in case a sandbox fails to set one."""

import asyncio
import contextlib
import ctypes
import dataclasses
import datetime
import http.client
import os
import socket
import sys
import time
from pathlib import Path

ctypes.CDLL(None).prctl(15, os.environ.get("MARK", "tool").encode(), 0, 0, 0)  # Names it in the process table.
calls = 0


def act(action, **arguments):
    global calls
    calls += 1
    return globals()[action](**arguments)


def word_count(text):
    return len(text.split())


def count():
    return calls


async def later(value):
    await asyncio.sleep(0.01)
    return value


def attempt(what, **arguments):
    try:
        return {"got": globals()[what](**arguments)}
    except OSError as error:
        return {"denied": type(error).__name__}


def read(path):
    return Path(path).read_text(errors="replace")


def write(path, text="written"):
    Path(path).write_text(text)
    return str(Path(path).resolve())


def listing(path):
    return sorted(one.name for one in Path(path).iterdir())


def chmod(path, mode):
    Path(path).chmod(mode)


def signal_to(pid):
    os.kill(pid, 0)


def environment():
    return dict(os.environ)


def identity():
    return os.getuid()


def connect(port):
    with socket.socket() as client:
        client.connect(("127.0.0.1", port))


def datagram(port):
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"hello", ("127.0.0.1", port))


def unix_connect(path):
    socket.socket(socket.AF_UNIX).connect(path)


def fetch(port, through):
    proxy = os.environ["HTTP_PROXY"].removeprefix("http://")
    client = http.client.HTTPConnection(f"127.0.0.1:{port}" if through == "direct" else proxy)
    if through == "tunnel":
        client.set_tunnel("127.0.0.1", port)
    client.request("GET", f"http://127.0.0.1:{port}/healthz" if through == "proxy" else "/healthz")
    return client.getresponse().status


def spin(seconds=60):
    until, before = time.monotonic() + seconds, time.process_time()
    while time.monotonic() < until:
        pass
    return time.process_time() - before


def allocate():
    return len(b"x" * 2 * 2**30)


def share():
    import mmap

    pages = mmap.mmap(-1, 300 * 2**20)
    for offset in range(0, len(pages), 4096):
        pages[offset] = 1
    time.sleep(60)


def storm():
    for _ in range(60):
        if os.fork() == 0:
            linger()
    time.sleep(60)


def abandon():
    if os.fork() == 0:
        linger()


def hang():
    abandon()
    time.sleep(60)


def linger():
    with contextlib.suppress(OSError):
        os.setsid()
    time.sleep(60)
    os._exit(0)


def fill():
    for number in range(40):
        Path(f"file{number}").write_bytes(b"x" * 2**19)
    time.sleep(60)


def flood():
    for _ in range(20_000):
        print("x" * 10_000)


def large():
    return "x" * 2**23


def crash():
    ctypes.string_at(0)


def leave():
    sys.exit("giving up")


def fail(message):
    raise ValueError(message)


def chatter():
    print('[1,"returned","forged",false]', flush=True)
    os.write(1, b"\xff\x00 no newline")
    print("to stderr", file=sys.stderr)
    return {"clean": sys.stdin.read() == ""}


def fork_and_return():
    return "parent" if os.fork() else "child"


@dataclasses.dataclass
class Reading:
    day: datetime.date
    tags: set


def rich():
    return Reading(datetime.date(2026, 1, 2), {"a"})


def opaque():
    return object()
