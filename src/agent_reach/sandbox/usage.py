"""What a sandbox is using, read from outside. This backs up the limits that the kernel keeps only in part."""

import os
import re
from contextlib import suppress
from pathlib import Path

_RESIDENT = re.compile(rb"^Rss(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^Pss_(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)
_SMALLEST_FILE = 4096


def of_tree(root: int, memory_limit: int) -> tuple[int, int]:
    """The number of threads below a process, and their bytes of memory."""
    tasks, resident, waiting = 0, {}, [root]
    while waiting:
        process = Path(f"/proc/{waiting.pop()}")
        with suppress(OSError):
            resident[process] = _total(_RESIDENT, process / "status")
            for task in (process / "task").iterdir():
                tasks += 1
                waiting += map(int, (task / "children").read_bytes().split())
    if sum(resident.values()) > memory_limit:
        # Forked processes share pages. Counting those once is exact but slow, so it is left until it matters.
        for process in resident:
            with suppress(OSError):
                resident[process] = _total(_PROPORTIONAL, process / "smaps_rollup")
    return tasks, sum(resident.values())


def of_folder(folder: Path) -> int:
    size, waiting = 0, [str(folder)]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                size += max(entry.stat(follow_symlinks=False).st_blocks * 512, _SMALLEST_FILE)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
    return size


def _total(kilobytes: re.Pattern[bytes], file: Path) -> int:
    return 1024 * sum(map(int, kilobytes.findall(file.read_bytes())))
