"""The snapshot and the pages are caches: they may cost time, and never change an answer."""

import itertools
import os
import random
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stored_run import StoredRun, describe

from hpcdispatch import DispatchError
from hpcdispatch.journal import pages, snapshot
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.key_index import KeyIndex
from hpcdispatch.journal.lease import Lease
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.state import RunState
from hpcdispatch.resources import Size
from hpcdispatch.tasks.keys import digest

KEYS = [digest(b"%d" % i) for i in range(2000)]
CODE = r.Code(b"", b"", "", [], "")
numbers = itertools.count()


def submission(number):
    return r.Submission((1, number), f"f{number % 2}", CODE, {}, [], b"", {}, b"")


def done(key, value=b"result"):
    return r.Outcome(r.Attempt(key, 0, 0), r.Verdict.DONE, value)


def random_record(chance):
    keys, round_ = chance.sample(KEYS[:12], chance.randint(1, 4)), chance.randint(0, 2)
    value = chance.choice([chance.randbytes(3), r.Blob("file")])
    verdict = chance.choice([r.Verdict.DONE, r.Verdict.RAISED, r.Verdict.RAISED])
    attempts = [r.Attempt(key, round_, chance.randint(0, 1)) for key in keys]
    outcomes = [
        r.Outcome(each, verdict, value, 1, 1, error=chance.choice("ab")) for each in attempts
    ]
    details = [r.Details(needs=[chance.choice(KEYS[:12])], outputs=["out"]) for _ in keys]
    added = r.Added((1, chance.randint(0, 2)), round_, keys, [chance.randbytes(3) for _ in keys])
    rounds = [(key, round_) for key in keys]
    if chance.random() < 0.3:
        added.details, added.after = chance.choice([(details, None), (None, KEYS[:2])])
    return chance.choice(
        [
            *[added, r.Accepted("job", outcomes, "host")] * 4,
            r.Requeued("job", outcomes),
            r.Running("job", keys),
            r.Withdrawn(rounds, chance.choice([0, 3]), chance.random() < 0.5),
            r.Replaced(keys[:1]),
            r.Lost(rounds[:1]),
            r.Ordered(keys, rounds),
        ]
    )


@pytest.fixture
def tiny_pages(monkeypatch):
    monkeypatch.setattr(pages, "_PAGE_BYTES", 100)
    monkeypatch.setattr(pages, "_CACHE_BYTES", 0)
    monkeypatch.setattr(pages, "_MAX_CACHE_BYTES", 0)


def test_a_run_is_the_same_when_saved_and_opened_after_each_record(tiny_pages):
    for chance in map(random.Random, range(6)):
        expected, client_journal = RunState(), []
        with closing(StoredRun(f"run{next(numbers)}", chance)) as run:
            for record in map(submission, range(3)):
                expected.apply_client(1, record)
                client_journal.append(record)
            run.open(client_journal)
            for _ in range(40):
                if isinstance(record := random_record(chance), r.ManagerRecord):
                    expected.apply_manager(record)
                    run.manager.append(record)
                else:
                    expected.apply_client(1, record)
                    run.client.append(record)
                (replay := Replay(run.directory).refresh()).save_snapshot()
                assert describe(replay.state) == describe(expected)


@pytest.fixture
def finished(tiny_pages):
    """A run of 100 tasks that are done, with its snapshot."""
    with closing(StoredRun("run", random.Random(0))) as run:
        added = [r.Added((1, 0), 0, [key], [b"argument"]) for key in KEYS[:100]]
        run.open([submission(0), *added])
        run.manager.append(*(r.Accepted("job", [done(key)]) for key in KEYS[:100]))
    Replay(run.directory).refresh().save_snapshot()
    return run.directory


def done_in(directory):
    return Replay(directory).refresh().state.table.totals["done"]


def test_a_sound_snapshot_is_used_and_one_with_any_byte_changed_is_not(finished):
    whole = finished.snapshot.read_bytes()
    assert Replay(finished).state.table.totals["done"] == 100
    for place in [*range(30), *range(30, len(whole), 97)]:
        finished.snapshot.write_bytes(
            whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        )
        assert not Replay(finished).state.table
    assert done_in(finished) == 100


@pytest.mark.parametrize("checked_whole", [0, 2**25])
@pytest.mark.parametrize(("change", "left"), [("damage", 99), ("cut", 50), ("purge", 0)])
def test_a_snapshot_tells_no_more_than_its_journals_still_do(
    finished, monkeypatch, checked_whole, change, left
):
    monkeypatch.setattr(snapshot, "_CHECKED_WHOLE", checked_whole)
    journal = Lease(finished, 1).journal
    whole, then = journal.read_bytes(), journal.stat().st_mtime
    journal.write_bytes(
        whole.replace(b"result", b"resulT", 1) if left == 99 else whole[: len(whole) // 2]
    )
    os.utime(journal, (then + 1, then + 1))
    if change == "purge":
        journal.unlink()
    assert done_in(finished) == left


def test_damage_that_leaves_no_sign_is_met_on_reading_and_the_next_try_recovers(
    finished, monkeypatch
):
    monkeypatch.setattr(snapshot, "_CHECKED_WHOLE", 0)
    monkeypatch.setattr(RunState, "file_latency", 0)
    journal = Lease(finished, 1).journal
    then = journal.stat()
    journal.write_bytes(journal.read_bytes().replace(b"result", b"resulT", 1))
    os.utime(journal, ns=(then.st_atime_ns, then.st_mtime_ns))
    table = Replay(finished).refresh().state.table
    with pytest.raises(DispatchError, match=r"journal was damaged.*Run the same command again"):
        assert table[KEYS[0]].value == b"result"
    assert done_in(finished) == 99


def test_what_a_superseded_manager_wrote_does_not_return_through_its_snapshot(finished):
    first = Lease(finished, 1)
    finished.leases.claim_next()
    first.seal({})
    with closing(JournalWriter(first.journal)) as writer:
        writer.append(r.Accepted("job", [done(KEYS[100])]))
    (sealed := first.folder / "sealed").rename("unseen")
    (zombie := Replay(finished).refresh()).save_snapshot()
    assert KEYS[100] in zombie.state.table
    Path("unseen").rename(sealed)
    assert KEYS[100] not in Replay(finished).refresh().state.table


def test_records_that_show_late_are_not_replayed_again_after_a_snapshot(tiny_pages):
    with closing(StoredRun("run", random.Random(0))) as run:
        first, *others = run.client.append(*map(submission, range(9)))
    run.client.path.write_bytes(bytes(len(first)) + b"".join(others))
    replay = Replay(run.directory).refresh()
    run.client.path.write_bytes(first + b"".join(others))
    replay.refresh().save_snapshot()
    assert run.directory.snapshot.exists()
    assert Replay(run.directory).refresh().state.clients[1].records == 9


def test_a_copy_does_not_save_that_the_originals_live_job_is_not_its_own():
    script = f"HPCDISPATCH_JOB={Path.cwd()}/run/jobs/$job_name"
    with closing(StoredRun("run", random.Random(0))) as run:
        run.open([r.RunConfig({}, [r.Pool("pool", "local", {}, script, Size(1), "", "")])])
        run.manager.append(r.Job("job", "pool", "1", r.JobState.RUNNING))
    shutil.copytree("run", "backup")
    (copy := Replay(RunDirectory("backup")).refresh()).save_snapshot()
    assert copy.state.jobs["job"].gone
    shutil.rmtree("run")
    Path("backup").rename("run")
    assert Replay(RunDirectory("run")).refresh().state.jobs["job"].state is r.JobState.RUNNING


@given(st.lists(st.lists(st.sampled_from(KEYS), max_size=80), max_size=8))
def test_the_index_finds_what_a_dict_would(batches):
    index, expected = KeyIndex(), {}
    for batch in batches:
        new = 0
        while new < len(batch) and batch[new] not in expected:
            expected[batch[new]], new = len(expected), new + 1
        assert index.add(batch) == new
        wanted = [*expected, *batch, KEYS[0] + bytes(4)]
        assert list(index.find_all(wanted)) == [expected.get(key, -1) for key in wanted]
    for digits in ("a", "3f", "c0d"):
        matches = [number for key, number in expected.items() if key.hex().startswith(digits)]
        assert list(index.starting_with(digits)) == matches
