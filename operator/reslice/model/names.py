"""Names that the planner, the agent and the manifests agree on."""

GROUP = "reslice.dev"
VERSION = "v1alpha1"
NAMESPACE = "reslice-system"
POLICY_KIND = "PartitionPolicy"
POLICY_PLURAL = "partitionpolicies"
SHARING_KIND = "SharingPolicy"
SHARING_PLURAL = "sharingpolicies"
GEOMETRY_CONFIGMAP = "reslice-geometries"
PLACEHOLDER_LABEL = f"{GROUP}/placeholder"
PLACEHOLDER_PRIORITY_CLASS = "reslice-placeholder"
PLACEHOLDER_PRIORITY = 10**9
NOMINATION_ANNOTATION = f"{GROUP}/nomination"
MEMORY_LIMIT_ANNOTATION = f"{GROUP}/gpu-memory-limit"
BACKEND_LABEL = f"{GROUP}/backend"
"""With the value `dra`, the manifests have a node served through DRA."""
GATE = f"{GROUP}/placement"
REQUEST_ANNOTATION = f"{GROUP}/request"
ASSIGNMENT_ANNOTATION = f"{GROUP}/assignment"
BEHIND_ANNOTATION = f"{GROUP}/behind"
MOVABLE_ANNOTATION = f"{GROUP}/movable"
DURATION_ANNOTATION = f"{GROUP}/expected-duration"
DEFAULT_SCHEDULER = "default-scheduler"
GKE_ACCELERATOR = "cloud.google.com/gke-accelerator"
SCHEDULER_NAMES = (DEFAULT_SCHEDULER, "gke.io/optimize-utilization-scheduler")
"""The names of kube-scheduler. GKE gives pods the second under optimize-utilization."""
GPU_TAINT = "nvidia.com/gpu"
SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
OWN_ACCELERATOR_LABELS = ("k8s.amazonaws.com/accelerator", "cluster-api/accelerator")
"""The Cluster Autoscaler's GPU labels that an administrator sets, and can leave off."""
ACCELERATOR_LABELS = (
    GKE_ACCELERATOR,
    "kubernetes.azure.com/accelerator",
    "accelerator",
    *OWN_ACCELERATOR_LABELS,
)
EXPECTED = "expected:"
"""It begins the UID of a pod that has yet to be made, in a plan and in a reservation."""
PLANNER_LEASE = "reslice-planner"
