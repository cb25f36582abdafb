"""The journal's framing and replay, as properties."""

import itertools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdispatch import DispatchError
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import Lease
from hpcdispatch.journal.log import JournalReader, JournalWriter
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.state import RunState

payloads = st.lists(
    st.binary(max_size=40) | st.just(b"\xc1hd\n" + bytes(8)), min_size=1, max_size=8
)
numbers = itertools.count()


def written(values):
    """A new journal, its records, and where each of them ends."""
    path = Path(f"journal{next(numbers)}").absolute()
    writer, ends = JournalWriter(path), []
    records = [r.Checkpointed(value) for value in values]
    for record in records:
        writer.append(record)
        ends.append(path.stat().st_size)
    writer.close()
    return path, records, ends


@given(payloads, st.data())
def test_a_journal_cut_anywhere_gives_its_whole_records_and_later_the_rest(values, data):
    path, records, ends = written(values)
    whole = path.read_bytes()
    cut = data.draw(st.integers(0, len(whole)))
    path.write_bytes(whole[:cut] + bytes(data.draw(st.sampled_from([0, 30]))))
    good = sum(path.read_bytes()[:end] == whole[:end] for end in ends)
    reader = JournalReader(path, r.NodeRecord)
    assert list(reader.read()) == records[:good]
    path.write_bytes(whole)
    assert list(reader.read()) == records[good:]
    assert (reader.gaps, reader.tail) == ([], b"")


def test_a_record_of_a_later_release_asks_for_an_upgrade():
    class Unheard(r.Record):
        pass

    JournalWriter(path := Path("journal").absolute()).append(Unheard())
    with pytest.raises(DispatchError, match="Upgrade hpcdispatch"):
        list(JournalReader(path, r.NodeRecord).read())


@given(payloads, st.data())
def test_damage_costs_only_the_records_that_it_touches_until_they_show_after_all(values, data):
    path, records, ends = written(values)
    whole = path.read_bytes()
    start = data.draw(st.integers(0, len(whole) - 1))
    noise = data.draw(st.binary(min_size=1, max_size=len(whole) - start))
    damaged = whole[:start] + noise + whole[start + len(noise) :]
    path.write_bytes(damaged)
    intact = [damaged[a:b] == whole[a:b] for a, b in itertools.pairwise([0, *ends])]
    reader = JournalReader(path, r.NodeRecord)
    assert list(reader.read()) == list(itertools.compress(records, intact))
    assert bool(reader.gaps or reader.tail) == (not all(intact))
    path.write_bytes(whole)
    assert list(reader.read()) == [each for each, ok in zip(records, intact, strict=True) if not ok]


@given(payloads, st.integers(1, 50))
def test_bytes_may_arrive_in_any_pieces(values, size):
    path, records, _ = written(values)
    whole, reader = path.read_bytes(), JournalReader(path, r.NodeRecord)
    pieces = (whole[start : start + size] for start in range(0, len(whole), size))
    assert [record for piece in pieces for record in reader.feed(piece)] == records


def test_another_journal_inside_a_torn_record_is_not_read():
    inner, _, _ = written([b"a", b"b"])
    path, _, _ = written([inner.read_bytes()])
    path.write_bytes(path.read_bytes()[:-1])
    assert list(JournalReader(path, r.NodeRecord).read()) == []


KEY = b"k" * r.KEY_BYTES


def outcome(round_, verdict):
    return r.Accepted("job", [r.Outcome(r.Attempt(KEY, round_, 0), verdict)])


SUBMISSION = r.Submission((1, 0), "f", r.Code(b"", b"", "", [], ""), {}, [], b"", {}, b"")
HISTORY = [
    (SUBMISSION, "unknown"),
    (r.Added((1, 0), 0, [KEY], [b""]), "waiting"),
    (outcome(0, r.Verdict.RAISED), "failed"),
    (r.Added((1, 0), 1, [KEY], [b""]), "waiting"),
    (r.Withdrawn([(KEY, 1)], 1), "cancelled"),
    (r.Added((1, 0), 2, [KEY], [b""]), "waiting"),
    (outcome(1, r.Verdict.DONE), "done"),
    (outcome(2, r.Verdict.RAISED), "done"),
]


@given(st.integers(2, len(HISTORY)).flatmap(lambda n: st.permutations(HISTORY[:n])))
def test_the_order_in_which_journals_are_read_makes_no_difference(history):
    state = RunState()
    for record, _ in history:
        if isinstance(record, r.Accepted):
            state.apply_manager(record)
        else:
            state.apply_client(1, record)
    expected = HISTORY[len(history) - 1][1]
    assert state.table[KEY].status.value == expected
    assert +state.table.totals == {expected: 1}


def test_a_sealed_journal_is_followed_until_all_of_it_shows_and_no_further():
    directory = RunDirectory("run").create()
    first, _ = (Lease(directory, directory.leases.claim_next()) for _ in range(2))
    writer = JournalWriter(first.journal)
    writer.append(r.Notice("in time"))
    first.seal({})
    writer.append(r.Notice("from a superseded manager"))
    writer.close()
    whole = first.journal.read_bytes()
    first.journal.write_bytes(whole[:5])
    replay = Replay(directory).refresh()
    first.journal.write_bytes(whole)
    assert replay.refresh().state.notices == [r.Notice("in time")]
