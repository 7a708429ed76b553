"""What the agent remembers on disk."""

import asyncio
import json
import shutil

import pytest

from reslice.agent.state.checkpoint import BOOT_ID, Checkpoint
from reslice.agent.state.usage import Allocation
from reslice.model.faults import Fault

SMALL = "nvidia.com/mig-1g.10gb"
VERSION_1 = """{"version": 1, "serving": true, "allocations": {
    "MIG-a": {"resource": "nvidia.com/mig-1g.10gb", "pod": null, "shared": false},
    "GPU-w": {"resource": "nvidia.com/gpu", "pod": "ns/notebook", "shared": false}}}"""
"""Nodes have this on disk, so every later release must read it."""
ALLOCATIONS = {
    "MIG-a": Allocation(resource=SMALL),
    "GPU-w": Allocation(resource="nvidia.com/gpu", pod="ns/notebook"),
}


def test_the_file_is_written_in_the_pinned_format(tmp_path):
    checkpoint = Checkpoint(tmp_path)
    asyncio.run(checkpoint.start_serving())
    asyncio.run(checkpoint.revise({}, ALLOCATIONS))
    asyncio.run(checkpoint.note_offers([(SMALL, "MIG-a")]))
    asyncio.run(checkpoint.note_faults((Fault(gpu=1, uuid="GPU-w", xid=79, boot="b"),)))
    assert json.loads((tmp_path / "state.json").read_text()) == json.loads(
        VERSION_1.replace(', "shared": false', "")
    ) | {
        "offered": [[SMALL, "MIG-a"]],
        "boot": ("/" / BOOT_ID).read_text().strip(),
        "faults": [
            {"gpu": 1, "uuid": "GPU-w", "instance": None, "xid": 79, "boot": "b", "lastClear": ""}
        ],
    }


@pytest.mark.parametrize("text", [VERSION_1, VERSION_1.replace('"pod"', '"added": 1, "pod"')])
def test_the_pinned_format_is_read_also_with_a_later_releases_fields(tmp_path, text):
    (tmp_path / "state.json").write_text(text)
    checkpoint = Checkpoint(tmp_path)
    assert (checkpoint.serving, checkpoint.allocations) == (True, ALLOCATIONS)


def test_an_allocation_is_on_disk_when_allocate_returns(tmp_path):
    asyncio.run(Checkpoint(tmp_path / "new").allocate(SMALL, ["MIG-a"]))
    restarted = Checkpoint(tmp_path / "new")
    assert restarted.allocations == {"MIG-a": Allocation(resource=SMALL)}
    assert not restarted.serving


def test_nothing_is_written_while_nothing_changes(tmp_path):
    (tmp_path / "state.json").write_text(VERSION_1)
    checkpoint = Checkpoint(tmp_path)
    asyncio.run(checkpoint.start_serving())
    asyncio.run(checkpoint.revise(checkpoint.allocations, ALLOCATIONS))
    assert (tmp_path / "state.json").read_text() == VERSION_1


@pytest.mark.parametrize(
    "content", [b"", b"\xff\x00", VERSION_1[:60].encode(), b"[]", b'{"version": 2}']
)
def test_an_unreadable_file_is_set_aside(tmp_path, caplog, content):
    (tmp_path / "state.json").write_bytes(content)
    checkpoint = Checkpoint(tmp_path)
    assert (checkpoint.serving, checkpoint.allocations) == (False, {})
    assert (tmp_path / "state.unreadable").read_bytes() == content
    assert "state.unreadable" in caplog.text


@pytest.mark.parametrize("uuid", ["MIG-a", "MIG-b"], ids=["the same device", "another"])
@pytest.mark.parametrize("allocate_first", [True, False])
def test_an_allocation_during_a_pass_outlives_that_passes_verdict(tmp_path, uuid, allocate_first):
    async def race():
        await checkpoint.allocate(SMALL, ["MIG-a"])
        calls = [checkpoint.revise(checkpoint.allocations, {}), checkpoint.allocate(SMALL, [uuid])]
        await asyncio.gather(*(reversed(calls) if allocate_first else calls))

    checkpoint = Checkpoint(tmp_path)
    asyncio.run(race())
    assert list(checkpoint.allocations) == list(Checkpoint(tmp_path).allocations) == [uuid]


def test_a_failing_disk_fails_no_pod_and_is_written_once_it_works(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path)
    (tmp_path / "state.new").mkdir()
    asyncio.run(checkpoint.allocate(SMALL, ["MIG-a"]))
    assert "Cannot save" in caplog.text
    (tmp_path / "state.new").rmdir()
    asyncio.run(checkpoint.revise(checkpoint.allocations, checkpoint.allocations))
    assert list(Checkpoint(tmp_path).allocations) == ["MIG-a"]


def test_a_directory_that_is_lost_under_a_running_agent_is_written_again(tmp_path):
    checkpoint = Checkpoint(tmp_path / "state")
    asyncio.run(checkpoint.allocate(SMALL, ["MIG-a"]))
    shutil.rmtree(tmp_path / "state")
    asyncio.run(checkpoint.revise(checkpoint.allocations, checkpoint.allocations))
    assert list(Checkpoint(tmp_path / "state").allocations) == ["MIG-a"]


def test_a_folder_in_place_of_the_file_is_set_aside(tmp_path):
    (tmp_path / "state.json").mkdir()
    asyncio.run(Checkpoint(tmp_path).start_serving())
    assert Checkpoint(tmp_path).serving


def test_only_offers_of_this_boot_or_of_an_unknown_one_count_as_recent(tmp_path, monkeypatch):
    boot, offered = tmp_path / "boot_id", ((SMALL, "MIG-a"),)
    monkeypatch.setattr("reslice.agent.state.checkpoint.BOOT_ID", boot)
    asyncio.run(Checkpoint(tmp_path).note_offers(offered))
    boot.write_text("first\n")
    assert Checkpoint(tmp_path).offered_since_boot == offered
    asyncio.run(Checkpoint(tmp_path).note_offers(offered))
    assert Checkpoint(tmp_path).offered_since_boot == offered
    boot.write_text("second\n")
    assert (Checkpoint(tmp_path).offered, Checkpoint(tmp_path).offered_since_boot) == (offered, ())
