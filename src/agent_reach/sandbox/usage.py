"""What a sandbox is using, read from outside. This backs up the limits that the kernel keeps only in part."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

_RESIDENT = re.compile(rb"^Rss(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^Pss_(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)
_SMALLEST_FILE = 4096


class Census:
    """The host's processes at one moment, read only if some sandbox needs them."""

    @cached_property
    def _below(self) -> dict[int, dict[int, int]]:
        """For each process, the threads of each of its children and of each member of its group."""
        below: dict[int, dict[int, int]] = {}
        for name in os.listdir("/proc") if sys.platform == "linux" else ():  # noqa: PTH208
            if name.isdigit():
                with suppress(OSError, IndexError):
                    fields = peek(f"/proc/{name}/stat").rpartition(b")")[2].split()
                    for above in fields[1:3]:
                        below.setdefault(int(above), {})[int(name)] = int(fields[17])
        return below

    def of_tree(self, root: int, memory_limit: int) -> tuple[int, int]:
        """The number of threads in a process's tree, and their bytes of memory."""
        threads: dict[int, int] = {}
        waiting = [root]
        while waiting:
            members = self._below.get(waiting.pop(), {})
            waiting += members.keys() - threads.keys()
            threads |= members
        return sum(threads.values()), _memory_of(threads, memory_limit)


def peek(file: str) -> bytes:
    """One of the kernel's small files, at a fifth of the cost of `open`."""
    descriptor = os.open(file, os.O_RDONLY)
    try:
        return os.read(descriptor, 8192)
    finally:
        os.close(descriptor)


def _memory_of(processes: Iterable[int], memory_limit: int) -> int:
    resident = {}
    for process in processes:
        with suppress(OSError):
            resident[process] = _total(_RESIDENT, f"/proc/{process}/status")
    if sum(resident.values()) > memory_limit:
        # Forked processes share pages. Counting those once is exact but slow, so it is left until it matters.
        for process in resident:
            with suppress(OSError):
                resident[process] = _total(_PROPORTIONAL, f"/proc/{process}/smaps_rollup")
    return sum(resident.values())


def of_folder(folder: Path) -> int:
    size, waiting = 0, [str(folder)]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                size += max(entry.stat(follow_symlinks=False).st_blocks * 512, _SMALLEST_FILE)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
    return size


def _total(kilobytes: re.Pattern[bytes], file: str) -> int:
    return 1024 * sum(map(int, kilobytes.findall(peek(file))))
