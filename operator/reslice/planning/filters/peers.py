"""Which of many pod selectors include a pod, without trying each."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from reslice.model.pods import Pod
from reslice.model.selectors import NOBODY, Peers
from reslice.model.storage import NAME_LABEL, Namespace


class NamespaceLabels(dict[str, Mapping[str, str]]):
    """Of an unknown namespace, only the label that every namespace has is known."""

    def __init__(self, namespaces: Iterable[Namespace]) -> None:
        super().__init__((namespace.name, namespace.labels) for namespace in namespaces)

    def __missing__(self, name: str) -> Mapping[str, str]:
        self[name] = {NAME_LABEL: name}
        return self[name]


class PeerIndex:
    """Files each selector under labels of which a pod must have one."""

    def __init__(self, groups: Collection[Peers], namespace_labels: NamespaceLabels) -> None:
        self._namespace_labels = namespace_labels
        self._filed: defaultdict[tuple[str, str], list[Peers]] = defaultdict(list)
        self._unfiled: list[Peers] = []
        # Under `component=worker`, which all share, every selector would be tried on every pod.
        uses = Counter(requirement for peers in groups for requirement in peers.selector)
        for peers in groups:
            if listing := [r for r in peers.selector if r.operator == "In"]:
                rarest = min(listing, key=uses.__getitem__)
                for value in set(rarest.values):
                    self._filed[rarest.key, value].append(peers)
            elif peers != NOBODY:
                self._unfiled.append(peers)
        self._labels = frozenset(self._filed)
        self._keys = frozenset(requirement.key for requirement in uses)
        self._known: dict[tuple[object, ...], frozenset[Peers]] = {}

    def sift(self, pods: Iterable[Pod]) -> Iterable[Pod]:
        """Quickly drop most of the pods that no selector includes."""
        if self._unfiled:
            return pods
        return [pod for pod in pods if not self._labels.isdisjoint(pod.labels.items())]

    def including(self, pod: Pod) -> frozenset[Peers]:
        labels = pod.labels
        read = [label for label in labels.items() if label[0] in self._keys]
        key = (pod.namespace, *read)
        found = self._known.get(key)
        if found is None:
            likely = self._unfiled + [p for label in read for p in self._filed.get(label, ())]
            home = pod.namespace, self._namespace_labels[pod.namespace]
            found = self._known[key] = frozenset(p for p in likely if p.include(labels, *home))
        return found
