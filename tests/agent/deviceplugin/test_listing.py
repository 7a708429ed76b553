import asyncio
from types import SimpleNamespace

from reslice.agent.deviceplugin import kubelet as kubelet_module
from reslice.agent.deviceplugin.kubelet import Listing


def test_no_list_is_under_way_during_an_allocation(monkeypatch):
    monkeypatch.setattr(kubelet_module, "ALLOCATING_SECONDS", 60)
    monkeypatch.setattr(kubelet_module, "ANSWER_SECONDS", 60)
    steps = []

    async def holdings():
        steps.append("asked")
        for _ in range(5):
            await asyncio.sleep(0)
        steps.append("answered")

    async def ask_twice(asker):
        await asker.holdings()
        await asker.holdings()

    async def main():
        asker = Listing(SimpleNamespace(holdings=holdings))
        asking = asyncio.create_task(ask_twice(asker))
        await asyncio.sleep(0)
        await asker.begin_allocation()
        steps.append("allocating")
        asker.end_allocation()
        await asking

    asyncio.run(main())

    assert steps == ["asked", "answered", "allocating", "asked", "answered"]
