"""Outlives the server by a moment, to remove whatever its sandboxes leave when it is killed.

Each line of input is `[key, remains]`, or `[key, null]` once the server has cleared them itself.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any


def clear(remains: dict[str, Any]) -> None:
    if "group" in remains:
        with suppress(OSError):
            os.killpg(remains["group"], signal.SIGKILL)
    if "command" in remains:
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(remains["command"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    for cgroup in remains.get("cgroups", ()):
        for folder, _, _ in os.walk(cgroup, topdown=False):
            _remove_cgroup(Path(folder))
    if "folder" in remains:
        try:
            Path(remains["folder"]).rmdir()
        except OSError:
            # The code may have made folders that are unreadable, or deeper than Python will follow.
            for command in (["/bin/chmod", "-R", "u+rwx"], ["/bin/rm", "-rf"]):
                subprocess.run([*command, remains["folder"]], capture_output=True)


def _remove_cgroup(folder: Path) -> None:
    for attempt in range(150):
        with suppress(OSError):
            return folder.rmdir()
        try:
            members = (folder / "cgroup.procs").read_text().split()
        except OSError:
            break
        for member in filter(None, map(int, members)):
            with suppress(OSError):
                os.kill(member, signal.SIGKILL)
        time.sleep(0.001 * attempt)
    return None


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    held = {}
    for line in sys.stdin:
        key, held[key] = json.loads(line)
        if held[key] is None:
            del held[key]
    for remains in reversed(held.values()):
        clear(remains)


if __name__ == "__main__":
    main()
