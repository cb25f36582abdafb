"""Advice must hold as a whole, and for the tasks that did not finish too."""

import pytest

from hpcdispatch.journal import records as r
from hpcdispatch.journal.advice import advice_for
from hpcdispatch.journal.state import RunState
from hpcdispatch.resources import Size


def advice(done, failed, **options):
    """For tasks that took a minute, one core and 327M each, in a job of 8 cores, 8G and 4h."""
    state, keys = RunState(), [bytes([number]) * 16 for number in range(done + failed)]
    size = Size(8, 8192, walltime=4 * 3600)
    pool = r.Pool("pool", "slurm", {"cores": 8, "memory": 8192}, "", size, "", "")
    code = r.Code(b"", b"", "", [], "")
    state.apply_client(1, r.RunConfig({}, [pool]))
    state.apply_client(1, r.Submission((1, 0), "f", code, options, [], b"", {}, b""))
    state.apply_client(1, r.Added((1, 0), 0, keys, [b""] * len(keys)))
    state.apply_manager(r.Job("job", "pool", started_at=1, ended_at=481))
    for number, key in enumerate(keys):
        verdict = r.Verdict.DONE if number < done else r.Verdict.RAISED
        outcome = r.Outcome(r.Attempt(key, 0, 0), verdict, b"", 1, 60, 327 * 2**20, cpu_seconds=60)
        state.apply_manager(r.Accepted("job", [outcome]))
    return {each.option: each.value for each in advice_for(state)}


@pytest.mark.parametrize(
    ("done", "failed", "options", "expected"),
    [
        (8, 0, {"cores": 8}, {"task_cores": "1", "walltime": "15m"}),
        (2, 0, {}, {"cores": "2", "memory": "2G", "walltime": "15m"}),
        (8, 8, {}, {"walltime": "25m"}),
        (1, 99, {"memory": 4096}, {"task_memory": "448M"}),
    ],
)
def test_advice(done, failed, options, expected):
    assert advice(done, failed, **options) == expected
