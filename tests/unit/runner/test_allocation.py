"""What a runner makes of its job's variables."""

import pytest

from hpcdispatch.runner.allocation import Allocation, RunnerSettings


@pytest.mark.parametrize(
    ("reply", "seconds", "warning"),
    [
        ("9:59", 599, 59.9),
        ("1-00:00:00", 86400, 300),
        ("Welcome!\n0:59\n", 59, 10),
        ("9:59/1-00:00:00", 599, 59.9),
        ("2990/3000", 2990, 299),
        ("3000", 3000, 300),
        ("", 1000, 100),
        ("INVALID", 1000, 100),
    ],
)
def test_the_deadline_comes_from_the_allocation_if_it_answers(monkeypatch, reply, seconds, warning):
    monkeypatch.setattr("time.time", lambda: 107)
    monkeypatch.setattr("time.monotonic", lambda: 7)
    names = {"JOB": "j", "JOB_ID": "1", "CORES": "3", "STARTED": "100", "TIME_LEFT": reply}
    environ = {f"HPCDISPATCH_{name}": value for name, value in names.items()}
    allocation = Allocation.from_environment(environ, RunnerSettings("run", 1000, None))
    assert allocation.deadline.warn_at == pytest.approx(seconds - warning)
    assert allocation.deadline.warn_at < allocation.deadline.leave_at < seconds
