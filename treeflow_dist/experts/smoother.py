"""A smooth second opinion beside the anchor trees."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import hardswish

from ..features.context import ContextNet
from ..features.contract import Features, Sizes
from ..nn.layers import MemberLinear
from ..nn.training import Schedule, train_on_folds

CHUNK_ROWS = 2048


def _sharp_swish(x: Tensor) -> Tensor:
    """Learns edges nearly as well as ReLU and curves nearly as well as SiLU, at ReLU's cost."""
    return hardswish(3 * x) / 3


class Smoother(nn.Module):
    """One small regression network for each set of training rows.

    Trees approximate a smooth function with steps. Where that is their main error, the anchors lean
    on these networks instead.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.body = ContextNet(sizes, hidden=(64, 64, 64), twins=False, activation=_sharp_swish)
        self.head = MemberLinear(sizes.members, self.body.out_features, sizes.targets, gain=0)

    def forward(self, features: Features) -> Tensor:
        """`(members, rows, targets)` predictions."""
        no_anchors = features.columns.new_zeros(self.sizes.members, len(features), 0)
        return self.head(self.body(features, no_anchors, None))

    def fit(self, features: Features, y: np.ndarray, trains: np.ndarray, tests: np.ndarray) -> None:
        """Train, then freeze. `trains` and `tests` are `(members, rows)` weights."""
        features, target = features.cast(self.head.bias), torch.from_numpy(y).to(self.head.bias)

        def log_error(rows: Tensor, shares: Tensor) -> Tensor:
            errors = (self(features[rows]) - target[rows]).square()
            return ((errors * shares[..., None]).sum((0, 1)) + 1e-8).log().mean() / 2

        # The usual steps are too few for a small table with little noise.
        length = float(np.clip(2000 / len(y), 1, 2))
        schedule = Schedule(rate=0.02, decay=min(500 / len(y), 0.1) / length**2, length=length)
        train_on_folds(self, log_error, trains, tests, schedule)
        self.freeze()

    def freeze(self) -> "Smoother":
        """Turn the weights into buffers, so that no later training of the model can move them."""
        for module in self.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, parameter.data)
        return self

    def predict(self, features: Features) -> np.ndarray:
        """Float64 `(rows, members, targets)` predictions on the CPU."""
        features = features.cast(self.head.bias)
        parts = [self(features[i : i + CHUNK_ROWS]) for i in range(0, len(features), CHUNK_ROWS)]
        return torch.cat(parts, 1).transpose(0, 1).double().numpy(force=True)
