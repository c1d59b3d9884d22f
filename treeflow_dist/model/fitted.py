"""What a fit learns besides its modules' weights, and its record in a model file."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..data.schema import Schema
from ..distributions.target import Target
from ..features import Sizes
from ..flows.calibration import Calibration
from .memory import Memory
from .novelty import Novelty
from .structure import Structure


@dataclass(frozen=True)
class Fitted:
    """Everything but the featurizer and the networks.

    Attributes:
        shares: Each member's weight in the prediction for a new row.
        member_calibration: Calibrates a lone member, as `target.calibration` does their average.
        max_anchor: The context net sees anchors up to this size. A far subgroup's would swamp it.
    """

    schema: Schema
    target: Target
    sizes: Sizes
    structure: Structure
    novelty: Novelty | None = None
    memory: Memory = field(default_factory=lambda: Memory({}))
    shares: list[float] = field(default_factory=list)
    member_calibration: Calibration | None = None
    max_anchor: float = 6.0

    def to_record(self) -> dict[str, Any]:
        return {
            "columns": self.schema.to_record(),
            "target": self.target.to_record(),
            "sizes": asdict(self.sizes),
            "structure": self.structure.to_record(),
            "novelty": self.novelty and self.novelty.to_record(),
            "memory": self.memory.to_record(),
            "shares": self.shares,
            "member_calibration": self.member_calibration and self.member_calibration.to_record(),
            "max_anchor": self.max_anchor,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Fitted":
        return cls(
            Schema.from_record(record["columns"]),
            Target.from_record(record["target"]),
            Sizes(**record["sizes"]),
            Structure.from_record(record["structure"]),
            record["novelty"] and Novelty.from_record(record["novelty"]),
            Memory.from_record(record["memory"]),
            record["shares"],
            record["member_calibration"] and Calibration.from_record(record["member_calibration"]),
            record["max_anchor"],
        )
