"""Which rows each fold learns from: splitters, groups and copies."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import (
    GroupKFold,
    GroupShuffleSplit,
    KFold,
    PredefinedSplit,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
)

from treeflow_dist.data.copies import find_copies
from treeflow_dist.data.folds import Folds, make_folds
from treeflow_dist.data.frames import read_frame

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(600, 3)), RANDOM.normal(size=600)


def split(X=X, y=Y, groups=None, cv=None, seed=0):
    folds = make_folds(X, read_frame(X), y.reshape(len(y), -1), groups, cv, seed)
    assert ((folds.tested >= 0) & (folds.tested < folds.count)).all()
    assert not (folds.trains & folds.tests).any()
    assert folds.trains.any(0).all()
    return folds


def copies(X, y):
    return find_copies(read_frame(X), y.reshape(len(y), -1))


def leaks(folds, labels):
    """The share of rows whose fold learns from a row with the same label."""
    learned = pd.DataFrame(folds.trains).groupby(labels).transform("any").to_numpy()
    return learned[folds.tests].mean()


SPLITTERS = {
    "forward": TimeSeriesSplit(4),
    "gap": TimeSeriesSplit(gap=20),
    "window": TimeSeriesSplit(max_train_size=60),
    "short tests": TimeSeriesSplit(3, test_size=7),
    "all three": TimeSeriesSplit(3, test_size=30, gap=45, max_train_size=100),
    "shuffle": ShuffleSplit(4, test_size=0.2, random_state=0),
    "partial shuffle": ShuffleSplit(3, train_size=0.3, test_size=0.1, random_state=0),
    "predefined": PredefinedSplit(np.arange(600) % 10 // 2 % 3 - 1),
    "repeated": RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
}


@pytest.mark.parametrize("name", SPLITTERS)
def test_a_splitter_is_obeyed(name):
    folds = split(cv=SPLITTERS[name])
    splits = list(SPLITTERS[name].split(X))
    assert folds.splits == len(splits)
    for k, (train, test) in enumerate(splits):
        assert set(np.flatnonzero(folds.trains[:, k])) == set(train)
        assert set(np.flatnonzero(folds.tested == k)) <= set(test)
        assert (folds.tested == k).sum() > len(test) / 3
    ever_tested = np.unique(np.concatenate([test for _, test in splits]))
    assert (folds.tested[ever_tested] < folds.splits).all()


@pytest.mark.parametrize("name", ["forward", "gap", "window", "short tests", "all three"])
def test_no_anchor_in_a_forward_fold_has_seen_its_gap_or_future(name):
    folds = split(cv=SPLITTERS[name])
    for train, _ in SPLITTERS[name].split(X):
        sources = folds.trains[:, np.unique(folds.tested[train])]
        assert np.flatnonzero(sources.any(1)).max() <= train.max()
        assert sources.sum(0).min() >= folds.trains[:, 0].sum() / 4


def test_untested_rows_are_held_out_in_blocks_with_the_splitters_gap():
    folds = split(cv=TimeSeriesSplit(2, gap=10))
    for k in range(folds.splits + 1, folds.count):
        block, train = np.flatnonzero(folds.tested == k), np.flatnonzero(folds.trains[:, k])
        assert (np.diff(block) == 1).all()
        assert np.abs(block[:, None] - train).min() == 11


@pytest.mark.parametrize("window", [None, 60, 550])
def test_new_rows_get_the_splitters_window(window):
    folds = split(cv=TimeSeriesSplit(max_train_size=window))
    (serving,) = folds.serving
    assert np.flatnonzero(folds.trains[:, serving]).tolist() == list(range(600))[-(window or 600) :]


def test_a_window_is_found_in_a_list_of_splits_over_unsorted_rows():
    row_at = RANDOM.permutation(600)
    splits = TimeSeriesSplit(max_train_size=200).split(X)
    folds = split(cv=[(row_at[train], row_at[test]) for train, test in splits])
    assert set(np.flatnonzero(folds.trains[:, folds.serving[0]])) == set(row_at[-200:])


def test_a_splitter_gets_the_callers_x_and_groups():
    table, months = pd.DataFrame(X), np.arange(600) // 50 + 1

    class ByMonth:
        def split(self, X, y, groups):
            assert X is table
            assert groups is months
            return [(np.flatnonzero(groups < m), np.flatnonzero(groups == m)) for m in (11, 12)]

    folds = split(table, groups=months, cv=ByMonth())
    assert leaks(folds, months) == 0


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_one_early_group_is_divided_sooner_than_predicted_from_the_future():
    groups = np.arange(600) // 200
    folds = split(groups=groups, cv=TimeSeriesSplit(2))
    assert not folds.trains[200:, np.unique(folds.tested[:200])].any()


@pytest.mark.parametrize("cv", [np.int64(5), np.uint8(5), 5.0, None])
def test_any_whole_number_gives_the_same_shuffled_folds(cv):
    np.testing.assert_array_equal(split(cv=cv).tested, split(cv=5).tested)
    assert (np.diff(split(cv=cv).tested) != 0).mean() > 0.7


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        (1, "at least 2"),
        (2.5, "whole number"),
        (True, "whole number"),
        ("5", "whole number"),
        (21, "more than 20"),
        (KFold(21), "more than 20"),
        (ShuffleSplit(1), "at least two splits"),
        ([([0, 1], [1, 2])] * 2, "also trains on"),
        ([([], [1, 2])] * 2, "no rows to train on"),
        ([([0], [1]), ([0, 1], [2])], "no rows to learn from"),
    ],
)
def test_a_bad_cv_is_refused(cv, message):
    with pytest.raises((TypeError, ValueError), match=message):
        split(cv=cv)


@pytest.mark.parametrize("cv", [None, 3, GroupKFold(4), GroupShuffleSplit(3, random_state=0)])
def test_no_fold_divides_a_group(cv):
    groups = RANDOM.zipf(1.5, 600) % 40
    assert leaks(split(groups=groups, cv=cv), groups) == 0


def test_groups_are_shuffled_by_the_seed_into_even_folds():
    groups = np.arange(34).repeat(np.arange(1, 35))
    first, again, other = (split(X[:595], Y[:595], groups, seed=seed).tested for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert (first != other).mean() > 0.5
    assert np.ptp(np.bincount(first)) <= 34


def test_ranks_with_unlike_folds_are_refused():
    with pytest.raises(ValueError, match=r"same folds.*\[5, 3\]"):
        Folds.concatenate([split(), split(groups=np.arange(600) % 3)])


def tables(kind, rows, random):
    normal, digits = random.normal(size=(rows, 3)), random.integers(10, size=(rows, 5))
    noise = random.normal(size=rows)
    return {
        "continuous": (normal, noise),
        "one column": (normal[:, :1], noise),
        "classes": (normal, noise > 0),
        "one column and classes": (normal[:, :1], noise > 0),
        "few cells": (digits[:, :1], noise),
        "sparse cells and counts": (digits, random.poisson(3, rows)),
        "two targets": (digits[:, :2], normal[:, :2]),
    }[kind]


KINDS = [
    "continuous",
    "one column",
    "classes",
    "one column and classes",
    "few cells",
    "sparse cells and counts",
    "two targets",
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("times", [1.02, 1.1, 1.24, 2, 3, 11, 50])
def test_copies_are_held_out_together_at_any_share(kind, times):
    random = np.random.default_rng(0)
    X, y = tables(kind, 400, random)
    source = random.permutation(np.arange(round(400 * times)) % 400)
    assert leaks(split(X[source], y[source]), source) == 0


@pytest.mark.parametrize(
    "ids",
    [
        np.arange(600),
        np.arange(600.0) * 7,
        [f"row {i}" for i in range(600)],
        pd.date_range("2024", periods=600, freq="s"),
        pd.array([None] * 100 + list(range(500))),
    ],
)
def test_an_id_does_not_hide_copies(ids):
    source = np.arange(600) % 200
    assert leaks(split(pd.DataFrame(X[source]).assign(id=ids), Y[source]), source) == 0


@pytest.mark.parametrize("cv", [KFold(), KFold(shuffle=True, random_state=0), *SPLITTERS.values()])
@pytest.mark.parametrize("originals", [55, 500])
def test_copies_are_held_out_together_within_what_a_splitter_allows(cv, originals):
    source = np.arange(600) % originals
    folds = split(X[source], Y[source], cv=cv)
    assert leaks(folds, source) == 0
    for k, (train, _) in enumerate(cv.split(X)):
        assert set(np.flatnonzero(folds.trains[:, k])) <= set(train)


def test_copies_join_the_groups_that_they_span():
    source, groups = np.arange(600) % 300, np.arange(600) // 10
    folds = split(X[source], Y[source], groups)
    assert leaks(folds, source) == leaks(folds, groups) == 0


def test_a_row_that_recurs_in_every_group_leaves_the_groups_apart():
    source, groups = np.where(np.arange(600) % 30, np.arange(600), 0), np.arange(600) // 30
    folds = split(X[source], Y[source], groups)
    assert folds.splits == 5
    assert leaks(folds, source) == leaks(folds, groups) == 0


def test_a_few_copies_do_not_join_a_few_large_groups():
    source, groups = np.arange(600) % 590, np.arange(600) // 120
    folds = split(X[source], Y[source], groups, cv=5)
    assert leaks(folds, source) == leaks(folds, groups) == 0


@pytest.mark.parametrize("levels", [2, 5, 30, 100, 300, 1000])
@pytest.mark.parametrize(
    "target", ["counts", "rare events", "the level", "zeros and amounts", "prices"]
)
def test_rows_that_are_equal_by_chance_are_not_copies(levels, target):
    random = np.random.default_rng(levels)
    level = random.integers(levels, size=5000)
    y = {
        "counts": random.poisson(1 + level % 5),
        "rare events": random.random(5000) < 0.03,
        "the level": level,
        "zeros and amounts": random.normal(size=5000).clip(0),
        "prices": random.normal(level % 50 * 10, 10).round(),
    }[target]
    labels = copies(np.c_[level // 5, level % 5], y)
    assert labels is None or labels.max() > 0.99 * 5000


@pytest.mark.parametrize("times", [1.24, 2, 11])
def test_copies_are_found_where_features_and_targets_both_recur(times):
    random = np.random.default_rng(0)
    product = random.integers(300, size=1000)
    price = random.normal(product, 30).round()
    source = np.arange(round(1000 * times)) % 1000
    assert leaks(split(product[source], price[source]), source) == 0


def test_a_common_row_is_not_a_copy():
    default = np.arange(600) < 200
    assert copies(X * ~default[:, None], Y * ~default) is None
