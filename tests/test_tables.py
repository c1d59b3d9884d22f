import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from catboost import CatBoostRegressor
from problems import nll, quick, shop, sloped
from scipy import sparse
from torch.testing import assert_close

from treeflow_dist import CatBoostFeaturizer, TreeFlow
from treeflow_dist.model import storage

X, Y = shop(300)


@pytest.fixture(scope="module")
def model():
    return quick().fit(X, Y, categorical=["code"])


def as_text(X, missing):
    return X.astype(object).where(X.notna(), missing).astype(str)


FORMS = {
    "polars": pl.from_pandas,
    "polars categories": lambda X: pl.from_pandas(X).cast({"town": pl.Categorical, "day": pl.Date}),
    "arrow": pa.Table.from_pandas,
    "nullable": lambda X: X.convert_dtypes(),
    "arrow-backed": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda X: X.astype(object),
    "category": lambda X: X.astype({"town": "category", "code": "category"}),
    "float codes": lambda X: X.astype({"code": float}),
    "seconds": lambda X: X.astype({"day": "datetime64[s]"}),
    "time zone": lambda X: X.assign(day=X.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "dates": lambda X: X.assign(day=X.day.dt.date),
    "case and spaces": lambda X: X.assign(
        town=X.town.where(
            X.index % 2 == 0, " " + X.town.str.upper().str.replace(" ", "\N{NO-BREAK SPACE}")
        )
    ),
    "worded dates": lambda X: X.assign(day=X.day.dt.strftime("%d %b %Y")),
    "full width": lambda X: X.assign(town=X.town.str.replace("s", "ｓ")),
    "sparse": lambda X: X.astype({"size": pd.SparseDtype(float)}),
    "periods": lambda X: X.assign(day=X.day.dt.to_period("D")),
    "csv": lambda X: pd.read_csv(io.StringIO(X.to_csv(index=False))),
    "dict": lambda X: X.to_dict("list"),
    "records": lambda X: X.to_dict("records"),
} | {
    f"text with {word!r}": lambda X, word=word: as_text(X, word)
    for word in ("", "NA", "n/a", "NULL", "?")
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_model(model, form):
    table, expected = FORMS[form](X), model(X).log_prob(Y)
    assert_close(model(table).log_prob(Y), expected, atol=0, rtol=0)
    assert_close(
        quick().fit(table, Y, categorical=["code"])(X).log_prob(Y), expected, atol=0, rtol=0
    )


def test_columns_are_matched_by_name(model):
    assert torch.equal(model(X[X.columns[::-1]].assign(extra="x")).mean, model(X).mean)


@pytest.mark.parametrize(
    "row", [X.iloc[3], X.iloc[3].to_dict(), X.iloc[[3]], X.to_numpy()[3]], ids=type
)
def test_a_single_row(model, row):
    assert_close(model(row).mean, model(X).mean[3:4], atol=1e-4, rtol=0)


def test_arrays_tensors_and_leading_dimensions():
    X, y, _ = sloped(120)
    model = quick().fit(torch.tensor(X), torch.tensor(y))
    assert torch.equal(model(X.reshape(2, 60, 3)).mean.flatten(), model(X.tolist()).mean)
    assert torch.equal(model(sparse.csr_array(X)).mean, model(X).mean)
    masked = np.ma.masked_greater(X, 0.5)
    assert torch.equal(model(masked).mean, model(masked.filled(np.nan)).mean)


def test_unseen_levels_are_alike_and_finite(model):
    first, second = (
        model(X.assign(town=town, code=code)).log_prob(Y)
        for town, code in (("Rome", 9), ("Bern", 7))
    )
    assert first.isfinite().all()
    assert torch.equal(first, second)


def test_useless_columns_change_little():
    def padded(X, start):
        return X.assign(
            same=1,
            empty=np.nan,
            blank=None,
            word="a",
            id=[f"row{start + i}" for i in range(len(X))],
        )

    X_new, y_new = shop(500, seed=1)
    assert (
        nll(quick().fit(padded(X, 0), Y), padded(X_new, 1000), y_new)
        < nll(quick().fit(X, Y), X_new, y_new) + 0.1
    )


def test_a_column_that_was_empty_at_fit_is_ignored_later():
    model = quick().fit(X.assign(note=np.nan), Y)
    assert torch.equal(model(X.assign(note="hello")).mean, model(X.assign(note=1)).mean)


def test_no_useful_column_gives_the_marginal():
    y = np.random.default_rng(0).normal(5, 2, 500)
    d = TreeFlow().fit(np.ones((500, 2)), y)(np.ones((1, 2)))
    assert (d.mean.item(), d.stddev.item()) == pytest.approx((5, 2), abs=0.25)


@pytest.mark.parametrize(
    "stamps",
    [1.7e9 + np.arange(200), pd.date_range("2024", periods=200, freq="ms")],
    ids=["unix", "ms"],
)
def test_timestamps_keep_their_resolution(stamps):
    table, y = (
        pd.DataFrame({"t": stamps}),
        np.arange(200) // 20 % 2 + np.random.default_rng(0).normal(0, 0.05, 200),
    )
    assert np.abs(quick().fit(table, y)(table).mean.numpy() - y).mean() < 0.15


def test_callers_arrays_stay_untouched():
    X, y, _ = sloped(100)
    X = np.asfortranarray(X, np.float32)
    before = X.copy(), y.copy()
    quick().fit(X, y, sample_weight=np.ones(100))(X).crps(y)
    assert X.flags.writeable
    assert y.flags.writeable
    np.testing.assert_equal((X, y), before)


SPOILED = {
    "'size'.*'12 kg' has a unit": X.astype({"size": object}).assign(
        size=lambda X: X["size"].where(X.index != 5, "12 kg")
    ),
    "'size'.*decimal comma": X.assign(size=X["size"].astype(str).str.replace(".", ",")),
    "'size'.*[0-9]-' has brackets or a minus": X.assign(
        size=X["size"].fillna(0).abs().astype(str) + "-"
    ),
    "'day'.*ambiguous": X.assign(day=X.day.dt.strftime("%d/%m/%Y")),
    "more than one column named 'size'": pd.concat([X, X["size"]], axis=1),
    "'town'.*single values": X.assign(town=[[1]] * len(X)),
}


@pytest.mark.parametrize("message", SPOILED)
def test_spoiled_columns_are_named(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick().fit(SPOILED[message], Y)
    with pytest.raises((ValueError, TypeError), match=message):
        model(SPOILED[message])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (X.drop(columns="town"), r"lacks the fitted columns \['town'\]"),
        (np.zeros((3, 4)), "4 columns, but the model was fitted on 5"),
        (np.zeros((3, 10_001)), "between 1 and 10,000"),
        (np.broadcast_to(0.0, (10**9, 5)), "the limit for one call"),
        (pl.from_pandas(X).lazy(), "table in memory"),
    ],
)
def test_wrong_tables_are_refused(model, table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model(table)


@pytest.mark.parametrize(
    "y", [Y[:, None], pd.DataFrame(Y), Y[:5]], ids=["column", "frame", "short"]
)
def test_wrongly_shaped_observations_are_refused(model, y):
    with pytest.raises(ValueError, match=r"has shape \(\d+,.*\(300,\)"):
        model(X).log_prob(y)


def test_a_column_of_one_value_and_infinity_is_used():
    flag = np.arange(300) % 2
    table, y = np.where(flag, np.inf, 5.0), 10 * flag + Y / 10
    low, high = quick().fit(table, y)(np.array([[5.0], [np.inf]])).mean
    assert high - low > 8


def test_a_weekly_cycle_goes_on_past_the_fitted_days():
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=314)})
    weekend = (days.day.dt.day_of_week > 4).to_numpy()
    mean = quick().fit(days[:300], 10 * weekend[:300] + Y / 10)(days[300:]).icdf(0.5).numpy()
    np.testing.assert_array_equal(mean > 5, weekend[300:])


def test_a_wrapped_model_gets_its_levels_as_it_knows_them(tmp_path):
    random = np.random.default_rng(0)
    levels = {"size": ["M", "m", "L", "NA", "None"], "zip": ["02134", "10001", "00501"]}
    table = pd.DataFrame({name: random.choice(each, 300) for name, each in levels.items()})
    y = random.normal(table.apply(lambda column: column.factorize()[0]).sum(axis=1))
    own = CatBoostRegressor(
        10, depth=3, cat_features=[0, 1], one_hot_max_size=9, allow_writing_files=False, silent=True
    ).fit(table, y)
    TreeFlow(CatBoostFeaturizer(own), max_steps=1).fit(table, y).save(tmp_path / "model")
    model = TreeFlow.load(tmp_path / "model")
    for served in (table, table.astype({"zip": int})):
        leaves = model.featurize(served).leaves.numpy() - model.featurizer.leaf_offsets[:-1]
        np.testing.assert_array_equal(leaves, own.calc_leaf_indexes(table))


def test_more_level_names_than_a_safetensors_header_holds_are_saved(tmp_path):
    state = {"levels": ["x" * 1000] * 101_000}
    storage.write(tmp_path / "model", state)
    assert storage.read(tmp_path / "model") == (storage.VERSION, state)
