"""The node process. Start at loop.py.

Each pass reads `gpus`, works out their `state`, tells the `kubelet`, and leaves the rest to
`changing`. The kubelet's calls are answered from `choosing` and `runtime`.
"""
