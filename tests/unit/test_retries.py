"""Errors of a file system that pass, and those that last, by a fake clock."""

import errno
import os
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdispatch.journal import records as r
from hpcdispatch.journal.log import JournalReader, JournalWriter
from hpcdispatch.retries import PersistentError, retried


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    sleeps = []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(sleeps))


def failing(number, until):
    def operation():
        if time.monotonic() < until:
            raise OSError(number, os.strerror(number), "some/file")
        return "worked"

    return operation


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
def test_an_error_is_waited_out_and_told_of_each_minute(number, capsys):
    assert retried(failing(number, until=130))() == "worked"
    assert capsys.readouterr().err.count("some/file'. Trying again") == 3


def test_a_moment_of_it_passes_in_silence(capsys):
    assert retried(failing(errno.ESTALE, until=0.5))() == "worked"
    assert capsys.readouterr().err == ""


def test_the_wait_is_bounded_also_for_a_call_within_a_call():
    with pytest.raises(PersistentError, match="for 5m"):
        retried(retried(failing(errno.EIO, until=400)))()
    assert 300 <= time.monotonic() < 305


@pytest.mark.parametrize("number", [errno.ENOENT, errno.ENOSPC, errno.EACCES])
def test_an_answer_is_not_retried(number):
    with pytest.raises(OSError, match=os.strerror(number)):
        retried(failing(number, until=1))()
    assert time.monotonic() == 0


@given(st.lists(st.booleans(), max_size=20), st.dictionaries(st.integers(0, 30), st.booleans()))
def test_a_journal_is_whole_whether_an_error_drops_writes_or_keeps_its_own(syncs, errors):
    (path := Path("journal").absolute()).write_bytes(b"")
    writer, calls, synced = JournalWriter(path), iter(range(1000)), [0]

    def faulty(real):
        def call(*arguments):
            if (is_kept := errors.get(next(calls))) is None:
                return real(*arguments)
            real(*arguments) if is_kept else os.truncate(path, synced[-1])
            raise OSError(errno.EIO, "")

        return call

    records = [r.Checkpointed(bytes([i])) for i in range(len(syncs))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "write", faulty(os.write))
        patch.setattr(os, "fsync", faulty(lambda _: synced.append(path.stat().st_size)))
        for record, is_synced in zip(records, syncs, strict=True):
            writer.append(record)
            if is_synced:
                writer.sync()
        writer.sync()
    writer.close()
    assert list(JournalReader(path, r.NodeRecord).read()) == records
