"""Mixtures, held-out rows and column maps."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from horizonlm_base.errors import UserError
from collators.order import DataOrder, Mixture
from collators.sources.base import IndexedSource, Record
from collators.sources.files import FileSnapshot
from collators.splits import describe_sources, open_splits
from configs.schema import DataConfig
from tests.collators.test_order import numbers, stored
from tests.support.tiny import write_rows


def hundreds(number, rows):
    return IndexedSource(range(100 * number, 100 * number + rows), lambda n: Record("", lambda: {"n": n}), "")


parts = st.lists(st.tuples(st.integers(1, 6), st.sampled_from([0.3, 0.7, 1, 2])), min_size=2, max_size=3)


def mixed(sizes_and_weights):
    sizes, weights = zip(*sizes_and_weights, strict=True)
    return Mixture([hundreds(number, size) for number, size in enumerate(sizes)], weights)


@given(parts, st.none() | st.integers(0, 3), st.none() | st.integers(1, 4))
def test_a_mixture_keeps_its_shares_and_an_epoch_ends_with_the_last_unread_row(given_parts, seed, window):
    mixture = mixed(given_parts)
    rows = list(itertools.chain(*numbers(DataOrder(mixture, 1, seed=seed, window=window).batches())))
    assert len(rows) == mixture.num_rows
    assert rows.count(rows[-1]) == 1
    for number, (size, weight) in enumerate(given_parts):
        own = [row % 100 for row in rows if row // 100 == number]
        assert sorted(own[:size]) == list(range(size))
        assert all(len(set(each)) == len(each) for each in (own[at : at + size] for at in range(0, len(own), size)))
        share, counts = weight / sum(w for _, w in given_parts), itertools.accumulate(r // 100 == number for r in rows)
        assert all(abs(count - share * length) < 1 for length, count in enumerate(counts, 1))


@settings(max_examples=40)
@given(parts, st.integers(1, 2), st.none() | st.integers(1, 4), st.sampled_from(["short", "drop", "wrap"]))
def test_a_mixture_goes_on_from_any_batch(given_parts, batch_records, window, last_batch):
    order = DataOrder(mixed(given_parts), batch_records, seed=1, window=window, epochs=2, last_batch=last_batch)
    batches = list(order.batches())
    assert len(batches) == order.count_batches(order.source.num_rows)
    for done, batch in enumerate(batches, 1):
        for position in (stored(batch.position), batch.position.without_cursor()):
            assert numbers(order.batches(position)) == numbers(batches[done:])


@pytest.fixture
def file(tmp_path):
    def write(first, count, **options):
        path = write_rows(tmp_path / f"{first}.jsonl", [{"n": n} for n in range(first, first + count)])
        return {"path": str(path)} | options

    return write


def splits(**data):
    training, held_out = open_splits(DataConfig(**data), lambda source, label: 1)
    return training.source, held_out and [record.load()["n"] for record in held_out.source]


def test_one_to_one_holds_in_every_update_of_streams_and_resuming_reads_no_earlier_row(file, tmp_path, monkeypatch):
    mixture = {"code": file(1000, 30, streaming=True), "web": file(2000, 12)}
    order = DataOrder(splits(mixture=mixture)[0], 4, seed=0, window=5)
    batches = list(order.batches())
    expected = numbers(batches)
    assert [Counter(n // 1000 for n in batch) for batch in expected[:-1]] == [{1: 2, 2: 2}] * 14
    assert splits(mixture=dict(reversed(mixture.items())))[0].fingerprint == order.source.fingerprint
    monkeypatch.setattr(FileSnapshot, "check", lambda *_: None)  # so that only reading those rows would notice
    lines = (tmp_path / "1000.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "1000.jsonl").write_text("x" * len("".join(lines[:20])) + "".join(lines[20:]))
    assert numbers(order.batches(stored(batches[10].position))) == expected[11:]


def test_the_summary_says_how_often_a_small_source_repeats(file):
    data = {"mixture": {"a": file(0, 30, weight=3), "b": file(100, 4)}}
    text = describe_sources(DataConfig(**data), splits(**data)[0])
    assert "75.0% " in text
    assert "(30 rows) + 25.0% " in text
    assert text.endswith("(4 rows, read 2.50 times an epoch)")


@pytest.mark.parametrize(
    ("options", "streaming", "count"),
    [
        ({"held_out": 0.1}, False, 5),
        ({"held_out": 0.5, "max_eval_rows": 7}, False, 7),
        ({"held_out": 49}, False, 49),
        ({"held_out": 9, "max_eval_rows": 4}, True, 4),
    ],
)
def test_every_row_is_either_held_out_or_trained_on(options, streaming, count, file):
    training, held_out = splits(dataset=file(0, 50, streaming=streaming), **options)
    (first, second) = numbers(DataOrder(training, 50, seed=1, window=8, epochs=2).batches())
    assert (len(held_out), sorted(first + held_out), sorted(first)) == (count, list(range(50)), sorted(second))
    assert streaming or (held_out[0] < 10 and held_out[-1] >= 40)  # sorted data is held out from all over
    assert training.fingerprint != splits(dataset=file(0, 50, streaming=streaming), held_out=1)[0].fingerprint


def test_a_mixture_holds_out_rows_by_its_weights(file):
    training, held_out = splits(mixture={"a": file(0, 20, weight=3), "b": file(100, 20)}, held_out=8)
    assert Counter(n // 100 for n in held_out) == {0: 6, 1: 2}
    assert not set(held_out) & set(numbers(DataOrder(training, 1000).batches())[0])


@pytest.mark.parametrize(
    ("streaming", "held_out", "message"), [(False, 5, "leaves none"), (True, 9, "leaves none"), (True, 0.1, "a number")]
)
def test_holding_out_too_much_is_refused(streaming, held_out, message, file):
    with pytest.raises(UserError, match=message):
        splits(dataset=file(0, 5, streaming=streaming), held_out=held_out)


def test_mapped_columns_win_over_other_forms_and_a_wrong_name_is_refused(tmp_path):
    row = {"My Query": "q", "reply": "a", "prompt": "old", "messages": [], "system": "s"}
    path = str(write_rows(tmp_path / "rows.jsonl", [row]))
    (record,) = splits(dataset={"path": path, "columns": {"prompt": "my query", "completion": "Reply"}})[0]
    assert record.load() == {"prompt": "q", "completion": "a", "system": "s", "~prompt": "old", "~messages": []}
    for columns, message in [
        ({"system": "replay"}, "Did you mean reply"),
        ({"text": "a", "prompt": "b"}, "no one form"),
    ]:
        with pytest.raises(UserError, match=message):
            splits(dataset={"path": path, "columns": columns})
