"""Training, reading and storing CatBoost models."""

import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from catboost import CatBoost, Pool

# Two CatBoost fits at once in one process now and then end in a segmentation fault.
_TRAINING = threading.Lock()


def boost(
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    train: np.ndarray,
    stop: np.ndarray | None = None,
    errors: list[float] | None = None,
    **settings: Any,
) -> CatBoost | None:
    """Fit on the `train` rows and stop early on the `stop` rows. None if nothing can be learned.

    Args:
        errors: A list to fill with the loss on the `stop` rows after each tree.
    """
    if not train.any():
        return None
    varies = np.fmin.reduce(x[train], initial=np.inf) < np.fmax.reduce(x[train], initial=-np.inf)
    missing = np.isnan(x[train])
    if (
        not (varies | (missing.any(0) & ~missing.all(0))).any()
        or not np.ptp(y[train], axis=0).all()
    ):
        return None
    threads = settings.setdefault("thread_count", torch.get_num_threads())
    settings.setdefault("loss_function", "RMSE" if y.shape[1] == 1 else "MultiRMSE")

    def rows(mask: np.ndarray) -> Pool:
        return Pool(x[mask], y[mask], weight=weight[mask], thread_count=threads)

    model = CatBoost(settings | {"allow_writing_files": False, "logging_level": "Silent"})
    held_out = rows(stop) if stop is not None and stop.any() else None
    with _TRAINING:
        model.fit(rows(train), eval_set=held_out)
    if errors is not None and held_out is not None:
        errors += model.get_evals_result()["validation"][settings["loss_function"]]
    # CatBoost parses its training notes on every call, at 20 times the cost of predicting a row.
    notes = model.get_metadata()
    for key in list(notes):
        del notes[key]
    return model


def pool(data: Any, **options: Any) -> Pool:
    return Pool(data, thread_count=threads_for(len(data)), **options)


def threads_for(rows: int) -> int:
    return torch.get_num_threads() if rows > 256 else 1


def predict(model: CatBoost | None, rows: Pool, targets: int) -> np.ndarray:
    count = rows.num_row()
    if model is None:
        return np.zeros((count, targets))
    return model.predict(rows, thread_count=threads_for(count)).reshape(count, targets)


def leaves(model: CatBoost, rows: Pool) -> np.ndarray:
    return model.calc_leaf_indexes(rows, thread_count=threads_for(rows.num_row()))


def importances(model: CatBoost) -> np.ndarray:
    """Each column's share in the model's predictions."""
    with _TRAINING:
        percent = model.get_feature_importance(type="PredictionValuesChange", thread_count=1)
    return np.nan_to_num(percent) / 100


def export(model: CatBoost, file_format: str = "cbm") -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trees"
        model.save_model(str(path), format=file_format)
        return path.read_bytes()


def to_tensor(model: CatBoost | None) -> torch.Tensor | None:
    return None if model is None else torch.frombuffer(bytearray(export(model)), dtype=torch.uint8)


def from_tensor(blob: torch.Tensor | None) -> CatBoost | None:
    return None if blob is None else CatBoost().load_model(blob=blob.numpy(force=True).tobytes())
