"""Which axis counts samples, and what each input is fed."""

import numpy as np
import pytest

from qcompiler.data import InputSpec, open_data
from qcompiler.errors import DataError


def spec(name, *shape, dtype="float32"):
    return InputSpec(name, np.dtype(dtype), shape)


def values(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def batches(data, *specs, size=4):
    return list(open_data(data).bind(specs).batches(size))


def shapes(found, name="x"):
    return [batch.feeds[name].shape for batch in found]


def joined(found, name="x", axis=0):
    return np.concatenate([batch.feeds[name] for batch in found], axis)


@pytest.mark.parametrize("dim", ["batch", "N", "unk__12", "s0", None, -1])
def test_regroups_along_a_dynamic_first_axis(dim):
    x = values(10, 3)
    found = batches([x[:7], x[7:]], spec("x", dim, 3))
    assert [batch.size for batch in found] == [4, 4, 2]
    np.testing.assert_array_equal(joined(found), x)


def test_adds_a_missing_batch_axis():
    x = values(5, 3, 8, 8)
    np.testing.assert_array_equal(joined(batches(list(x), spec("x", "batch", 3, 8, 8))), x)
    assert shapes(batches(x[0], spec("x", 1, 3, 8, 8))) == [(1, 3, 8, 8)]


def test_joins_stacked_batches_of_one():
    x = values(6, 1, 3)
    found = batches(x, spec("x", "batch", 3))
    assert shapes(found) == [(4, 3), (2, 3)]
    np.testing.assert_array_equal(joined(found), x[:, 0])


def test_stacks_only_samples_of_equal_shape():
    found = batches([values(n, 2) for n in (5, 5, 7, 5)], spec("x", "batch", "time", 2))
    assert shapes(found) == [(2, 5, 2), (1, 7, 2), (1, 5, 2)]


def test_a_fixed_batch_overrides_the_size():
    assert shapes(batches(values(3, 2), spec("x", 1, 2))) == [(1, 2)] * 3
    assert shapes(batches(values(12, 2), spec("x", 6, 2), size=1)) == [(6, 2)] * 2


def test_fills_the_last_fixed_batch_with_repeats_and_says_so():
    dataset = open_data((values(6, 2), np.arange(6))).bind([spec("x", 4, 2)])
    assert [batch.labels.tolist() for batch in dataset.batches(1)] == [[0, 1, 2, 3], [4, 5, 4, 5]]
    assert len(dataset) == 8
    assert any("exactly 4" in warning and "2 repeat" in warning for warning in dataset.warnings)


def test_never_mixes_the_feeds_of_a_model_without_a_batch_axis():
    x = values(5, 3, 4, 4)
    for data in (x, list(x)):
        dataset = open_data(data).bind([spec("x", 3, 4, 4)]).shuffled(1)
        assert sorted(batch.feeds["x"].tobytes() for batch in dataset.batches(8)) == sorted(one.tobytes() for one in x)


def test_keeps_sequences_whole():
    assert shapes(batches([values(5, 2), values(9, 2)], spec("x", "frames", 2))) == [(5, 2), (9, 2)]


def test_keeps_a_graph_whole():
    data = [{"x": values(n, 2), "edges": np.zeros((2, n), np.int64)} for n in (5, 9)]
    found = batches(data, spec("x", "N", 2), spec("edges", 2, "E", dtype="int64"))
    assert shapes(found) == [(5, 2), (9, 2)]


def test_shares_settings_between_samples():
    data = {"x": values(6, 2), "scales": values(3), "rate": 16000}
    found = batches(data, spec("x", "batch", 2), spec("scales", 3), spec("rate", dtype="int64"))
    assert shapes(found) == [(4, 2), (2, 2)]
    assert shapes(found, "rate") == [(), ()]
    np.testing.assert_array_equal(found[1].feeds["scales"], data["scales"])


def test_settings_per_sample_split_batches_where_they_change():
    data = {"x": values(5, 2), "rate": np.array([8, 8, 16, 16, 16])}
    found = batches(data, spec("x", "batch", 2), spec("rate", dtype="int64"))
    assert [(batch.size, batch.feeds["rate"].tolist()) for batch in found] == [(2, 8), (3, 16)]


@pytest.mark.parametrize("dim", ["batch", None])
@pytest.mark.parametrize("arrange", [lambda s: s, lambda s: s.swapaxes(0, 1), lambda s: s.swapaxes(0, 1)[:, :, None]])
def test_finds_the_batch_of_a_recurrent_state(dim, arrange):
    state = values(2, 6, 5)
    found = batches({"x": values(6, 3), "state": arrange(state)}, spec("x", dim, 3), spec("state", 2, dim, 5))
    assert shapes(found, "state") == [(2, 4, 5), (2, 2, 5)]
    np.testing.assert_array_equal(joined(found, "state", axis=1), state)


def test_shares_a_fixed_state():
    found = batches({"x": values(3, 4), "state": values(2, 1, 5)}, spec("x", 1, 4), spec("state", 2, 1, 5))
    assert shapes(found, "state") == [(2, 1, 5)] * 3


def test_time_major_batches_are_fed_as_they_are_and_a_dataset_has_its_samples_first():
    time_major = spec("x", "T", "N", 2)
    assert shapes(batches([values(7, 3, 2), values(7, 3, 2)], time_major)) == [(7, 4, 2), (7, 2, 2)]
    dataset = open_data(values(40, 7, 2)).bind([time_major])
    assert shapes(dataset.batches(40)) == [(7, 40, 2)]
    assert "batch on axis 1" in dataset.warnings[0]


def test_a_later_n_is_no_batch():
    assert shapes(batches(values(5, 9, 3), spec("x", None, "N", 3))) == [(4, 9, 3), (1, 9, 3)]


def test_zero_length_axes_and_unknown_rank():
    data = {"past": values(5, 0, 2), "x": values(5, 3)}
    found = batches(data, spec("past", "batch", "past", 2), InputSpec("x", np.dtype("float32"), None))
    assert shapes(found, "past") == [(4, 0, 2), (1, 0, 2)]
    assert shapes(found) == [(4, 3), (1, 3)]


@pytest.mark.parametrize(
    ("shape", "takes", "hint"),
    [
        ((9, 8, 8, 3), ("batch", 3, 8, 8), "channels-last: transpose it, or pass --layout nhwc"),
        ((9, 3, 8, 8), ("batch", 8, 8, 3), "channels-first: transpose it, or pass --layout nchw"),
        ((9, 8, 8), ("batch", 1, 8, 8), r"expand_dims\(array, 1\)"),
        ((9, 5), ("batch", 4), r"has shape \(9, 5\), but input 'x' takes \(batch, 4\)"),
    ],
)
def test_a_wrong_shape_gets_a_hint(shape, takes, hint):
    with pytest.raises(DataError, match=hint):
        batches(values(*shape), spec("x", *takes))


@pytest.mark.parametrize("dims", [("batch", "batch"), ("unk__1", "unk__2"), (None, None), (1, 1)])
@pytest.mark.parametrize("items", [1, 2])
def test_inputs_must_agree_on_the_number_of_samples(dims, items):
    data = [{"a": values(6, 2), "b": values(5, 2)}] * items
    with pytest.raises(DataError, match="6 for 'a', 5 for 'b'"):
        batches(data, spec("a", dims[0], 2), spec("b", dims[1], 2))


@pytest.mark.parametrize(
    ("have", "want"),
    [("f8", "f4"), ("f4", "f2"), (">f4", "f4"), ("i4", "i8"), ("i8", "i4"), ("i8", "?"), ("?", "f4"), ("u1", "f4")],
)
def test_casts_safely(have, want):
    x = np.eye(3, dtype=have)
    (batch,) = batches(x, spec("x", "batch", 3, dtype=want))
    assert batch.feeds["x"].dtype == np.dtype(want)
    np.testing.assert_array_equal(batch.feeds["x"], x)


@pytest.mark.parametrize(
    ("value", "want", "message"),
    [
        (np.nan, "f4", "NaN"),
        (-np.inf, "f4", "infinite"),
        (1e300, "f4", "cannot hold"),
        (1e6, "f2", "cannot hold"),
        (0.5, "i8", "takes int64"),
        (2**40, "i4", "cannot hold"),
        (-1, "u8", "cannot hold"),
        (2, "?", "cannot hold"),
        (2**24 + 1, "f4", "cannot hold"),
    ],
)
def test_a_bad_value_is_found_at_once_with_its_sample(value, want, message):
    x = np.zeros((9, 2), type(value))
    x[7, 1] = value
    with pytest.raises(DataError, match=f"input 'x', sample 7 of the data .*{message}"):
        open_data(x).bind([spec("x", "batch", 2, dtype=want)])


def test_an_additive_mask_may_hold_minus_infinity():
    mask = np.array([[0, -np.inf]], np.float32)
    np.testing.assert_array_equal(joined(batches(mask, spec("attn_mask", "batch", 2)), "attn_mask"), mask)


def test_text_feeds_only_text_inputs():
    words = np.array(["a", "bc"])
    assert joined(batches(words, spec("x", "batch", dtype=object))).tolist() == ["a", "bc"]
    with pytest.raises(DataError, match="has text, but input 'x' takes float32"):
        batches(words, spec("x", "batch"))


def test_feeds_are_contiguous_copies():
    x = values(3, 4).T
    before = x.copy()
    (batch,) = batches(x, spec("x", "batch", 3))
    assert batch.feeds["x"].flags.c_contiguous
    batch.feeds["x"][:] = 0
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("count", [10, 6])  # as many samples as positions must not pair them off
@pytest.mark.parametrize("form", ["once", "for_each_sample", "in_each_batch"])
def test_an_input_whose_first_axis_counts_positions(form, count):
    x, table = values(count, 6, 3), values(6, 3)
    data = {
        "once": {"x": x, "table": table},
        "for_each_sample": {"x": x, "table": np.stack([table] * count)},
        "in_each_batch": [{"x": part, "table": table} for part in np.split(x, 2)],
    }[form]
    found = batches(data, spec("table", "n", 3), spec("x", "batch", "n", 3))
    assert sum(batch.size for batch in found) == count
    np.testing.assert_array_equal(joined(found), x)
    assert all(np.array_equal(batch.feeds["table"], table) for batch in found)
