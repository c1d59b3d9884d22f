"""How a fitted model's prediction depends on its columns.

Every row is predicted as a new one, as by `model(X, cross_fitted=False)`, so that all answers
describe one function. They describe the model, and not what causes the target.
"""

from .dependence import quantiles_along
from .shapley import contributions

__all__ = ["contributions", "quantiles_along"]
