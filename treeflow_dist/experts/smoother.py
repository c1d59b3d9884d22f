"""The expert for smooth functions of many columns: one small network for each fold."""

import copy
from dataclasses import asdict, dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import hardswish

from ..features.context import ContextNet
from ..features.contract import Examples, Features, Sizes
from ..nn.layers import MemberLinear
from ..nn.training import Schedule, train_on_folds
from .base import Expert, Prediction, Record
from .inputs import Inputs

CHUNK_ROWS = 2048
SHARPNESS = 3


@dataclass(frozen=True)
class SmootherSettings:
    """The widths of the layers, the peak learning rate, and a factor on the number of steps."""

    hidden: tuple[int, ...] = (64, 64, 64)
    rate: float = 0.02
    length: float = 1.0


def _sharp_swish(x: Tensor) -> Tensor:
    """Learns edges nearly as well as ReLU and curves nearly as well as SiLU, at ReLU's cost."""
    return hardswish(SHARPNESS * x) * (1 / SHARPNESS)


class _Networks(nn.Module):
    def __init__(self, sizes: Sizes, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.sizes = sizes
        self.body = ContextNet(sizes, hidden=hidden, twins=False, activation=_sharp_swish)
        self.head = MemberLinear(sizes.members, self.body.out_features, sizes.targets, gain=0)

    def forward(self, features: Features) -> Tensor:
        """`(folds, rows, targets)` predictions."""
        no_anchors = features.columns.new_zeros(self.sizes.members, len(features), 0)
        return self.head(self.body(features, no_anchors, None))

    def streamlined(self) -> "_Networks":
        """A quicker copy, which has the activation's two factors in its weights."""
        twin = copy.deepcopy(self)
        layers = [*twin.body.early, twin.body.last]
        for layer in layers:
            layer.bias.data *= SHARPNESS
        layers[0].weight.data *= SHARPNESS
        twin.head.weight.data /= SHARPNESS
        twin.body.activation = partial(hardswish, inplace=True)
        return twin


class Smoother(Expert):
    """Multilayer perceptrons on the columns, their sine features and embeddings of the levels.

    They train on the model's device and predict on the CPU. They are no submodule of the model, so
    no later training can move them.
    """

    kind = "smoother"
    networks: _Networks

    def __init__(self, settings: SmootherSettings | None = None) -> None:
        self.settings = settings or SmootherSettings()

    def fit(self, examples: Examples, inputs: Inputs) -> bool:
        folds = examples.folds
        sizes = Sizes(
            columns=inputs.columns.shape[1],
            levels=inputs.encoding.effects.shape[1],
            targets=examples.y.shape[1],
            members=folds.count,
        )
        networks = _Networks(sizes, self.settings.hidden).to(examples.device)
        features = inputs.features.cast(networks.head.bias)
        y = torch.from_numpy(examples.y).to(networks.head.bias)

        def log_error(rows: Tensor, shares: Tensor) -> Tensor:
            errors = (networks(features[rows]) - y[rows]).square()
            return ((errors * shares[..., None]).sum((0, 1)) + 1e-8).log().mean() / 2

        # The usual steps are too few for a small table with little noise.
        length = float(np.clip(2000 / len(y), 1, 2))
        decay = min(500 / len(y), 0.1) / length**2
        schedule = Schedule(self.settings.rate, decay, length * self.settings.length)
        trains = folds.trains.T * examples.weight
        train_on_folds(networks, log_error, trains, folds.tests.T * examples.weight, schedule)
        self._keep(networks)
        return True

    def _keep(self, networks: _Networks) -> None:
        self.networks = networks.cpu().eval().requires_grad_(False)
        self._serving = self.networks.streamlined()

    def predict(self, inputs: Inputs, fold: np.ndarray | None = None) -> Prediction:
        features = inputs.features.cast(self.networks.head.bias)
        starts = range(0, len(features), CHUNK_ROWS)
        every = torch.cat([self._serving(features[i : i + CHUNK_ROWS]) for i in starts], 1)
        location = every.double().numpy(force=True)
        return Prediction(inputs.by_fold(fold, lambda k, rows: location[k, rows]))

    def to_record(self) -> Record:
        return {
            "sizes": asdict(self.networks.sizes),
            "hidden": list(self.settings.hidden),
            "weights": dict(self.networks.state_dict()),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        expert = cls(SmootherSettings(hidden=tuple(record["hidden"])))
        networks = _Networks(Sizes(**record["sizes"]), expert.settings.hidden)
        networks.load_state_dict(record["weights"], assign=True)
        expert._keep(networks)
        return expert
