"""A machine to run a cluster on: namespaces with their own root folder, /dev and network.

Its processes are real root, so that users, mknod and limits work. It has no way out, cannot
write the machine's sysctls, and its cgroups lie below the caller's.
"""

import contextlib
import os
import secrets
import shlex
from dataclasses import dataclass
from pathlib import Path

from reslice.sandbox.processes import Process
from tests.shipped import downloads
from tests.shipped.commands import run, wait_for, write

NAME = "gpu-1"
_CONTROLLERS = "cpu cpuacct cpuset memory devices freezer blkio pids name=systemd"
_NAMESPACES = "--mount", "--net", "--ipc", "--uts", "--cgroup"
_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
    "kmsg": (1, 3),  # The kubelet must open it, but gets nothing of the machine's log.
}


@dataclass(frozen=True)
class Network:
    address: str
    prefix_length: int
    gateway: str
    pods: str
    services: str
    everywhere: str


IPV4 = Network("10.200.0.1", 24, "10.200.0.254", "10.244.0.0/24", "10.96.0.0/24", "0.0.0.0/0")
IPV6 = Network("fd00:200::1", 64, "fd00:200::fe", "fd00:244::/64", "fd00:96::/112", "::/0")


@dataclass(frozen=True)
class Node:
    folder: Path
    network: Network
    pid: int
    cgroups: list[Path]

    @property
    def logs(self):
        return self.folder / "var-log"

    def path(self, inside):
        """Return how we reach one of the node's paths. It must not lead through a link."""
        return Path(f"/proc/{self.pid}/root", inside.lstrip("/"))

    def run(self, *argv, **options):
        processes = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        enter = "nsenter", f"--target={self.pid}", *_NAMESPACES, processes
        return run(*_within(self.cgroups), *enter, *argv, **options)

    def start(self, program, *flags):
        """Start a daemon, which ends with the node."""
        command = shlex.join([program, *flags])
        self.run("sh", "-c", f"setsid --fork {command} </dev/null >/var/log/{program}.log 2>&1")

    def run_on_network(self, *argv, **options):
        """Run one of this machine's programs where it reaches the node, and nothing else."""
        return run("nsenter", f"--target={self.pid}", "--net", *argv, **options)


def obstacle():
    """Return why this machine cannot have such a node, or None."""
    if os.geteuid() != 0:
        return "they need root"
    if missing := set(_CONTROLLERS.split()) - _own_cgroups().keys():
        return f"they need cgroup v1, with a hierarchy each for {', '.join(sorted(missing))}"
    return None


@contextlib.contextmanager
def booted(folder, programs, network):
    """Yield a node that keeps its files in `folder`, and has `programs` on its PATH."""
    _lay_out(folder, network)
    settings = {
        "LOWER": downloads.node_root(),
        "PROGRAMS": programs,
        "CONTROLLERS": _CONTROLLERS,
        "NAME": NAME,
        "ADDRESS": f"{network.address}/{network.prefix_length}",
        "GATEWAY": network.gateway,
    }
    with contextlib.ExitStack() as stack:
        name = f"reslice-{secrets.token_hex(4)}"
        cgroups = [stack.enter_context(_cgroup(it, name)) for it in _CONTROLLERS.split()]
        command = [
            *_within(cgroups),
            *("env", f"--chdir={folder}", *(f"{key}={value}" for key, value in settings.items())),
            *("unshare", *_NAMESPACES, "--pid", "--fork", "--kill-child"),
            *("bash", "-ec", Path(__file__).with_name("node-init.sh").read_text()),
        ]
        init = stack.enter_context(Process(command, folder / "var-log/init.log"))
        init.wait_until((folder / "var-log/booted").exists, "the node")
        yield Node(folder, network, init.pid, cgroups)


def make_device(path, major, minor):
    os.mknod(path, 0o020666, os.makedev(major, minor))
    path.chmod(0o666)


def _lay_out(folder, network):
    for name in ("root", "scratch", "var-lib", "var-log", "dev/pts", "dev/shm"):
        (folder / name).mkdir(parents=True)
    for name, numbers in _DEVICES.items():
        make_device(folder / "dev" / name, *numbers)
    (folder / "dev/ptmx").symlink_to("pts/ptmx")
    (folder / "dev/fd").symlink_to("/proc/self/fd")
    write(folder / "upper/etc/resolv.conf", "")
    write(folder / "upper/etc/hosts", f"127.0.0.1 localhost\n{network.address} {NAME}\n")
    write(folder / "upper/etc/machine-id", secrets.token_hex(16) + "\n")


def _within(cgroups):
    """Return the words that run a command in these cgroups, with none of our environment."""
    join = "".join(f"echo $$ >{shlex.quote(str(it))}/cgroup.procs\n" for it in cgroups)
    path = "PATH=/opt/kubernetes:/usr/sbin:/usr/bin:/sbin:/bin"
    return "sh", "-ec", f'{join}exec "$@"', "sh", "env", "--ignore-environment", path


def _own_cgroups():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return dict(line.split(":", 2)[1:] for line in lines)


@contextlib.contextmanager
def _cgroup(controller, name):
    ours = _own_cgroups()[controller].lstrip("/")
    group = Path("/sys/fs/cgroup", controller.removeprefix("name="), ours, name)

    def remove():
        for child, _, _ in os.walk(group, topdown=False):
            Path(child).rmdir()
        return not group.exists()

    group.mkdir()
    try:
        if controller == "cpuset":  # A new one is empty, and takes no process.
            for file in ("cpuset.cpus", "cpuset.mems"):
                (group / file).write_text((group.parent / file).read_text())
        yield group
    finally:
        wait_for(f"the processes of {group} to end", remove)
