"""Files that release 0.1.0 wrote, with its predictions. They are never regenerated.

Each model was fitted to the first 120 rows of `rows.csv`, and scored on the last 20.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from problems import shop

from treeflow_dist import TreeFlow

FOLDER = Path(__file__).parent / "files" / "format1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
ROWS = pd.read_csv(FOLDER / "rows.csv", parse_dates=["day"])
FITTED, NEW = slice(120), slice(120, None)


def results(name, model):
    case = EXPECTED[name]
    X = ROWS.fillna({"town": "Lima"}) if name in ("wrapped", "softened") else ROWS
    y = np.array(case["y"])

    def context(rows):
        return case["context"][rows] if "context" in case else None

    d = model(X[NEW], context(NEW))
    out_of_fold = model(model.featurize(X[FITTED], cross_fitted=True), context(FITTED))
    return {
        "log_prob": d.log_prob(y[NEW]),
        "cdf": d.cdf(y[NEW]),
        "crps": d.crps(y[NEW]),
        "mean": d.mean,
        "quantiles": d.quantiles([0.1, 0.9]),
        "members": model.members(X[NEW], context(NEW)).log_prob(y[NEW])[-1],
        "cross_fitted": out_of_fold.log_prob(y[FITTED])[::6],
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_file_predicts_as_it_did_and_can_be_saved_again(name, tmp_path):
    model = TreeFlow.load(FOLDER / f"{name}.treeflow")
    model.save(tmp_path / "model")
    for each in (model, TreeFlow.load(tmp_path / "model")):
        for query, found in results(name, each).items():
            if query == "crps" and found.dim() == 2:
                # The law is the same, but 0.1.0 integrated several targets' CRPS on other points.
                np.testing.assert_allclose(found.mean(), np.mean(EXPECTED[name][query]), rtol=3e-3)
                continue
            np.testing.assert_allclose(found, EXPECTED[name][query], atol=1e-3, err_msg=query)


def test_the_mean_of_released_counts_follows_a_shift():
    d = TreeFlow.load(FOLDER / "counts.treeflow")(ROWS[NEW])
    wanted = torch.tensor(np.geomspace(0.01, 10_000, 13))[:, None]
    np.testing.assert_allclose(d.shift((wanted / d.mean).log()).mean / wanted, 1, rtol=0.01)


def test_a_released_file_with_every_default():
    X, y = shop(100)
    model = TreeFlow.load(FOLDER / "defaults.treeflow")
    assert torch.equal(model(X).mean, model(X, cross_fitted=True).mean)
    log_prob = model(X, cross_fitted=False).log_prob(y)
    np.testing.assert_allclose(log_prob, np.loadtxt(FOLDER / "defaults.txt"), atol=1e-3)
