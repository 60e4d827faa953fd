"""Linux namespaces through bubblewrap: the code sees a file system, a process table and a network of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from agent_reach.sandbox import network, seccomp
from agent_reach.sandbox.backends.contract import INSIDE, Backend, Plan, account, variables
from agent_reach.sandbox.installations import installation_of, outermost, system_paths
from agent_reach.sandbox.launch import MB, CannotRun, Launch

_HELPERS = 2  # bwrap itself, outside and as process 1.
_UBUNTU_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_UBUNTU_FIX = (
    "Ubuntu restricts user namespaces. Put `profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }` in "
    "/etc/apparmor.d/bwrap, after the line `abi <abi/4.0>,`, and run `sudo apparmor_parser -r /etc/apparmor.d/bwrap`."
)


class Bubblewrap(Backend):
    name = "bubblewrap"

    def check(self) -> str:
        if sys.platform != "linux":
            raise CannotRun("it needs Linux.")
        program = shutil.which("bwrap")
        if program is None:
            raise CannotRun("it is not installed. Run `sudo apt-get install bubblewrap`.")
        self._program = program
        self._system = [word for path in system_paths() for word in _system_mount(path)]
        return subprocess.run([program, "--version"], capture_output=True, text=True).stdout.rpartition(" ")[2].strip()

    def means(self) -> dict[str, str]:
        by_rlimit = {"processes": "rlimit"} if os.geteuid() != 0 else {}
        return by_rlimit | super().means() | {"scratch_mb": "a sized tmpfs", "network": "a proxy for listed hosts"}

    def advice(self, complaint: str) -> str:
        if _UBUNTU_RESTRICTION.exists() and _UBUNTU_RESTRICTION.read_text().strip() == "1":
            return _UBUNTU_FIX
        return "This host forbids namespaces, as containers do by default." if "namespace" in complaint else ""

    def prepare(self, launch: Launch, plan: Plan) -> None:
        sandbox, installation = launch.sandbox, installation_of(launch.command)
        command, paths = [*installation.command, *launch.arguments], installation.paths
        environment = variables(launch, installation.search, "/tmp")
        if sandbox.network:
            plan.egress = network.Egress(sandbox.network)
            plan.descriptors.append(channel := os.dup(plan.egress.far_end.fileno()))
            python = installation_of((os.path.realpath(sys.executable),))
            script = (INSIDE / "listeners.py").read_text()
            command = [*python.command, "-I", "-S", "-c", script, str(channel), plan.egress.addresses, *command]
            paths, environment = outermost([*paths, *python.paths]), network.VARIABLES | environment
        uid, gid = owner = account(launch, paths) or (os.geteuid(), os.getegid())

        options = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
        options += ["--hostname", "sandbox", "--die-with-parent", "--cap-drop", "ALL"]
        command = [*self._rlimits(launch), *command]
        if uid == os.geteuid():
            options.append("--unshare-user")
        else:
            # Root changes user last, because that user may be unable to reach what is mounted, as under /root.
            options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            change = [f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--inh-caps=-all"]
            command = ["/usr/bin/setpriv", *change, "--", *command]
        options += ["--seccomp", plan.attach(seccomp.in_namespaces("memory" in self.cgroups.roots))]
        options += self._files(launch, paths, owner, plan)
        options += ["--clearenv", *(word for pair in environment.items() for word in ("--setenv", *pair))]
        plan.confine(self.cgroups, launch, _HELPERS)
        arguments = plan.attach(b"".join(os.fsencode(option) + b"\0" for option in options))
        plan.command += [self._program, "--args", arguments, "--", *command]

    def _files(self, launch: Launch, paths: tuple[Path, ...], owner: tuple[int, int], plan: Plan) -> list[str]:
        options = [*self._system, "--proc", "/proc", "--dev", "/dev"]
        for scratch in ("/tmp", "/dev/shm"):
            options += ["--perms", "1777", "--size", str(launch.sandbox.scratch_mb * MB), "--tmpfs", scratch]
        made_up = {
            "/etc/passwd": f"tool:x:{owner[0]}:{owner[1]}::/tmp:/bin/sh\n",
            "/etc/hosts": "127.0.0.1 localhost sandbox\n",
        }
        for name, content in made_up.items():
            options += ["--perms", "0644", "--file", plan.attach(content.encode()), name]
        mounts = dict.fromkeys(paths, False) | {Path(mount.path): mount.writable for mount in launch.sandbox.mounts}
        for path, writable in sorted(mounts.items()):
            if any(path != other and path.is_relative_to(other) and mounts[other] == writable for other in mounts):
                continue
            options += ["--dir", str(path.parent)]
            if path.is_symlink() and path.is_file() and path in paths:
                options += ["--symlink", str(path.readlink()), str(path)]
            else:
                options += ["--bind" if writable else "--ro-bind", str(path), str(path)]
        return [*options, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]

    def _rlimits(self, launch: Launch) -> list[str]:
        limits = []
        if "memory" not in self.cgroups.roots:
            limits.append(f"--data={launch.sandbox.memory_mb * MB}")
        if self.means().get("processes") == "rlimit":
            # Set inside the user namespace, it counts this sandbox alone.
            limits.append(f"--nproc={launch.processes + 1}")
        return ["/usr/bin/prlimit", *limits, "--"] if limits else []


def _system_mount(path: Path) -> list[str]:
    if path.is_symlink() and path.parent == Path("/"):
        return ["--symlink", str(path.readlink()), str(path)]
    return ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
