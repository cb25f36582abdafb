"""Erasing values from a journal changes no other byte, no offset and no checksum."""

import tempfile
from pathlib import Path
from random import Random
from zlib import crc32

from hypothesis import given, settings
from hypothesis import strategies as st

from hpcdispatch.journal import records as r
from hpcdispatch.journal.erase import erase
from hpcdispatch.journal.log import JournalReader, JournalWriter

KINDS = r.Added | r.Accepted | r.Outcome
#: Each task's value, by a seed that others may share and a size; and whether it is forgotten.
TASKS = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([9, 4096, 30_000]), st.booleans()))


def records_of(values):
    keys = [bytes([number + 1]) * 16 for number in range(len(values))]
    outcomes = [
        r.Outcome(r.Attempt(key, 0, 0), r.Verdict.DONE, value, outline=values[-1])
        for key, value in zip(keys, values, strict=True)
    ]
    return [r.Added((1, 0), 0, keys, values), r.Accepted("job", outcomes), *outcomes]


@settings(max_examples=40)
@given(TASKS)
def test_only_the_large_values_of_forgotten_tasks_change(tasks):
    values = [Random(seed).randbytes(size) for seed, size, _ in tasks]
    with tempfile.TemporaryDirectory() as folder:
        journal = JournalWriter(path := Path(folder, "journal"))
        before = b"".join(journal.append(*records_of(values)))
        journal.close()
        erase(path, KINDS, lambda key: tasks[key[0] - 1][2])
        assert erase(path, KINDS, lambda key: tasks[key[0] - 1][2]) == 0
        after, (added, accepted, *singles) = path.read_bytes(), JournalReader(path, KINDS).read()
    assert (len(after), crc32(after)) == (len(before), crc32(before))
    expected = [
        bytes(n - 4) if is_gone and n > 9 else v[:-4]
        for v, (_, n, is_gone) in zip(values, tasks, strict=True)
    ]
    for found in (
        added.arguments,
        *([o.value for o in some] for some in (accepted.outcomes, singles)),
    ):
        assert [value[:-4] for value in found] == expected
    assert all(each.outline == values[-1] for each in (*accepted.outcomes, *singles))
