"""Recognise fitted rows, so that each is served by the fold that never saw it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..data.schema import Table
from ..numerics.hashing import positions, row_keys

NEW = -1


def keys_of(table: Table) -> np.ndarray:
    return row_keys(np.hstack([table.numbers.detach().numpy(), table.codes.numpy()]))


def fingerprint(tables: Iterable[Table]) -> str:
    """A digest of a whole table, which comes in chunks."""
    digest = hashlib.sha256()
    for table in tables:
        cells = torch.cat([table.numbers.detach(), table.codes], 1).nan_to_num(np.pi) + 0.0
        digest.update(cells.contiguous().numpy().data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Memory:
    """The fold that holds out each fitted row, found by a hash of the row or of its table.

    Attributes:
        tables: By fingerprint, the folds of each rank's whole table.
        keys, folds: Sorted row hashes, and their folds. Equal rows that lie in several folds are
            left out: no fold is blind to them, and new rows of their kind are to be expected.
            None in a file that knows only its whole table.
    """

    tables: dict[str, np.ndarray]
    keys: np.ndarray | None = None
    folds: np.ndarray | None = None

    @classmethod
    def of(cls, shards: list[tuple[str, np.ndarray, np.ndarray]]) -> "Memory":
        """From each rank's fingerprint, row keys and folds."""
        digests, keys, folds = zip(*shards, strict=True)
        pairs = np.unique(np.concatenate(keys).astype(np.int64) * 256 + np.concatenate(folds))
        _, first, counts = np.unique(pairs >> 8, return_index=True, return_counts=True)
        pairs = pairs[first[counts == 1]]
        tables = dict(zip(digests, folds, strict=True))
        return cls(tables, (pairs >> 8).astype(np.int32), (pairs & 255).astype(np.int8))

    def of_rows(self, table: Table) -> np.ndarray:
        """Each row's fold, or `NEW`."""
        if self.keys is None or self.folds is None or not len(self.keys):
            return np.full(len(table), NEW)
        found = positions(self.keys, keys_of(table))
        return np.where(found >= 0, self.folds[found], NEW)

    def of_table(self, rows: int, tables: Iterable[Table]) -> np.ndarray | None:
        """The rows' folds, if they are a fitted table in its own order."""
        if all(rows != len(folds) for folds in self.tables.values()):
            return None
        return self.tables.get(fingerprint(tables))

    def to_record(self) -> dict[str, Any]:
        rows = [None if each is None else torch.tensor(each) for each in (self.keys, self.folds)]
        return {"tables": {k: torch.tensor(v) for k, v in self.tables.items()}, "rows": rows}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Memory":
        rows = (None if each is None else each.numpy(force=True) for each in record["rows"])
        return cls({k: v.numpy(force=True) for k, v in record["tables"].items()}, *rows)
