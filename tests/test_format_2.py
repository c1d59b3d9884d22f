"""Files that release 0.2.0 wrote, with its predictions. They are never regenerated.

Each model was fitted to the first 120 rows of format 1's `rows.csv`. The last 20 of those, the 20
after them and a strange row are scored.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from treeflow_dist import TreeFlow

FILES = Path(__file__).parent / "files"
EXPECTED = json.loads((FILES / "format2" / "expected.json").read_text())
ROWS = pd.read_csv(FILES / "format1" / "rows.csv", parse_dates=["day"])[100:]
ROWS.loc[139, ["size", "town", "day"]] = 40, "Atlantis", pd.Timestamp("2030-01-01")


def results(model, y, terms):
    d = model(ROWS, **terms)
    return {
        "log_prob": d.log_prob(y),
        "cdf": d.cdf(y),
        "mean": d.mean,
        "shifted": d.shift(0.3).cdf(y),
        "member": model.members(ROWS, **terms).log_prob(y)[-1],
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_file_predicts_as_it_did(name):
    case = EXPECTED[name]
    model = TreeFlow.load(FILES / "format2" / f"{name}.treeflow")
    for query, found in results(model, case["y"], case["terms"]).items():
        np.testing.assert_allclose(found, case[query], rtol=1e-3, atol=1e-3, err_msg=query)
