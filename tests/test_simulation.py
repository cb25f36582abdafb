"""The manager's policies under seeded schedules of faults. scripts/simulate.py has the checks."""

import pytest

from simulate import busy_share, simulate


@pytest.mark.parametrize("first_seed", range(0, 2000, 500))
def test_the_promise_holds(first_seed):
    simulate(range(first_seed, first_seed + 500))


def test_jobs_are_not_left_behind_after_a_stall_or_for_tasks_settled_elsewhere():
    simulate([2290, 4833])


def test_tasks_of_mixed_sizes_keep_the_cores_busy():
    assert busy_share(seed=0) >= 0.9
