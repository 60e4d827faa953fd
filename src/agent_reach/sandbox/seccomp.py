"""System call filters, as classic BPF programs."""

import errno
import platform
import struct
from collections.abc import Iterable
from functools import cache

from agent_reach.sandbox.launch import CannotRun

# Each name's number on x86-64 and on arm64, which lacks the oldest calls. From 424 up they are the same.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None), "ioctl": (16, 29), "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "socket": (41, 198), "socketpair": (53, 199), "clone": (56, 220), "kill": (62, 129), "semget": (64, 190),
    "semop": (65, 193), "semctl": (66, 191), "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188),
    "msgctl": (71, 187), "fcntl": (72, 25), "truncate": (76, 45), "creat": (85, None), "chmod": (90, None),
    "fchmod": (91, 52), "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "ptrace": (101, 117),
    "syslog": (103, 116), "setpgid": (109, 154), "setsid": (112, 157), "rt_sigqueueinfo": (129, 138),
    "utime": (132, None), "mknod": (133, None), "setpriority": (141, 140), "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119), "pivot_root": (155, 41), "mount": (165, 40), "umount2": (166, 39),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "getxattr": (191, 8), "lgetxattr": (192, 9),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16), "tkill": (200, 130),
    "sched_setaffinity": (203, 122), "semtimedop": (220, 192), "tgkill": (234, 131), "utimes": (235, None),
    "mq_open": (240, 180), "mq_unlink": (241, 181), "add_key": (248, 217), "request_key": (249, 218),
    "keyctl": (250, 219), "ioprio_set": (251, 30), "inotify_add_watch": (254, 27), "openat": (257, 56),
    "mknodat": (259, 33), "fchownat": (260, 54), "futimesat": (261, None), "fchmodat": (268, 53),
    "unshare": (272, 97), "utimensat": (280, 88), "rt_tgsigqueueinfo": (297, 240), "perf_event_open": (298, 241),
    "fanotify_init": (300, 262), "prlimit64": (302, 261), "open_by_handle_at": (304, 265), "setns": (308, 268),
    "process_vm_readv": (310, 270), "process_vm_writev": (311, 271), "sched_setattr": (314, 274), "bpf": (321, 280),
    "userfaultfd": (323, 282), "pidfd_send_signal": (424, 424), "io_uring_setup": (425, 425), "clone3": (435, 435),
    "openat2": (437, 437), "pidfd_getfd": (438, 438), "fchmodat2": (452, 452), "memfd_create": (319, 279),
}  # fmt: skip
_MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_FIRST_UNREVIEWED = 463  # Newer calls are reported as missing, and programs fall back to older ones.

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
_ALLOW, _DENY, _MISSING, _KILL = 0x7FFF0000, 0x50000 | errno.EPERM, 0x50000 | errno.ENOSYS, 0x80000000
_NEW_USER_NAMESPACE, _SET_ID_BITS = 0x10000000, 0o6000

Step = tuple[int, int, int, int]
Rule = tuple[str, list[Step]]


@cache
def in_namespaces(memory_cgroup: bool) -> bytes:
    return _program(_always(memory_cgroup))


@cache
def without_namespaces(landlock_abi: int, memory_cgroup: bool) -> bytes:
    """Closes what Landlock leaves open to a process that shares the host's network, processes and file metadata."""
    denied = (
        "socket setsid setpgid chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat setxattr lsetxattr "
        "fsetxattr getxattr lgetxattr removexattr lremovexattr fremovexattr utime utimes futimesat utimensat shmget "
        "shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink "
        "inotify_add_watch fanotify_init setpriority ioprio_set"
    )
    on_itself = "prlimit64 sched_setparam sched_setscheduler sched_setaffinity sched_setattr"
    rules = [
        *_answer(denied, _DENY),
        *(_by_value(name, 0, [0], _ALLOW, _DENY) for name in on_itself.split()),
        # Only a stream pair is tied to its other end; a datagram socket could send to any path.
        ("socketpair", [_argument(1), (_AND, 0, 0, 0xF), (_IF_EQUAL, 0, 1, 1), _give(_ALLOW), _give(_DENY)]),
        _by_value("ioctl", 1, [0x40086602, 0x401C5820], _DENY, _ALLOW),  # Setting a file's attribute flags.
    ]
    if landlock_abi < 3:
        rules += _answer("truncate", _DENY)
        rules += [_truncating("open", 1), _truncating("openat", 2)]
    if landlock_abi < 6:
        rules += _answer("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal", _DENY)
        rules.append(_by_value("fcntl", 1, [8, 15], _DENY, _ALLOW))  # Naming a process to receive SIGIO.
    return _program([*rules, *_always(memory_cgroup)])


def _always(memory_cgroup: bool) -> list[Rule]:
    denied = (
        "ptrace process_vm_readv process_vm_writev pidfd_getfd mount umount2 pivot_root setns unshare bpf "
        "perf_event_open userfaultfd add_key request_key keyctl open_by_handle_at syslog"
    )
    modes = {
        "chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2, "creat": 1, "open": 2, "openat": 3, "mknod": 1,
        "mknodat": 2,
    }  # fmt: skip
    return [
        *_answer(denied, _DENY),
        *_answer("clone3 openat2 io_uring_setup", _MISSING),  # A filter cannot read their arguments.
        *_answer("" if memory_cgroup else "memfd_create shmget", _MISSING),  # Memory that only a cgroup counts.
        _by_bits("clone", 0, _NEW_USER_NAMESPACE),
        # A set-id file left in a writable mount would lend its owner's rights to anyone on the host.
        *(_by_bits(name, argument, _SET_ID_BITS) for name, argument in modes.items()),
    ]


def _give(verdict: int) -> Step:
    return _RETURN, 0, 0, verdict


def _argument(index: int) -> Step:
    return _LOAD, 0, 0, 16 + 8 * index


def _answer(names: str, verdict: int) -> list[Rule]:
    return [(name, [_give(verdict)]) for name in names.split()]


def _by_bits(name: str, argument: int, bits: int) -> Rule:
    return name, [_argument(argument), (_IF_ANY_BIT, 0, 1, bits), _give(_DENY)]


def _truncating(name: str, flags: int) -> Rule:
    """Opening for reading with O_TRUNC, which older Landlock takes for a read."""
    return name, [_argument(flags), (_AND, 0, 0, 0o1003), (_IF_EQUAL, 0, 1, 0o1000), _give(_DENY)]


def _by_value(name: str, argument: int, values: list[int], listed: int, otherwise: int) -> Rule:
    tests = [(_IF_EQUAL, len(values) - index, 0, value) for index, value in enumerate(values)]
    return name, [_argument(argument), *tests, _give(otherwise), _give(listed)]


def _program(rules: Iterable[Rule]) -> bytes:
    if platform.machine() not in _MACHINES:
        raise CannotRun(f"system calls can be filtered on x86-64 and arm64, and this is {platform.machine()}.")
    architecture, column = _MACHINES[platform.machine()]
    load_number = (_LOAD, 0, 0, 0)
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), _give(_KILL)]
    steps += [load_number, (_IF_AT_LEAST, 0, 1, _FIRST_UNREVIEWED), _give(_MISSING)]
    for name, body in rules:
        if (number := _NUMBERS[name][column]) is not None:
            body = body if len(body) == 1 else [*body, load_number]
            steps += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, _give(_ALLOW)])
