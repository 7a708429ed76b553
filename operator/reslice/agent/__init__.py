"""The node process. handlers.py puts it together, and reconcile.py is its loop.

Each pass reads the `hardware`, works out the node's `state`, has the back end offer the devices,
reports on the Node, and leaves the rest to `changing`. The loop knows two protocols only:

    backend.Backend      how the kubelet gets devices    deviceplugin/, dra/
    hardware.Hardware    how GPUs are read and changed   hardware/nvml/

keeper.py is the process above it, which holds the back end's sockets and restarts the agent.
`runtime` prepares devices for containers under any back end, and `metering` watches their use.
"""
