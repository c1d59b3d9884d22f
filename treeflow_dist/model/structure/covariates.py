"""The columns given as `context=`: a linear effect each, and an input to the context net."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...data.matching import read_by_name
from ...features import Features
from ...numerics.robust import robust_scale
from ...numerics.tensors import constant


@dataclass(frozen=True)
class Covariates:
    """Covariates that bypass the trees.

    Attributes:
        loc, scale: Standardise them.
        reach: `(2, covariates)` standard values at which the net's input stops, so that only the
            linear effect extrapolates.
        estimate, std_error: `(covariates, targets)` effects of one unit, on the link scale.
    """

    names: list[str] | None
    loc: np.ndarray
    scale: np.ndarray
    reach: np.ndarray
    estimate: np.ndarray
    std_error: np.ndarray

    @classmethod
    def describe(cls, context: np.ndarray, names: list[str] | None, targets: int) -> "Covariates":
        """Covariates with no effects yet."""
        for column in np.flatnonzero(np.ptp(context, axis=0) == 0):
            raise ValueError(
                f"context column {names[column] if names else int(column)!r} is constant, so its "
                "effect cannot be estimated. Leave it out."
            )
        loc = np.median(context, 0)
        scale = np.array([robust_scale(column) for column in context.T])
        ordered = np.sort((context - loc) / scale, 0)
        # The ends are extended by their last step, so that they are no row's own values.
        reach = 2 * ordered[[0, -1]] - ordered[[1, -2]]
        none = np.zeros((len(loc), targets))
        return cls(names, loc, scale, reach, none, none)

    def __len__(self) -> int:
        return len(self.loc)

    def apply(self, features: Features, context: Any) -> Features:
        """Append the standardised covariates to the columns, and add their effects to the shift."""
        if context is None and not len(self):
            return features
        if context is None or not len(self):
            raise ValueError(
                f"The model was fitted with {len(self)} covariates in context=, and needs as many "
                "now."
            )
        values = self._read(context).to(features.columns.device, torch.float64)
        centred = values - constant(self.loc, values)
        standard = (centred / constant(self.scale, values)).clamp(*constant(self.reach, values))
        features = features.with_columns(standard)
        return features.adding(shift=centred @ constant(self.estimate, values))

    def table(self, target_names: list[Any]) -> pd.DataFrame:
        names = pd.Index(self.names or range(len(self)), name="covariate")
        if len(target_names) > 1:
            names = pd.MultiIndex.from_product([target_names, names], names=["target", "covariate"])
        columns = {"estimate": self.estimate.T.ravel(), "std_error": self.std_error.T.ravel()}
        return pd.DataFrame(columns, names)

    def _read(self, context: Any) -> Tensor:
        if not isinstance(context, Tensor):
            context = torch.from_numpy(read_by_name("context", context, self.names))
        if len(self) == 1 and context.shape[-1:] != (1,):
            context = context.unsqueeze(-1)
        if context.shape[-1:] != (len(self),):
            raise ValueError(
                f"context has shape {tuple(context.shape)}; it must end in {len(self)}."
            )
        return context
