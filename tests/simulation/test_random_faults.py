"""The manager's core under seeded schedules of faults. scripts/simulate.py has the checks."""

import inspect

import pytest

from simulate import World, simulate


@pytest.mark.parametrize("first_seed", range(0, 500, 250))
def test_the_promise_holds(first_seed):
    simulate(range(first_seed, first_seed + 250))


def test_jobs_are_not_left_behind_after_a_stall_or_for_tasks_settled_elsewhere():
    simulate([2290, 4833])


class Queried(World):
    """After each step it reads every property of the core, its jobs and their nodes."""

    def tick(self):
        super().tick()
        jobs = [*self.manager.core.jobs.values()]
        for each in (self.manager.core, *jobs, *(n for job in jobs for n in job.nodes.values())):
            inspect.getmembers(each)


def test_queries_change_no_decision():
    for seed in range(50):
        plain, queried = World(seed), Queried(seed)
        plain.play()
        queried.play()
        assert queried.manager_journal == plain.manager_journal
