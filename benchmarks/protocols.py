"""The TreeFlow paper's data sets and its train/test splits."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split


@dataclass
class Split:
    X: pd.DataFrame
    y: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray
    categorical: list[str]
    seed: int

    def holdout(self) -> "Split":
        """The training rows alone, with a fifth of them in the place of the test rows."""
        X, X_held, y, y_held = train_test_split(
            self.X, self.y, test_size=0.2, random_state=self.seed
        )
        return Split(X, y, X_held, y_held, self.categorical, self.seed)


def catalogue(data: Path) -> dict[str, dict]:
    return json.loads((data / "datasets.json").read_text())


def split_count(data: Path, name: str) -> int:
    group = catalogue(data)[name]["group"]
    if group == "uci":
        return (
            pd.read_parquet(data / "uci_splits.parquet").query("dataset == @name").split.nunique()
        )
    return 5 if group == "mixed" else 1


def load_split(data: Path, name: str, split: int) -> Split:
    entry = catalogue(data)[name]
    table = pd.read_parquet(data / f"{name}.parquet")
    rows, seed = np.arange(len(table)), split + 1
    if entry["group"] == "mixed":
        train, test = train_test_split(rows, test_size=0.2, random_state=seed)
    else:
        if entry["group"] == "uci":
            listed = pd.read_parquet(data / "uci_splits.parquet")
            test = listed.query("dataset == @name and split == @split").row.to_numpy()
        else:
            test = rows[table.pop("is_test")]
        shuffle = np.random.default_rng(seed).permutation  # several files are sorted
        train, test = shuffle(np.setdiff1d(rows, test)), shuffle(test)
    y = table[entry["targets"]].to_numpy(float).squeeze()
    y = np.log10(y) if entry["log10_target"] else y
    X = table.drop(columns=entry["targets"])
    return Split(X.iloc[train], y[train], X.iloc[test], y[test], entry["categorical"], seed)
