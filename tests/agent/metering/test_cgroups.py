import pytest

from reslice.agent.metering.processes import Origin, origin_of
from tests.agent.metering.host import cgroup_of, id_of, uid_of

UID, ID = uid_of("a"), id_of("a")
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"
SYSTEMD = f"/kubepods.slice/kubepods-burstable.slice/{SLICE}"
CGROUPFS = f"/kubepods/burstable/pod{UID}"
VICTIM = cgroup_of("victim").removeprefix("/../../..")


def v2(path):
    return f"0::{path}\n"


def v1(path):
    return f"12:rdma:/\n11:cpu,cpuacct:{path}\n4:memory:{path}\n1:name=systemd:{path}\n"


def hybrid(path):
    return v1(path) + v2("/system.slice/containerd.service")


OURS = {
    "containerd, systemd": f"{SYSTEMD}/cri-containerd-{ID}.scope",
    "containerd, cgroupfs": f"{CGROUPFS}/{ID}",
    "containerd, mixed drivers": f"/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}",
    "CRI-O, systemd": f"{SYSTEMD}/crio-{ID}.scope",
    "CRI-O, crun": f"{SYSTEMD}/crio-{ID}.scope/container",
    "CRI-O, cgroupfs": f"{CGROUPFS}/crio-{ID}",
    "cri-dockerd": f"{SYSTEMD}/docker-{ID}.scope",
    "guaranteed": f"/kubepods.slice/{SLICE.replace('-burstable', '')}/crio-{ID}.scope",
    "another root": f"/kubelet.slice/kubelet-kubepods.slice/kubelet-{SLICE}/crio-{ID}.scope",
    "from a namespace, systemd": f"/../../{SLICE}/cri-containerd-{ID}.scope",
    "from a namespace, cgroupfs": f"/../../pod{UID}/{ID}",
    "nested": f"{CGROUPFS}/{ID}/system.slice/train.service",
    "nested, named after a container": f"{CGROUPFS}/{ID}/{id_of('victim')}",
    "nested, named after a pod": f"{CGROUPFS}/{ID}{VICTIM}",
    "nested, named like a line": f"{CGROUPFS}/{ID}/x\r0::{VICTIM}",
}
NOBODYS = {
    "root": "/",
    "a service": "/system.slice/nvidia-persistenced.service",
    "conmon, systemd": f"{SYSTEMD}/crio-conmon-{ID}.scope",
    "conmon, cgroupfs": f"{CGROUPFS}/crio-conmon-{ID}",
    "below conmon": f"{CGROUPFS}/crio-conmon-{ID}{VICTIM}",
    "the pod itself": SYSTEMD,
    "a short ID": f"{CGROUPFS}/{ID[:12]}",
    "Docker": f"/system.slice/docker-{ID}.scope",
    "forged in Docker, systemd": f"/system.slice/docker-{ID}.scope{VICTIM}",
    "forged in Docker, cgroupfs": f"/docker/{ID}{VICTIM}",
    "forged by a user": f"/../../user.slice/user-1000.slice/user@1000.service{VICTIM}",
}


@pytest.mark.parametrize("version", [v1, v2, hybrid])
@pytest.mark.parametrize("path", OURS.values(), ids=OURS)
def test_a_process_belongs_to_the_outermost_container_of_its_path(version, path):
    assert origin_of(version(path)) == Origin(UID, ID)


@pytest.mark.parametrize("version", [v1, v2, hybrid])
@pytest.mark.parametrize("path", NOBODYS.values(), ids=NOBODYS)
def test_other_processes_belong_to_no_container(version, path):
    assert origin_of(version(path)) is None


def test_a_static_pods_uid_is_a_hash():
    assert origin_of(v2(f"/kubepods/pod{'3f' * 16}/{ID}")) == Origin("3f" * 16, ID)


@pytest.mark.parametrize("text", ["", "\n", "garbage", v1(f"{CGROUPFS}/{ID}") + v2(VICTIM)])
def test_nonsense_and_hierarchies_that_disagree_name_nobody(text):
    assert origin_of(text) is None
