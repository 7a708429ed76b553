"""Children of the test that pass for containers' processes, in a /proc of the test's making."""

import hashlib
import os
import signal
import subprocess
import time
import uuid

from reslice.agent.hardware.devices import HOST_PID_NAMESPACE

TICK = 1 / os.sysconf("SC_CLK_TCK")


def uid_of(pod):
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, pod))


def id_of(pod, container="main"):
    return hashlib.sha256(f"{pod}/{container}".encode()).hexdigest()


def cgroup(pod_uid, container_id):
    pod = f"kubepods-burstable-pod{pod_uid.replace('-', '_')}.slice"
    return f"/../../../kubepods-burstable.slice/{pod}/cri-containerd-{container_id}.scope"


def cgroup_of(pod, container="main"):
    return cgroup(uid_of(pod), id_of(pod, container))


def raw_pod(name, *containers, annotations=None, kind="containerStatuses"):
    statuses = [
        {"name": c, "containerID": f"containerd://{id_of(name, c)}", "state": {"running": {}}}
        for c in containers or ["main"]
    ]
    metadata = {"namespace": "team", "name": name, "uid": uid_of(name), "annotations": annotations}
    return {"metadata": metadata, "status": {kind: statuses}}


class Child:
    """It echoes, so an answer proves that it has survived every signal sent before."""

    def __init__(self, program, stubborn):
        script = ('trap "" TERM; ' if stubborn else "") + 'exec "$0"'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(["sh", "-c", script, program], bufsize=0, **pipes)
        self.pid = self._process.pid
        assert self.fate() is None

    def fate(self):
        """The signal that has ended it, if any."""
        try:
            self._process.stdin.write(b".")
            if self._process.stdout.read(1):
                return None
        except BrokenPipeError:
            pass
        return signal.Signals(-self._process.wait())

    def close(self):
        with self._process:
            self._process.kill()


class Host:
    """Only children are in its /proc, so nothing else can be attributed, or signalled."""

    def __init__(self, proc):
        self.proc = proc
        self._children = []
        (proc / "self/ns").mkdir(parents=True)
        (proc / "self/ns/pid").symlink_to(HOST_PID_NAMESPACE)

    def start(self, path, *, stubborn=False, program="cat"):
        child = Child(program, stubborn)
        self._children.append(child)
        (self.proc / str(child.pid)).mkdir()
        (self.proc / f"{child.pid}/stat").symlink_to(f"/proc/{child.pid}/stat")
        self.move(child, path)
        time.sleep(2 * TICK)  # Not a wait: start times are known only to the tick.
        return child

    def move(self, child, path):
        (self.proc / f"{child.pid}/cgroup").write_text(f"0::{path}\n")

    def close(self):
        for child in self._children:
            child.close()
