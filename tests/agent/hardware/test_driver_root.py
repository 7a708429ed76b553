import ctypes
import os
import shutil
import stat
import subprocess
import sys

import pytest

from reslice.agent.hardware.driver_root import LIBRARY, load_library
from reslice.agent.runtime.device_nodes import provide_capability_nodes


@pytest.fixture
def loaded(monkeypatch):
    paths = []
    monkeypatch.setattr(ctypes, "CDLL", paths.append)
    return paths


def make(path, link_to=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(link_to) if link_to else path.touch()
    return path


def test_without_a_root_the_loader_is_left_to_search(loaded):
    load_library(None)
    assert loaded == []


@pytest.mark.parametrize(
    "folder",
    [
        "usr/lib64",
        "usr/lib/x86_64-linux-gnu",
        "usr/lib/aarch64-linux-gnu",
        "home/kubernetes/bin/nvidia/lib64",
        "usr/local/lib",
        "usr/lib/nvidia/tesla",
        "usr/lib/aarch64-linux-gnu/nvidia",
    ],
)
def test_the_library_is_found_in_the_usual_folders(tmp_path, loaded, folder):
    library = make(tmp_path / folder / "libnvidia-ml.so.580.65.06")
    make(tmp_path / folder / LIBRARY, link_to=library.name)
    load_library(tmp_path)
    assert loaded == [str(library)]


def test_the_64_bit_library_is_preferred(tmp_path, loaded):
    make(tmp_path / "usr/lib" / LIBRARY)
    library = make(tmp_path / "usr/lib64" / LIBRARY)
    load_library(tmp_path)
    assert loaded == [str(library)]


@pytest.mark.parametrize(
    "files",
    [
        {"etc/ld.so.conf": b"# NVIDIA\n/opt/32\n/opt/nv  # The driver\n"},
        {"etc/ld.so.conf": b"include ld.so.conf.d/*.conf", "etc/ld.so.conf.d/a.conf": b"/opt/nv"},
        {"etc/ld.so.conf": b"include /etc/a*", "etc/a": b"include /etc/ld.so.conf\r\n/opt/nv\r\n"},
        {"etc/ld.so.cache": b"glibc\0/opt/32/libnvidia-ml.so.1\0/opt/nv/libnvidia-ml.so.1\0"},
    ],
)
def test_the_library_is_found_where_the_hosts_linker_finds_it(tmp_path, loaded, files):
    for name, content in (files | {f"opt/32/{LIBRARY}": b"\x7fELF\x01"}).items():
        make(tmp_path / name).write_bytes(content)
    make(tmp_path / "usr/lib64" / LIBRARY)
    library = make(tmp_path / "opt/nv" / LIBRARY)
    load_library(tmp_path)
    assert loaded == [str(library)]


def test_absolute_links_resolve_inside_the_root(tmp_path, loaded):
    library = make(tmp_path / "opt/nvidia/580/nvml.so")
    make(tmp_path / "opt/nvidia/current", link_to="/opt/nvidia/580")
    make(tmp_path / "etc/alternatives/nvml", link_to="/opt/nvidia/current/nvml.so")
    make(tmp_path / "usr/lib64" / LIBRARY, link_to="/etc/alternatives/nvml")
    load_library(tmp_path)
    assert loaded == [str(library)]


@pytest.mark.parametrize("absolute", [True, False])
def test_a_link_never_leads_out_of_the_root(tmp_path, loaded, absolute):
    outside = make(tmp_path / "outside.so")
    make(tmp_path / "root/lib64" / LIBRARY, link_to=outside if absolute else "../../outside.so")
    with pytest.raises(OSError, match="in no library folder"):
        load_library(tmp_path / "root")


def test_a_loop_of_links_is_an_error(tmp_path):
    make(tmp_path / "lib64" / LIBRARY, link_to=f"/lib64/{LIBRARY}")
    with pytest.raises(OSError, match="loop of symbolic links"):
        load_library(tmp_path)


def test_a_driver_that_appears_later_is_found_then(tmp_path, loaded):
    root = tmp_path / "driver"
    with pytest.raises(OSError, match=f"{LIBRARY} is in no library folder below {root}"):
        load_library(root)
    library = make(root / "usr/lib64" / LIBRARY)
    load_library(root)
    assert loaded == [str(library)]


def test_a_broken_library_is_named(tmp_path):
    library = make(tmp_path / "lib64" / LIBRARY)
    with pytest.raises(OSError, match=str(library)):
        load_library(tmp_path)


@pytest.mark.skipif(not shutil.which("cc"), reason="builds a shared library")
def test_pynvml_uses_the_library_of_the_root(tmp_path):
    library = make(tmp_path / "usr/lib64/libnvidia-ml.so.580.65.06")
    make(library.with_name(LIBRARY), link_to="/usr/lib64/libnvidia-ml.so.580.65.06")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", "-o", library, "-xc", "-"],
        input=b"int only_in_this_test(void) { return 42; }",
        check=True,
    )
    script = (
        "import pathlib, sys, pynvml\n"
        "from reslice.agent.hardware.driver_root import load_library\n"
        "load_library(pathlib.Path(sys.argv[1]))\n"
        "pynvml._LoadNvmlLibrary()\n"
        "print(pynvml.nvmlLib.only_in_this_test())\n"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]) == b"42\n"


@pytest.fixture
def proc(tmp_path):
    """GPU 0 with instance 7, under a major number that is reserved for experiments."""
    proc = tmp_path / "proc"
    make(proc / "devices").write_text("239 nvidia-caps-imex-channels\n240 nvidia-caps\n")
    for folder, minor in (("gi7", 66), ("gi7/ci0", 67)):
        make(proc / f"driver/nvidia/capabilities/gpu0/mig/{folder}/access").write_text(
            f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\nDeviceFileModify: 1\n"
        )
    (tmp_path / "dev/nvidia-caps").mkdir(parents=True)
    return proc


def test_missing_and_outdated_capability_nodes_are_made(tmp_path, proc):
    try:
        os.mknod(tmp_path / "dev/nvidia-caps/nvidia-cap66", stat.S_IFCHR, os.makedev(241, 66))
    except PermissionError:
        pytest.skip("only root may make device nodes")

    paths = provide_capability_nodes(tmp_path, proc, 0, 7, 0)

    assert paths == ["/dev/nvidia-caps/nvidia-cap66", "/dev/nvidia-caps/nvidia-cap67"]
    made = [(tmp_path / path.lstrip("/")).stat() for path in paths]
    assert [node.st_rdev for node in made] == [os.makedev(240, 66), os.makedev(240, 67)]
    assert {stat.filemode(node.st_mode)[:2] for node in made} == {"cr"}


def test_a_garbled_capability_file_is_named(tmp_path, proc):
    access = proc / "driver/nvidia/capabilities/gpu0/mig/gi7/access"
    access.write_text("")
    with pytest.raises(OSError, match=f"{access} has no line"):
        provide_capability_nodes(tmp_path, proc, 0, 7, 0)
