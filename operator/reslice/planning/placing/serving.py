"""Places the pods of one priority that are under no ordered policy."""

import heapq
from collections import Counter
from collections.abc import Sequence

from reslice.model.pods import Pod
from reslice.planning.gpus.fitting import taking
from reslice.planning.gpus.spaces import Gpus
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.lapses import explain_lapse, second_try
from reslice.planning.placing.queues import Queue, rank
from reslice.planning.placing.rehearsals import rehearse_left_over
from reslice.planning.placing.search import Pick, repack


class Round:
    """Best fit, and a search if pods are left over."""

    def __init__(self, draft: Draft, queues: Sequence[Queue]) -> None:
        self._draft, self._board, self._queues = draft, draft.board, queues
        self._picks: list[Pick] = []
        """Places that are taken on the board but not yet reserved: the search may change them."""
        self._bases: dict[int, Gpus] = {}
        """By position, the nodes as they would be without the picks."""
        self._reserved: Counter[Queue] = Counter()
        """How many pods, from each queue's front, have a final place. The next get its picks."""

    def run(self) -> None:
        self._best_fit()
        if self._picks and any(queue.head for queue in self._queues):
            fresh = [q for q in self._queues if q.pods[0].uid not in self._draft.lapses]
            picks = repack(self._draft, self._picks, self._bases, fresh)
            changed, self._picks = sorted(map(id, picks)) != sorted(map(id, self._picks)), picks
            if changed:
                self._best_fit()  # A pod that the search left out may fit elsewhere.
        for queue, position, slices in self._picks:
            site = self._board.sites[position]
            self._draft.reserve(self._next_of(queue), site, slices, self._draft.new_expiry)
        rehearse_left_over(self._draft, self._queues)

    def _next_of(self, queue: Queue) -> Pod:
        """The oldest pod without a final place. A queue's pods differ in nothing else."""
        self._reserved[queue] += 1
        return queue.pods[self._reserved[queue] - 1]

    def _best_fit(self) -> None:
        heap = [(rank(q.head), index) for index, q in enumerate(self._queues) if q.head]
        heapq.heapify(heap)
        while heap:
            index = heapq.heappop(heap)[1]
            queue = self._queues[index]
            if self._serve(queue, queue.pods[queue.served]):
                queue.served += 1
                if head := queue.head:
                    heapq.heappush(heap, (rank(head), index))

    def _serve(self, queue: Queue, pod: Pod) -> bool:
        """Returns whether the pod has been dealt with."""
        board, lapses = self._board, self._draft.lapses.get(pod.uid)
        nodes = board.live_nodes_for(pod)
        choice = second_try(self._draft, pod, lapses, nodes) if lapses else board.best(pod, nodes)
        if choice is None:
            return bool(lapses) and explain_lapse(self._draft, pod, nodes)
        site, (_, slices), _ = choice
        base = self._bases.setdefault(site.position, site.spaces)
        if lapses or site.is_in(board.delicate) or not board.is_repackable(pod):
            self._bases[site.position] = taking(base, slices)
            self._draft.commit(self._next_of(queue), choice)
        else:
            board.place(pod, site, slices)
            self._picks.append(Pick(queue, site.position, slices))
        return True
