"""Takes away its own rights, then becomes the tool. Its argument is a descriptor that holds the orders."""

import _signal  # type: ignore[import-not-found]
import marshal
import os
import resource
import sys

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
SET_SECCOMP, HAS_CAPABILITY, SET_SECURE_BITS, NO_NEW_PRIVILEGES, AMBIENT = 22, 23, 28, 38, 47
OVERRIDE_PERMISSIONS, READ_AND_SEARCH = 1, 2


def isolate(
    owner: tuple[int, int] | None, handled: bytes, rules: list[tuple[str, int]], program: bytes, passes_through: bool
) -> None:
    """With `passes_through`, the user may cross folders such as /root on the way to what Landlock allows."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)

    def call(function: str, *arguments: object) -> int:
        result: int = getattr(libc, function)(*(ctypes.c_long(one) if type(one) is int else one for one in arguments))
        if result < 0:
            raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
        return result

    def number(value: int, size: int) -> bytes:
        return value.to_bytes(size, sys.byteorder)

    ruleset = call("syscall", CREATE_RULESET, handled, len(handled), 0)
    for path, rights in rules:
        call("syscall", ADD_RULE, ruleset, 1, number(rights, 8) + number(os.open(path, os.O_PATH), 4), 0)
    capability = 0
    if passes_through:
        # Containers commonly lack the narrower of the two.
        capability = READ_AND_SEARCH if call("prctl", HAS_CAPABILITY, READ_AND_SEARCH) else OVERRIDE_PERMISSIONS
        call("prctl", SET_SECURE_BITS, 0b1111, 0, 0, 0)  # Changing user then neither drops nor grants any.
    if owner:
        os.setgroups([])
        os.setgid(owner[1])
        os.setuid(owner[0])
    call("prctl", NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    kept = number(1 << capability if passes_through else 0, 4)
    call("capset", number(0x20080522, 4) + number(0, 4), kept * 3 + bytes(12))
    if passes_through:
        call("prctl", AMBIENT, 2, capability, 0, 0)
    call("syscall", RESTRICT_SELF, ruleset, 0)
    steps = ctypes.create_string_buffer(program)
    call("prctl", SET_SECCOMP, 2, number(len(program) // 8, 8) + number(ctypes.addressof(steps), 8), 0, 0)


if __name__ == "__main__":
    with os.fdopen(int(sys.argv[1]), "rb") as file:
        command, environment, limits, owner, isolation = marshal.load(file)
    if isolation:
        isolate(owner, *isolation)
    for kind, most in limits:
        resource.setrlimit(kind, (most, most))
    for ignored in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(ignored, _signal.SIG_DFL)
    os.execve(command[0], command, environment)
