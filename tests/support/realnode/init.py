"""A real node's PID 1. Runs as a script in the node's directory, on the standard library."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

NODE_IP = "203.0.113.1"  # The kubelet refuses 127.0.0.1. Exists only on the node's private lo.
CONFINE = f"""
mount --bind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
mount --bind boot_id /proc/sys/kernel/random/boot_id
for m in $(awk '$3 ~ /^cgroup/ {{print $2}}' /proc/mounts); do mount -o remount,bind,ro "$m"; done
[ ! -e /dev/kmsg ] || mount --bind /dev/null /dev/kmsg
for d in /run /var/lib /var/log; do mount -t tmpfs tmpfs $d; done
mkdir /var/lib/kubelet /var/log/pods
mount --bind kubelet /var/lib/kubelet
mount --bind pods /var/log/pods
mount --make-rshared /
busybox ip link set lo up
busybox ip addr add {NODE_IP}/32 dev lo
"""


def relay(listener: socket.socket, family: int, target) -> None:
    """Forward connections; two of these carry API traffic out of the network namespace."""

    def pump(source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def serve(near: socket.socket) -> None:
        with near, socket.socket(family) as far, contextlib.suppress(OSError):
            far.connect(target)
            threading.Thread(target=pump, args=(near, far), daemon=True).start()
            pump(far, near)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    listener.listen()
    threading.Thread(target=accept, daemon=True).start()


def main(port: int, kubelet_argv: list[str]) -> None:
    if os.getpid() != 1:
        sys.exit("only real_node() may run this, inside its namespaces")
    subprocess.run(["sh", "-ec", CONFINE], check=True)
    relay(socket.create_server(("127.0.0.1", port)), socket.AF_UNIX, "api.sock")
    containerd = subprocess.Popen(["containerd", "--config=containerd.toml", "--log-level=warn"])
    # ctr waits for a missing socket, but gives up on one that exists and does not listen yet.
    while containerd.poll() is None and not listens("/run/containerd/containerd.sock"):
        time.sleep(0.01)
    subprocess.run(
        ["ctr", "--connect-timeout=60s", "--namespace=k8s.io",
         "images", "import", "--snapshotter=native", "image.tar"],
        check=True,
    )  # fmt: skip
    kubelet = subprocess.Popen(kubelet_argv)
    while not Path("stop").exists():
        if Path("restart").exists():
            kill(kubelet)
            Path("restart").unlink()
            kubelet = subprocess.Popen(kubelet_argv)
        if os.waitpid(-1, os.WNOHANG)[0] == kubelet.pid:  # also reaps orphaned shims
            sys.exit("kubelet exited")
        time.sleep(0.05)
    kill(kubelet)


def listens(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


def kill(kubelet: subprocess.Popen) -> None:
    kubelet.kill()
    if kubelet.wait() != -signal.SIGKILL:  # It had just died by itself.
        sys.exit("kubelet exited")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
