"""The reasons in the Events of pods that wait."""

from enum import StrEnum


class Reason(StrEnum):
    """Why a pod waits. These are Event reasons, so they are never renamed."""

    NO_MANAGED_NODE = "NoManagedNode"
    UNKNOWN_PROFILE = "UnknownProfile"
    NODE_UNAVAILABLE = "NodeUnavailable"
    NODE_FILTERED = "NodeFiltered"
    TOO_LARGE = "TooLarge"
    TOO_COMPLEX = "TooComplex"
    MIG_OFF = "MigOff"
    GEOMETRY_INVALID = "GeometryInvalid"
    GEOMETRY_FORBIDS = "GeometryForbids"
    FULL = "Full"
    FRAGMENTED = "Fragmented"
    SPACE_HELD = "SpaceHeld"
    HELD_FOR_ANOTHER_POD = "HeldForAnotherPod"
    PREEMPTING = "Preempting"
    CARVE_FAILED = "CarveFailed"
    SLICE_NOT_TAKEN = "SliceNotTaken"
    DRY_RUN = "DryRun"
    MIG_ON = "MigOn"
    NEEDS_REBOOT = "NeedsReboot"
    MODE_SETTLING = "ModeSettling"
    SWITCH_FAILED = "SwitchFailed"
    SHARED = "OnlyShared"
    NOT_SHARED = "NotShared"
    GPU_FILTERED = "GpuFiltered"
    NOT_TRANSLATED = "NotTranslated"
    EVICTING = "Evicting"
