"""Pure decisions: a snapshot goes in, a plan comes out. Start at `plan.py`.

It reads a `snapshot.py` and yields `decisions.py`. Each folder imports only from those below it:

    replay      `reslice simulate`: many plans, in virtual time
    ordering    pods behind our gate: whose turn it is, and when they go
    explaining  why a pod waits, and the status of each policy
    eviction    whom to evict for a pod that fits nowhere
    placing     a pod's best place among all nodes, or space held for it
    sizing      for the webhook: which resource a request by memory becomes
    filters     which nodes the scheduler would allow
    nodes       one node, from its status and pods to its next spec
    sharing     shared devices, and which shares a pod gets
    gpus        what may be carved on a GPU, and what a slice costs there

docs/concepts.md has the users' words, and docs/planning.md the rules. A plan works on these:

    Draft       the plan so far: placements, holds, and what pods are told
    Board       all managed nodes, indexed by what a place would cost on each
    Site        one node, as far as this plan has filled it
    Survey      that node before any waiting pod is looked at; reused while it is unchanged
    GpuInfo       one GPU: its taken and idle instances, and the cost of each further one
    SharePool       the shares that a node's devices have left
    Choice      what one node would give one pod
    Queue       waiting pods that differ only in age

Other words of the code:

    nodes       as an int, a set of nodes: see `bitsets.py`
    kind        what a pod asks for: a profile, `whole`, or the name of a shared resource
    wish        a request by memory and cores
    queued      behind reslice's own gate; `gated` is behind someone else's
    closed      the slots of a GPU that are held for a pod
    debt        requests of bound pods that no device covers; each hides one from the scheduler
    spare       a device that is carved only to cover a debt
    lapse       the expiry of a reservation whose pod still waits
    rest        a stored pause: of a GPU after a switch of its mode, or of a pod after its hold
    rehearsal   what a policy with `dryRun` would do
"""
