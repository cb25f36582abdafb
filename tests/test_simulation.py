"""The manager's policies under seeded schedules of faults. scripts/simulate.py has the checks."""

import pytest

from simulate import simulate


@pytest.mark.parametrize("first_seed", range(0, 2000, 500))
def test_the_promise_holds(first_seed):
    simulate(range(first_seed, first_seed + 500))


def test_a_schedule_that_once_failed():
    simulate([2290])
