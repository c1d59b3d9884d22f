"""Thin scikit-learn shells."""

from .neurotree import NeuroTreeClassifier, NeuroTreeRegressor
from .treeflow import TreeFlowRegressor

__all__ = ["NeuroTreeClassifier", "NeuroTreeRegressor", "TreeFlowRegressor"]
