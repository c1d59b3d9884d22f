"""How one column is read, in whatever library, dtype or spelling it comes."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treeflow_dist.data.frames import read_frame
from treeflow_dist.data.matching import check_aligned, column_names, group_labels, read_by_name
from treeflow_dist.data.options import plain, whole_number
from treeflow_dist.data.schema import Schema
from treeflow_dist.model.migrations import schema_1

RANDOM = np.random.default_rng(0)
AMOUNTS = RANDOM.lognormal(5, 1, 300).round(2)
TIMES = pd.Timestamp("2020-01-01") + pd.to_timedelta(RANDOM.integers(0, 10**6, 300) * 2, "min")
seeded = settings(derandomize=True, deadline=None, database=None)


def frame(values):
    if isinstance(values, pl.Series):
        return read_frame(values.to_frame("c"))
    if isinstance(values, pa.Array):
        return read_frame(pa.table({"c": values}))
    dtype = object if isinstance(values, list) else None
    return read_frame(pd.DataFrame({"c": pd.Series(values, dtype=dtype)}))


def learn(values, categorical=None):
    """A schema that has been through a file."""
    record = Schema.infer(frame(values), categorical).to_record()
    return Schema.from_record(json.loads(json.dumps(record)))


def numbers(values, served=None):
    return learn(values).encode(frame(values if served is None else served)).numbers.numpy()


def codes(schema, values):
    return schema.encode(frame(values)).codes[:, 0].tolist()


def every_form(values, *types):
    """A column of Python values in pandas, polars and Arrow, with each of these Arrow types."""
    texts = [None if value is None else str(value) for value in values]
    yield from (values, texts, pd.Series(texts, dtype="str"), pl.Series(texts, dtype=pl.String))
    yield pl.Series(texts, dtype=pl.Categorical)
    for kind in types:
        array = pa.array(values).cast(kind)
        yield from (array, array.to_pandas(), array.to_pandas().convert_dtypes())
        yield from (pd.Series(array, dtype=pd.ArrowDtype(kind)), pl.from_arrow(array))
        coded = array.dictionary_encode()
        yield from (coded, coded.to_pandas(), pd.Series(coded, dtype=pd.ArrowDtype(coded.type)))


def within(values):
    return st.lists(values, min_size=2, max_size=4, unique=True)


STAMPS = [pa.timestamp(unit) for unit in ("s", "ms", "ns")]
LEVELS = {
    "small codes": (st.integers(-100, 100), [pa.int8(), pa.float32(), pa.decimal128(22, 2)]),
    "codes": (st.integers(10**6, 2**24 - 1), [pa.uint32(), pa.float32(), pa.float64()]),
    "fractions": (st.integers(-999, 999).map(lambda n: n / 100), [pa.float32(), pa.float64()]),
    "truth": (st.booleans(), [pa.bool_(), pa.int8(), pa.float64()]),
    "words": (st.text("xyzé", min_size=1), [pa.large_string(), pa.binary()]),
    "dates": (
        st.dates(datetime.date(1900, 1, 1), datetime.date(2100, 1, 1)),
        [pa.date32(), *STAMPS],
    ),
    "times": (
        st.integers(0, 10**9).map(lambda s: pd.Timestamp(s, unit="s").to_pydatetime()),
        [*STAMPS, pa.timestamp("us", "Asia/Tokyo")],
    ),
    "durations": (
        st.integers(0, 10**6).map(lambda s: datetime.timedelta(seconds=s)),
        [pa.duration("s"), pa.duration("ns")],
    ),
    "clock": (st.times().map(lambda t: t.replace(microsecond=0, fold=0)), [pa.time64("us")]),
}


@pytest.mark.parametrize("name", LEVELS)
@settings(seeded, max_examples=8)
@given(data=st.data())
def test_a_level_is_its_value_in_any_library_and_dtype(name, data):
    strategy, types = LEVELS[name]
    levels = [*data.draw(within(strategy)), None]
    forms = list(every_form(levels * 3, *types))
    schema = learn(data.draw(st.sampled_from(forms)), ["c"])
    expected = codes(schema, levels * 3)
    assert sorted(set(expected)) == list(range(1, len(levels) + 1))
    for form in forms:
        assert codes(schema, form) == expected
        assert codes(learn(form, ["c"]), levels * 3) == expected
        assert group_labels(form, len(form))[1] == group_labels(levels, len(levels))[1]


@pytest.mark.parametrize("name", ["small codes", "codes", "truth", "dates", "durations", "clock"])
@settings(seeded, max_examples=4)
@given(data=st.data())
def test_numbers_and_times_are_their_values_in_any_library_and_dtype(name, data):
    strategy, types = LEVELS[name]
    values = [*data.draw(within(strategy)), None]
    for form in every_form(values, *types):
        np.testing.assert_array_equal(numbers(values, form), numbers(values))


def test_large_codes_survive_a_null_and_are_never_rounded_together():
    large = [2**60 + 1, 2**60 + 2, 2**62]
    schema = learn(large * 3, ["c"])
    for form in (pl.Series([*large, None]), pa.array([*large, None])):
        assert codes(schema, form) == [1, 2, 3, 0]
    assert codes(schema, np.array([2.0**62, np.nan])) == [3, 0]
    with pytest.raises(ValueError, match="'c'.*may be the level"):
        codes(schema, np.array(large, float))
    with pytest.raises(ValueError, match="'c'.*too large for its float32"):
        learn(np.arange(2 * 10**7, 2 * 10**7 + 9).astype(np.float32), ["c"])


def test_padded_codes_match_their_numbers_unless_that_is_ambiguous():
    assert codes(learn(["02134", "10001"] * 3, ["c"]), np.array([10001, 2134, 5])) == [1, 2, 0]
    assert codes(learn([2134, 10001] * 3, ["c"]), ["10001", "02134"]) == [1, 2]
    schema = learn(["01", "001", "1.1", "1.10"] * 3, ["c"])
    assert codes(schema, ["001", "01", "1.1", "1.10"]) == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="may be the level '001' or '01'"):
        codes(schema, [1])


def test_a_released_file_knows_its_date_levels_in_any_unit_and_gets_no_calendar():
    spelled = ["2024-01-01T00:00:00.000000000", "2024-01-02T00:00:00.000000000"]
    old = {"name": "c", "kind": "category", "levels": spelled, "origin": 0}
    days = np.array(["2024-01-02", "2024-01-01"], "M8[us]")
    assert codes(Schema.from_record(schema_1.upgrade({"fields": [old]})), days) == [2, 1]
    old |= {"kind": "time", "levels": [], "origin": 1704067200}
    table = Schema.from_record(schema_1.upgrade({"fields": [old]})).encode(frame(days))
    assert table.numbers.tolist() == [[86400], [0]]


UNITS = ["{} miles", "{} hours", "{} sq ft", "{} mg/dL", "USD {}", "{} EUR", "¥{}", "₹ {}", "${}K"]
UNITS += [
    "{}%",
    "{} °C",
    "{} m²",
    "{} l/100km",
    "R$ {}",
    "Rs. {}",
    "{} руб.",
    "{}円",
    '{}"',
    "{}kg",
]


@pytest.mark.parametrize("layout", UNITS)
@pytest.mark.parametrize("amounts", [AMOUNTS, (AMOUNTS * 100).astype(int), AMOUNTS[:12]])
def test_numbers_in_one_unit_are_read(layout, amounts):
    texts = [layout.format(amount) for amount in amounts]
    np.testing.assert_array_equal(numbers(texts)[:, 0], amounts)


@pytest.mark.parametrize("served", ["2.5 km", "$2.5", "2.5", 2.5])
def test_another_unit_is_refused_later(served):
    schema = learn([f"{amount} miles" for amount in AMOUNTS])
    assert schema.encode(read_frame({"c": "1 Mile"})).numbers.item() == 1
    with pytest.raises(ValueError, match="'c'.*not in the column's unit"):
        schema.encode(read_frame({"c": served}))


def mixed(*layouts):
    return [layouts[i % len(layouts)].format(a, n=int(a * 100)) for i, a in enumerate(AMOUNTS)]


def with_strays(share, kinds):
    return [f"word {'x' * (i % kinds)}" if i < 300 * share else a for i, a in enumerate(AMOUNTS)]


UNREADABLE = [
    ("unit", mixed("${}K", "${}M")),
    ("unit", mixed("{n} days", "{n} weeks", "{n} months")),
    ("unit", mixed("{} kg", "{} lb", "{}")),
    ("unit", mixed("{n}h {n}m")),
    ("unit", mixed("{n}-{n} kg")),
    ("unit", mixed("{}", "{}", "{}", "<{}")),
    ("thousands separator", mixed("{n:,} miles")),
    ("thousands separator", mixed("USD {n:,}.00")),
    ("thousands separator", [text.replace(",", ".") for text in mixed("{n:,} €")]),
    ("decimal comma", [text.replace(".", ",") for text in mixed("{} km")]),
    ("brackets or a minus", mixed("{}", "({})")),
    ("brackets or a minus", mixed("({})")),
    ("brackets or a minus", mixed("{}", "{}-")),
    *[
        ("is not a number", with_strays(share, kinds))
        for share in (0.01, 0.25, 0.6, 0.9)
        for kinds in (1, 4, 50)
    ],
    *[
        ("ambiguous", list(TIMES.strftime(layout)))
        for layout in ("%d-%b-%y", "%d.%m.%y", "%m/%d/%Y %H:%M", "%d %B %y", "%b %d")
    ],
]


@pytest.mark.parametrize(("cause", "values"), UNREADABLE)
def test_quantities_that_cannot_be_read_are_refused_with_their_cause(cause, values):
    with pytest.raises(ValueError, match=f"Column 'c'.*{cause}"):
        learn(values)
    learn(values, ["c"])


@pytest.mark.parametrize(
    "layout",
    [
        "row{n}",
        "ID-{n:06}",
        "patient {n}",
        "SKU {n}",
        "{n}-US",
        "{n}_train",
        "{n}.jpg",
        "{n}A",
        "{h:032x}",
        "{h:x}@example.org",
        "555-{n:03}-0100",
        "10.0.{n}.1",
        "v1.{n}",
        "E{n}.9",
    ],
)
def test_ids_are_ignored_and_the_reason_is_given(layout):
    hashes = np.random.default_rng(0).integers(2**62, size=300)
    described = learn([layout.format(n=n, h=h) for n, h in enumerate(hashes)]).describe()
    assert described.kind["c"] == "unused"
    assert "ID" in described.note["c"]


@pytest.mark.parametrize(
    "levels",
    [["8GB", "16GB"], ["1st", "2nd", "3rd"], ["1", "2", "3+"], ["Jan", "May"], ["10-20", "20-30"]],
)
def test_a_few_labels_with_numbers_are_categories(levels):
    assert learn(levels * 50).describe().levels["c"] == len(levels)


@pytest.mark.parametrize(
    "layout",
    [
        "%Y/%m/%d %H:%M",
        "%Y.%m.%d %H:%M:%S",
        "%d-%b-%Y %H:%M",
        "%B %d, %Y %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y-%m-%dT%H:%M:%S+00:00",
        "%Y%m%dT%H%M%SZ",
        "%Y-%m-%d %H:%M:%S,000",
    ],
)
def test_dates_that_have_one_reading_are_read(layout):
    np.testing.assert_array_equal(numbers(list(TIMES.strftime(layout))), numbers(TIMES))


@pytest.mark.parametrize("frequency", ["M", "Q", "D", "h"])
def test_a_period_is_its_start(frequency):
    periods = TIMES.to_period(frequency)
    for form in (periods, list(periods), list(periods.astype(str))):
        np.testing.assert_array_equal(numbers(form), numbers(periods.to_timestamp()))


def test_times_of_day_and_durations_are_seconds():
    since_midnight = TIMES - TIMES.normalize()
    forms = [list(TIMES.time), list(TIMES.strftime("%I:%M %p")), list(since_midnight.astype(str))]
    for form in [*forms, list(since_midnight.to_pytimedelta()), pa.array(since_midnight)]:
        np.testing.assert_array_equal(numbers(form)[:, 0], TIMES.hour * 3600 + TIMES.minute * 60)


@pytest.mark.parametrize("zone", ["UTC", "Australia/Melbourne", "America/St_Johns", "+05:30"])
@pytest.mark.parametrize("form", [pd.Series, list, pa.array, pl.from_pandas])
def test_calendar_features_are_in_the_fitted_columns_zone(zone, form):
    local = pd.Series(TIMES).dt.tz_localize("UTC").dt.tz_convert(zone)
    if form is pl.from_pandas and zone == "+05:30":
        form = lambda times: [time.isoformat() for time in times]  # noqa: E731  polars has no offsets
    _, hour, weekday, day = numbers(form(local), served=TIMES).T
    np.testing.assert_allclose(hour, local.dt.hour + local.dt.minute / 60)
    np.testing.assert_array_equal(weekday, local.dt.day_of_week)
    assert np.abs((day - local.dt.day_of_year + 183) % 365 - 182).max() <= 1


@pytest.mark.parametrize(
    ("frequency", "count", "cycles"),
    [
        ("min", 600, []),
        ("h", 100, ["hour", "date"]),
        ("12h", 100, ["hour", "weekday", "date"]),
        ("D", 300, ["weekday"]),
        ("B", 600, ["weekday", "day of year"]),
        ("W", 150, ["day of year"]),
        ("MS", 40, ["day of year"]),
        ("ME", 40, ["day of year"]),
        ("YS", 30, []),
    ],
)
def test_a_cycle_is_derived_where_the_times_can_show_it(frequency, count, cycles):
    times = pd.date_range("2021-01-04", periods=count, freq=frequency, tz="Europe/London")
    for column in (times, times.insert(0, pd.NaT)):
        derived = learn(column).numeric[1:]
        assert [each.name for each in derived] == [f"c: {cycle}" for cycle in cycles]
        assert all(each.kind == "calendar" and each.source == "c" for each in derived)


def test_every_column_is_described():
    table = pd.DataFrame(
        {
            "id": np.arange(300),
            "same": 1.5,
            "blank": None,
            "town": ["Oslo", "OSLO", "Lima"] * 99 + list("abc"),
            "when": TIMES,
            "far": pd.Categorical([f"{amount} km" for amount in AMOUNTS]),
        }
    )
    schema = Schema.infer(read_frame(table))
    described = schema.describe()
    assert list(described.kind) == ["number", "unused", "unused", "category", "time", "number"]
    reasons = ["ID", "constant", "missing", "3 of 300 rows; several spellings", "weekday", "km"]
    assert all(reason in note for reason, note in zip(reasons, described.note, strict=True))
    assert len(schema.encode(read_frame(table.drop(columns=["same", "blank"])))) == 300


@pytest.mark.parametrize(
    "value",
    [1.5, 7, True, None, np.float32(0.1), Decimal("2.5"), "3", np.array(4.0), torch.tensor(0.5)],
)
def test_a_dict_is_read_as_a_table_of_one_row(value):
    schema = learn([1.0, 2.0])
    expected = np.nan if value is None else float(value)
    for row in ({"c": value}, [{"c": value, "other": "x"}]):
        np.testing.assert_array_equal(schema.encode(read_frame(row)).numbers, [[expected]])


def test_names_may_differ_by_case_and_spaces_if_that_is_unambiguous():
    schema = Schema.infer(read_frame({"Zip Code": [1, 2], "a": [3, 4], "A": [5, 6]}))
    row = {"A": 3, " zipcode": 1, "a": 2}
    assert schema.encode(read_frame(row)).numbers.tolist() == [[1, 2, 3]]
    with pytest.raises(ValueError, match=r"lacks the fitted columns \['Zip Code'\]"):
        schema.encode(read_frame(row | {"ZIP CODE": 9}))
    with pytest.raises(ValueError, match=r"lacks the fitted columns \['A'\]"):
        schema.encode(read_frame({"Zip Code": 1, "a": 2}))


@pytest.mark.parametrize(
    "form",
    [dict, pd.DataFrame, pl.DataFrame, pa.table, lambda d: pd.DataFrame(d).to_dict("records")],
)
def test_targets_are_matched_by_name(form):
    values = form({"B": [3, 4], "extra": [0, 0], "a": [1, 2]})
    assert column_names(values) == ["B", "extra", "a"]
    assert read_by_name("y", values, ["a", "b"]).tolist() == [[1, 3], [2, 4]]
    assert read_by_name("y", values, None).tolist() == [[3, 0, 1], [4, 0, 2]]
    with pytest.raises(ValueError, match=r"y lacks the fitted columns \['c'\]"):
        read_by_name("y", values, ["a", "c"])


def test_targets_without_names_are_matched_by_position():
    assert read_by_name("y", pd.DataFrame([[2, 1]]), ["a", "b"]).tolist() == [[2, 1]]
    assert read_by_name("y", pd.Series([2, 1], name="other"), ["a"]).tolist() == [2, 1]
    assert read_by_name("y", pd.Series({"b": 2, "a": 1}), ["a", "b"]).tolist() == [1, 2]


@pytest.mark.parametrize(
    "index",
    [range(4), list("abcd"), [0, 0, 1, 1], pd.MultiIndex.from_product([[0, 1], ["a", "b"]])],
)
def test_a_reordered_index_is_refused(index):
    X = pd.DataFrame({"a": range(4)}, index=index)
    check_aligned(X, y=X.a, groups=X.a.set_axis(range(10, 14)), context=None)
    with pytest.raises(ValueError, match=r"y\.loc\[X\.index\]"):
        check_aligned(X, y=X.a[::-1])
    with pytest.raises(ValueError, match="index of groups has the labels of y's"):
        check_aligned(X.to_numpy(), y=X.a, groups=X.a[::-1])


def test_options_become_plain_values():
    assert json.dumps(plain({"a": (np.int64(1), np.bool_(True))})) == '{"a": [1, true]}'
    assert type(whole_number("depth", np.int64(3))) is int
    for wrong in (True, 2.5, "3", None, np.nan, 0):
        with pytest.raises((TypeError, ValueError), match="depth must be"):
            whole_number("depth", wrong, minimum=1)


CELLS = st.one_of(
    st.none(),
    st.floats(),
    st.integers(),
    st.booleans(),
    st.text(max_size=6),
    st.text("0123456789.,-e/:$k ", max_size=10),
    st.datetimes(),
    st.dates(),
    st.times(),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.binary(max_size=3),
)


@settings(seeded, max_examples=300)
@given(st.lists(CELLS, min_size=1, max_size=8), st.lists(CELLS, max_size=8))
def test_any_column_is_encoded_or_named_in_an_error(fit_values, new_values):
    try:
        table = learn(fit_values * 3).encode(frame(new_values))
    except ValueError as error:
        message = str(error)
    else:
        message = "Column 'c'"
        (field,) = table.schema.fields
        assert len(table) == len(new_values)
        for row, value in enumerate(new_values):
            if field.kind == "number" and not field.limits and isinstance(value, float):
                np.testing.assert_equal(table.numbers[row, 0].item(), value + 0.0)
    assert "Column 'c'" in message


@seeded
@given(st.lists(st.floats(allow_nan=False)), st.sampled_from(["{!r}", " {!r} ", "{:.17E}"]))
def test_numbers_survive_being_written_as_text(values, layout):
    values = [1.0, 2.0, *values]
    assert numbers([layout.format(value) for value in values])[:, 0].tolist() == values
