"""Tells when the NVIDIA driver has been upgraded under a running agent."""


class LibraryReplacedError(OSError):
    """The NVML library on disk is no longer the one that this process has loaded."""
