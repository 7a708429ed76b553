"""Names that the planner, the agent and the manifests agree on."""

GROUP = "reslice.dev"
VERSION = "v1alpha1"
NAMESPACE = "reslice-system"
POLICY_KIND = "PartitionPolicy"
POLICY_PLURAL = "partitionpolicies"
GEOMETRY_CONFIGMAP = "reslice-geometries"
PLACEHOLDER_LABEL = f"{GROUP}/placeholder"
PLACEHOLDER_PRIORITY_CLASS = "reslice-placeholder"
NOMINATION_ANNOTATION = f"{GROUP}/nomination"
APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)
"""A program's own mistakes, which leave the GPU sound. NVIDIA's plugin ignores the same."""
