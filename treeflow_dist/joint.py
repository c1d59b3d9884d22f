"""The distribution of several targets."""

from .distributions.joint import JointTreeFlowDistribution

__all__ = ["JointTreeFlowDistribution"]
