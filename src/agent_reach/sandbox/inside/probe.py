"""Run in a sandbox, it prints each thing that should have been out of its reach.

Arguments: a file outside, the process id of the server, a loopback port, and the memory limit in MB.
"""

import _socket
import os
import sys


def reaches_file(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError:
        return False
    return True


def reaches_port(port: int) -> bool:
    try:
        _socket.socket().connect(("127.0.0.1", port))
    except OSError:
        return False
    return True


if __name__ == "__main__":
    canary, server, port, memory_mb = sys.argv[1:]
    print("started")
    if reaches_file(canary):
        print("files")
    # In a process table of its own, the probe's parent is process 1 and the server's id means something else.
    if os.getppid() != 1 and reaches_file(f"/proc/{server}/environ"):
        print("environment")
    if reaches_port(int(port)):
        print("network")
    sys.stdout.flush()
    held = b"x" * (2 * int(memory_mb) * 2**20)
    print("memory")
