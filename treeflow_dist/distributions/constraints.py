"""The support of a law with point masses."""

from typing import Any, NoReturn

from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to


class WithPointMasses(constraints.Constraint):
    """A range in which some values carry a mass.

    Pyro's samplers and guides ask for a bijection to a latent site's support, and would then miss
    the masses. This constraint refuses to give one.
    """

    def __init__(self, hull: constraints.Constraint) -> None:
        self.hull = hull
        self.event_dim = hull.event_dim

    def check(self, value: Tensor) -> Tensor:
        return self.hull.check(value)

    def __getattr__(self, name: str) -> Any:
        if name in ("lower_bound", "upper_bound"):
            return getattr(self.hull, name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"WithPointMasses({self.hull})"


@biject_to.register(WithPointMasses)
@transform_to.register(WithPointMasses)
def _refuse(constraint: WithPointMasses) -> NoReturn:
    raise NotImplementedError(
        "A distribution with point masses cannot be a continuous latent site: the sampler would "
        "never land on them. Observe it, draw from it with Predictive, or fit the target with "
        "support=constraints.integer_interval(a, b), which Pyro can enumerate."
    )
