"""Probabilistic regression on tables: gradient-boosted trees and an exact continuous flow."""

from torch.distributions import Distribution as _Distribution

# Importing Pyro and zuko switches argument validation on and off for the whole process.
_validate_args = _Distribution._validate_args

from . import calibration, explain, scoring
from .distributions.univariate import TreeFlowDistribution
from .estimators import NeuroTreeClassifier, NeuroTreeRegressor, TreeFlowRegressor
from .features.context import ContextNet
from .features.contract import Features, Featurizer
from .featurizers.frozen_trees import CatBoostFeaturizer
from .featurizers.soft_trees import NeuroTreeFeaturizer
from .flows.exact import ExactFlow
from .model.fitting.recipe import Recipe
from .model.treeflow import TreeFlow
from .nn.neurotree import NeuroTree, StackTree

_Distribution.set_default_validate_args(_validate_args)

__all__ = [
    "CatBoostFeaturizer",
    "ContextNet",
    "ExactFlow",
    "Features",
    "Featurizer",
    "NeuroTree",
    "NeuroTreeClassifier",
    "NeuroTreeFeaturizer",
    "NeuroTreeRegressor",
    "Recipe",
    "StackTree",
    "TreeFlow",
    "TreeFlowDistribution",
    "TreeFlowRegressor",
    "calibration",
    "explain",
    "scoring",
]
