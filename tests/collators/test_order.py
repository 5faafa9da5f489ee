import itertools
import json

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from horizonlm_base.errors import UserError
from collators.order import DataOrder, Position
from collators.sources.base import IndexedSource, Record
from collators.sources.files import FileSnapshot
from collators.sources.opening import open_source
from configs.schema import DatasetConfig
from tests.support.tiny import write_rows


def counting(rows):
    return IndexedSource(range(rows), lambda n: Record(str(n), lambda: {"n": n}), "counting")


def numbers(batches):
    return [[record.load()["n"] for record in batch.records] for batch in batches]


def stored(position):
    return Position(**json.loads(json.dumps(position._asdict())))


orders = st.builds(
    DataOrder,
    source=st.integers(5, 14).map(counting),
    batch_records=st.integers(1, 5),
    seed=st.none() | st.integers(0, 3),
    window=st.none() | st.integers(1, 7),
    epochs=st.integers(1, 3),
    last_batch=st.sampled_from(["short", "drop", "wrap"]),
)


@given(orders)
def test_each_row_comes_once_an_epoch(order):
    batches, rows = list(order.batches()), order.source.num_rows
    flat = list(itertools.chain(*numbers(batches)))
    per_epoch = rows - rows % order.batch_records if order.last_batch == "drop" else rows
    for epoch in range(order.epochs):
        assert len(set(flat[epoch * per_epoch : (epoch + 1) * per_epoch])) == per_epoch
    assert len(flat) - order.epochs * per_epoch == (
        -rows * order.epochs % order.batch_records if order.last_batch == "wrap" else 0
    )
    assert order.last_batch == "short" or {len(batch.records) for batch in batches} == {order.batch_records}
    assert [batch.is_last for batch in batches] == [False] * (order.count_batches(rows) - 1) + [True]


@settings(max_examples=60)
@given(orders)
def test_going_on_from_any_batch_gives_the_rest(order):
    batches = list(order.batches())
    for done, batch in enumerate(batches, 1):
        for position in (stored(batch.position), batch.position.without_cursor()):
            assert numbers(order.batches(position)) == numbers(batches[done:])


def test_the_shuffle_changes_with_seed_and_epoch_and_stays_within_its_window():
    first, second = numbers(DataOrder(counting(40), 40, seed=1, window=20, epochs=2).batches())
    assert first != second != numbers(DataOrder(counting(40), 40, seed=2, window=20, epochs=2).batches())[1]
    assert sorted(first[:20]) == list(range(20)) != first[:20]
    assert numbers(DataOrder(counting(40), 40).batches()) == [list(range(40))]


def test_a_batch_larger_than_the_data_wraps_or_is_refused():
    assert numbers(DataOrder(counting(2), 5, last_batch="wrap").batches()) == [[0, 1, 0, 1, 0]]
    with pytest.raises(UserError, match="leaves nothing"):
        list(DataOrder(counting(2), 5, last_batch="drop", epochs=None).batches())


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_stream_has_the_order_of_the_same_files_indexed_and_resumes_without_replay(kind, tmp_path, monkeypatch):
    for part in range(4):
        rows = [{"n": n} for n in range(7 * part, 7 * part + 7)]
        if kind == "jsonl":
            write_rows(tmp_path / f"{part}.jsonl", rows)
        else:
            datasets.Dataset.from_list(rows).to_parquet(tmp_path / f"{part}.parquet")

    def order(streaming):
        return DataOrder(
            open_source(DatasetConfig(path=f"{tmp_path}/*.{kind}", streaming=streaming)), 4, seed=3, window=5, epochs=2
        )

    batches, expected = list(order(True).batches()), numbers(order(False).batches())
    assert numbers(batches) == expected
    for done, batch in enumerate(batches, 1):
        assert numbers(order(True).batches(stored(batch.position))) == expected[done:]
    position, resumed = Position(), []
    for _ in expected:  # a new process for every batch
        resumed.append(next(order(True).batches(position)))
        position = stored(resumed[-1].position)
    assert numbers(resumed) == expected
    late = order(True)
    monkeypatch.setattr(FileSnapshot, "check", lambda *_: None)  # so that only reading the file would notice
    (tmp_path / f"0.{kind}").write_bytes(b"gone")
    assert numbers(late.batches(stored(batches[-2].position))) == expected[-1:]
