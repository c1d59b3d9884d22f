"""One view of any forecast, whether a torch or Pyro distribution or samples: its marginals."""

from .forecasts import Forecast, as_tensor, draw, log_prob, pair, pair_censored, uncensored
from .views import Marginals

__all__ = [
    "Forecast",
    "Marginals",
    "as_tensor",
    "draw",
    "log_prob",
    "pair",
    "pair_censored",
    "uncensored",
]
