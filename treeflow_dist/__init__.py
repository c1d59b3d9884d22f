"""Probabilistic regression on tables: gradient-boosted trees and an exact continuous flow."""

from torch.distributions import Distribution as _Distribution

# Importing Pyro and zuko switches argument validation on and off for the whole process.
_validate_args = _Distribution._validate_args

from . import calibration, scoring
from .context import ContextNet
from .distribution import TreeFlowDistribution
from .estimators import NeuroTreeClassifier, NeuroTreeRegressor, TreeFlowRegressor
from .features import Features, Featurizer
from .flows import ExactFlow
from .model import TreeFlow
from .neuro_featurizer import NeuroTreeFeaturizer
from .neurotree import NeuroTree, StackTree
from .trees import CatBoostFeaturizer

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
    "StackTree",
    "TreeFlow",
    "TreeFlowDistribution",
    "TreeFlowRegressor",
    "calibration",
    "scoring",
]
