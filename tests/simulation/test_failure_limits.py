"""A typo costs a few dozen tasks, and a sweep with a corner that fails goes on."""

import pytest

from hpcdispatch.journal.task import Status
from hpcdispatch.resources import Size

from scenario import Scenario, tasks
from simulate import Manager

NODE = Size(4, walltime=100_000)
TYPO = {"error": "NameError: name 'nupmy' is not defined"}


@pytest.mark.parametrize("max_jobs", [1, 3])
def test_a_typo_stops_its_name_and_leaves_the_rest_waiting(max_jobs):
    world = Scenario(tasks(2000, kind="raises", of=TYPO), NODE, max_jobs)
    assert TYPO["error"] in world.run_to_end()
    assert 36 <= len(world.starts) <= 60
    assert world.count(Status.FAILED) + world.count(Status.OPEN) == 2000
    assert all(job.end for job in world.jobs.values())


def test_other_names_go_on_and_a_new_manager_keeps_the_stop():
    world = Scenario(tasks(500, kind="raises") + tasks(100, 30, of={"name": "g"}), NODE)
    world.run_until(lambda: world.state.stopped_names)
    failed, world.manager = world.count(Status.FAILED), Manager(world)
    assert "f was stopped" in world.run_to_end()
    assert world.count(Status.DONE) == 100
    assert world.count(Status.FAILED) <= failed + NODE.cores


@pytest.mark.parametrize(
    "fails",
    [
        lambda i: i < 300,
        lambda i: i < 900,
        lambda i: i < 100 or i % 10,
        lambda i: not 400 < i < 480,
    ],
    ids=["first third", "all but the last", "all but one of each ten", "all but the middle"],
)
def test_a_sweep_with_a_corner_that_fails_goes_on(fails):
    planned = [tasks(1, kind="raises" if fails(i) else "good")[0] for i in range(1000)]
    world = Scenario(planned, Size(16, walltime=100_000))
    assert world.run_to_end() is None
    assert len(world.starts) == len(world.accepted) == 1000


def test_a_slow_success_lifts_the_stop():
    world = Scenario(tasks(1, 3000) + tasks(200, kind="raises"), NODE)
    world.run_until(lambda: world.state.stopped_names)
    assert world.run_to_end() is None
    assert len(world.accepted) == 201


def test_failures_that_differ_are_no_typo():
    errors = [f"{'ABCD'[i % 4]}Error: no" for i in range(200)]
    world = Scenario([tasks(1, kind="raises", of={"error": each})[0] for each in errors], NODE)
    assert (world.run_to_end(), world.count(Status.FAILED)) == (None, 200)


def test_resuming_tries_as_many_again():
    world = Scenario(tasks(500, kind="raises"), NODE)
    world.run_to_end()
    first = len(world.starts)
    world.resume()
    assert "f was stopped" in world.run_to_end()
    assert len(world.starts) == 2 * first


@pytest.mark.parametrize(("limit", "failed"), [("0", 1), ("70", 71), ("5%", 11), ("never", 190)])
def test_max_failures_overrides_it(limit, failed):
    planned = tasks(10, max_failures=limit) + tasks(190, kind="raises", max_failures=limit)
    world = Scenario(planned)
    reason = world.run_to_end()
    assert failed <= world.count(Status.FAILED) <= failed + 1
    assert reason is None if limit == "never" else f"max_failures is {limit}" in reason


def test_with_never_a_typo_runs_every_task():
    world = Scenario(tasks(200, kind="raises", max_failures="never"), NODE)
    assert (world.run_to_end(), world.count(Status.FAILED)) == (None, 200)
