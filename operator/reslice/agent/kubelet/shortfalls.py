"""Tells a pod that its shares are of an older and smaller unit than its policy's.

A device in use keeps its free shares on offer. To refuse them would fail pods for a policy's edit.
"""

from collections.abc import Collection, Iterable, Iterator

from reslice.agent.state.offers import Offers
from reslice.agent.state.usage import Usage
from reslice.kube.events import Notice, Subject
from reslice.model.pods import Pod
from reslice.model.shares import uuid_of


def shortfalls(
    undersized: Collection[str], usage: Usage, pods: Iterable[Pod], offers: Offers
) -> Iterator[Notice]:
    records = ((id_, usage.allocations.get(id_)) for id_ in sorted(undersized))
    held = {r.pod: offers.get((r.resource, uuid_of(id_))) for id_, r in records if r}
    for pod in pods:
        if offer := held.get(pod.key):
            message = (
                f"Its shares of {offer.resource} have {offer.shape.mib} MiB each, which is less "
                f"than that name now stands for. GPU {offer.place.gpu} keeps that older unit "
                "until its pods have ended, and no other device on the node had room."
            )
            subject = Subject("Pod", pod.namespace, pod.name, pod.uid)
            yield Notice(subject, "SmallerShares", message, once=True)
