"""Jobs that are suspended, get less time than was asked for, lose a node, or are too many."""

from collections import Counter

import pytest
from msgspec.structs import replace

from hpcdispatch.journal.records import Verdict
from hpcdispatch.journal.task import Status
from hpcdispatch.manager.core.messages import Cancel, Submit
from hpcdispatch.resources import Size

from scenario import Scenario, tasks


def test_a_suspended_job_is_waited_for_and_gets_no_more_tasks():
    world = Scenario(tasks(1, seconds=100), Size(2, walltime=3600))
    world.run_until(lambda: world.starts)
    [job] = world.jobs.values()
    job.is_suspended = True
    world.run_until(lambda: world.now > 20_000)
    assert (world.times_of(Cancel), world.notices.count("is suspended")) == ([], 1)
    job.is_suspended = False
    world.play()
    assert len(world.starts) == len(world.jobs) == 1


def test_a_lower_max_jobs_drains_the_others_and_cuts_no_task_off():
    world = Scenario(tasks(12, seconds=100), max_jobs=3)
    world.run_until(lambda: len(world.starts) == 3)
    [pool] = world.config.pools
    fewer = replace(pool, options={**pool.options, "max_jobs": 1})
    world.manager.state.apply_client(1, replace(world.config, pools=[fewer]))
    world.run_to_end()
    assert (world.count(Status.DONE), len(world.starts), len(world.jobs)) == (12, 12, 3)
    jobs = Counter(task.job for task in world.manager.state.table)
    assert sorted(jobs.values()) == [1, 1, 10]


def test_a_short_job_is_no_whole_one():
    world = Scenario(tasks(1, seconds=1000))
    world.sizes["cpu"] = Size(1, walltime=200)
    world.run_until(lambda: len(world.times_of(Submit)) == 3)
    world.sizes["cpu"] = Size(1, walltime=3600)
    world.play()
    assert "reached its walltime (the scheduler gave it only 3m20s)" in world.reasons


@pytest.mark.parametrize("known_by", ["the queue", "silence"])
def test_failures_in_a_job_that_has_lost_a_node_cost_nothing(known_by):
    planned = tasks(6, seconds=30, whole_job=True)
    world = Scenario(planned, Size(1, nodes=2, walltime=3600))
    world.run_until(lambda: world.starts)
    [job] = world.jobs.values()
    if known_by == "silence":
        job.runners[1].is_alive = False
    else:
        job.hosts = job.hosts[:1]
    world.fail_tasks.add(job.hosts[0])
    world.run_until(lambda: job.end)
    world.fail_tasks.clear()
    world.play()
    assert world.count(Status.DONE) == 6
    attempts = [each for task in world.tasks for each in world.state.table[task].past_attempts]
    assert {each.verdict for each in attempts} == {Verdict.INTERRUPTED}
    assert world.reasons[0] == "lost a node"


def test_a_failure_in_a_job_with_all_its_nodes_is_retried_in_that_job():
    planned = tasks(1, kind="raises", whole_job=True, max_retries=1)
    world = Scenario(planned, Size(1, nodes=2, walltime=3600))
    world.run_to_end()
    assert (world.count(Status.FAILED), len(world.starts), len(world.jobs)) == (1, 2, 1)
