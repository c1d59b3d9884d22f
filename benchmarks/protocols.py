"""The data sets and their splits into training and test rows."""

import json
from dataclasses import dataclass, replace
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
    log10: bool = False  # whether y is the logarithm of what was recorded

    def holdout(self) -> "Split":
        """The training rows alone, with a fifth of them in the place of the test rows."""
        X, X_held, y, y_held = train_test_split(
            self.X, self.y, test_size=0.2, random_state=self.seed
        )
        return replace(self, X=X, y=y, X_test=X_held, y_test=y_held)

    def cells(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the interval that each recorded value stands for.

        It is one step of the last decimal place that the training targets use, and at least a
        thousandth of their standard deviation.
        """
        step = _last_place(10**self.y if self.log10 else self.y)
        if self.log10:
            step = step / (10**y * np.log(10))
        half = np.maximum(step, self.y.std() / 1000) / 2
        return y - half, y + half


def _last_place(values: np.ndarray) -> float:
    for decimals in range(-3, 9):
        if np.allclose(values, values.round(decimals), rtol=1e-9, atol=0):
            return 10.0**-decimals
    return 0.0


def catalogue(data: Path) -> dict[str, dict]:
    return json.loads((data / "datasets.json").read_text())


def small_sets(data: Path) -> list[str]:
    return [f"small/{path.stem}" for path in sorted(data.glob("small/*.parquet"))]


def paper_sets(data: Path) -> list[str]:
    """The TreeFlow paper's sets, smallest first."""
    entries = catalogue(data)
    names = [name for name, entry in entries.items() if entry["group"] != "neurotree"]
    return sorted(names, key=lambda name: entries[name]["rows"])


def split_count(data: Path, name: str) -> int:
    group = "small" if name.startswith("small/") else catalogue(data)[name]["group"]
    if group == "uci":
        return (
            pd.read_parquet(data / "uci_splits.parquet").query("dataset == @name").split.nunique()
        )
    return 5 if group == "mixed" else 1


def load_split(data: Path, name: str, split: int) -> Split:
    table = pd.read_parquet(data / f"{name}.parquet")
    if name.startswith("small/"):
        text = list(table.select_dtypes(exclude=["number", "bool", "datetime"]))
        entry = {"group": "small", "targets": ["target"], "categorical": text}
    else:
        entry = catalogue(data)[name]
    rows = np.arange(len(table))
    seed = split + 1
    if entry["group"] == "mixed":
        train, test = train_test_split(rows, test_size=0.2, random_state=seed)
    else:
        if entry["group"] == "uci":
            listed = pd.read_parquet(data / "uci_splits.parquet")
            test = listed.query("dataset == @name and split == @split").row.to_numpy()
        else:
            test = rows[table.pop("is_test")]
        shuffle = np.random.default_rng(seed).permutation  # several files are sorted
        train = shuffle(np.setdiff1d(rows, test))
        test = shuffle(test)
    log10 = entry.get("log10_target", False)
    y = table[entry["targets"]].to_numpy(float).squeeze()
    y = np.log10(y) if log10 else y
    X = table.drop(columns=entry["targets"])
    return Split(X.iloc[train], y[train], X.iloc[test], y[test], entry["categorical"], seed, log10)
