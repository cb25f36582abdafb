"""A host on which tasks or jobs fail is found and avoided, and a sound one never is."""

import random

import pytest

from hpcdispatch.journal.records import Cause, HostState, JobState, Verdict
from hpcdispatch.journal.task import Status
from hpcdispatch.manager.core.messages import Poll
from hpcdispatch.resources import Size
from hpcdispatch.schedulers.queue import Report

from scenario import Scenario, tasks
from simulate import BAD_DISK, Manager

NODE = Size(8, walltime=100_000)


def with_bad_hosts(planned, *bad, max_jobs=4, size=NODE, **options):
    world = Scenario(planned, size, max_jobs, **options)
    world.fail_tasks = set(bad)
    return world


def excluded(world):
    return {
        name for name, host in world.state.bad_hosts.items() if host.state is HostState.EXCLUDED
    }


def ever_excluded(world):
    return {r.name for r in world.manager_journal if getattr(r, "state", 0) is HostState.EXCLUDED}


@pytest.mark.parametrize("bad", [{"n1"}, {"n2", "n3"}])
@pytest.mark.parametrize(
    "size", [NODE, Size(1, walltime=100_000), Size(2, nodes=2, walltime=100_000)]
)
@pytest.mark.parametrize("seconds", [1, 600])
def test_no_task_fails_for_a_bad_host_even_without_retries(bad, size, seconds):
    world = with_bad_hosts(tasks(200, seconds), *bad, size=size)
    assert world.run_to_end() is None
    assert world.count(Status.DONE) == 200
    assert excluded(world) == bad
    assert all(f"{host} is excluded" in world.notices for host in bad)
    assert {task.host for task in world.state.table}.isdisjoint(bad)
    assert len(world.starts) < 260


def test_a_first_failure_waits_for_slots_that_are_slow_to_start():
    world = with_bad_hosts([*tasks(1, 100), *tasks(99, 100, of={"seconds_if_bad": 40})], "n1")
    assert world.run_to_end() is None
    assert (world.count(Status.DONE), excluded(world)) == (100, {"n1"})


@pytest.mark.parametrize(("before", "corner"), [(0, 8), (100, 8), (0, 150), (100, 150)])
@pytest.mark.parametrize("cores", [1, 8])
def test_a_corner_that_fails_does_not_wait_for_a_job_that_is_stuck_in_the_queue(
    before, corner, cores
):
    failing = tasks(corner, 100, "raises", of={"error": "CommandError: exit code 1"})
    planned, size = [*tasks(before, 100), *failing, *tasks(200, 100)], Size(cores, walltime=100_000)
    world = with_bad_hosts(planned, max_jobs=2, size=size, held=range(1, 99))
    assert world.run_to_end() is None
    assert (world.count(Status.DONE), world.count(Status.FAILED)) == (before + 200, corner)
    assert len(world.starts) < len(planned) + 100


def test_later_jobs_stay_off_it_and_a_new_manager_knows():
    world = with_bad_hosts(tasks(300, 100), "n1", size=Size(4, walltime=400))
    world.run_until(lambda: excluded(world))
    world.manager, earlier = Manager(world), len(world.jobs)
    assert world.run_to_end() is None
    later = [host for job in [*world.jobs.values()][earlier:] for host in job.hosts]
    assert len(later) > 4
    assert "n1" not in later


def test_the_first_job_may_be_the_bad_one_while_the_others_wait():
    world = with_bad_hosts(tasks(200), "n1", held=range(1, 4))
    world.run_until(lambda: world.now > 1100)
    assert (world.count(Status.FAILED), len(world.starts)) == (0, 8 + 24)
    assert BAD_DISK in world.notices
    for job in world.jobs.values():
        job.starts_at = 0
    assert world.run_to_end() is None
    assert world.count(Status.DONE) == 200


@pytest.mark.parametrize("max_jobs", [1, 3])
def test_a_host_may_turn_up_bad_after_others_have_worked(max_jobs):
    world = with_bad_hosts(tasks(300, 100), max_jobs=max_jobs, size=Size(4, walltime=400))
    world.run_until(lambda: world.count(Status.DONE))
    world.hosts.insert(0, "new")
    world.fail_tasks.add("new")
    assert world.run_to_end() is None
    assert (world.count(Status.DONE), excluded(world)) == (300, {"new"})


def test_a_host_may_go_bad_while_it_works():
    world = with_bad_hosts(tasks(300, 100))
    world.run_until(lambda: world.count(Status.DONE) > 60)
    world.fail_tasks.add("n2")
    world.run_to_end()
    assert (world.count(Status.DONE), excluded(world)) == (300, {"n2"})


def test_where_the_scheduler_cannot_avoid_it_its_jobs_get_no_tasks():
    world = with_bad_hosts(tasks(200, 600), "n1")
    world.can_avoid = False
    assert world.run_to_end() is None
    assert world.count(Status.DONE) == 200
    assert len(world.starts) < 220
    assert "tasks fail on its host, n1" in world.reasons


@pytest.mark.parametrize("seed", range(5))
def test_tasks_that_fail_everywhere_are_at_fault_themselves(seed):
    planned = [*tasks(200), *tasks(100, kind="raises", of={"error": BAD_DISK})]
    if seed:
        random.Random(seed).shuffle(planned)
    world = with_bad_hosts(planned + tasks(100))
    assert world.run_to_end() is None
    assert (world.count(Status.DONE), world.count(Status.FAILED)) == (300, 100)
    assert ever_excluded(world) == set()
    assert len(world.starts) < 460


def test_a_bad_host_is_found_among_tasks_that_fail_by_themselves():
    planned = [*tasks(360, 30), *tasks(40, 30, kind="raises")]
    random.Random(0).shuffle(planned)
    world = with_bad_hosts(planned, "n2")
    world.run_to_end()
    assert (world.count(Status.DONE), excluded(world)) == (360, {"n2"})


def test_an_outage_of_all_hosts_excludes_none():
    world = with_bad_hosts(tasks(400, 30))
    world.max_retries = 5
    world.run_until(lambda: world.count(Status.DONE) > 50)
    world.fail_tasks, ends_at = set(world.hosts), world.now + 30
    world.run_until(lambda: world.now > ends_at)
    world.fail_tasks = set()
    world.run_to_end()
    assert ever_excluded(world) == set()


def test_a_lone_failure_is_not_run_again():
    world = with_bad_hosts([*tasks(1, kind="raises"), *tasks(40, 3000)])
    world.run_until(lambda: world.count(Status.FAILED))
    assert world.now < 1100
    world.run_to_end()
    assert len(world.starts) == 41


def test_a_retry_prefers_another_host():
    planned = [*tasks(7, 30), *tasks(2, 3000), *tasks(1, 100, kind="raises", max_retries=3)]
    world = with_bad_hosts(planned, max_jobs=2)
    world.run_to_end()
    *_, task = world.state.table
    hosts = [attempt.host for attempt in (*task.past_attempts, task.outcome)]
    assert hosts == ["n2", "n1", "n2", "n1"]


@pytest.mark.parametrize("bad", [{"n1"}, {"n1", "n2", "n3"}])
def test_jobs_that_fail_on_one_host_go_to_others(bad):
    world = with_bad_hosts(tasks(4), max_jobs=1)
    world.fail_jobs = bad
    assert world.run_to_end() is None
    assert (len(world.jobs), excluded(world)) == (len(bad) + 1, bad)


def test_jobs_that_fail_everywhere_stop_the_run_as_soon_as_ever():
    world = with_bad_hosts(tasks(4), max_jobs=1)
    world.hosts, world.fail_jobs = ["n1", "n2"], {"n1", "n2"}
    assert "its jobs end without progress" in world.run_to_end()
    assert (len(world.jobs), excluded(world)) == (4, set())


@pytest.mark.parametrize("queue", ["refuses", "cannot avoid", "lacks nodes"])
def test_no_run_excludes_its_way_to_a_standstill(queue):
    world = with_bad_hosts(tasks(300, 100), "n1", size=Size(4, walltime=400), max_jobs=2)
    world.run_until(lambda: excluded(world))
    world.fail_tasks, world.can_avoid = set(), queue != "cannot avoid"
    if queue == "lacks nodes":
        world.held = range(len(world.jobs), len(world.jobs) + 2)
        down = Report(JobState.PENDING, "ReqNodeNotAvail", lacks_nodes=True)
        world.script[Poll] = lambda poll: {
            id_: down if report.state is JobState.PENDING else report
            for id_, report in world.answer(poll).items()
        }
        world.run_until(lambda: len(world.jobs) == world.held.stop)
    world.hosts = ["n1"]
    assert world.run_to_end() is None
    assert world.count(Status.DONE) == 300
    assert "tasks go to n1 again" in world.notices


def test_attempts_on_a_suspect_host_cost_no_retry():
    world = with_bad_hosts([*tasks(8, kind="raises", max_retries=1), *tasks(100, 30)], "n1")
    world.run_to_end()
    for task in [*world.state.table][:8]:
        verdicts = [attempt.verdict for attempt in task.past_attempts]
        assert verdicts[0] is Verdict.HOST_SUSPECTED
        assert verdicts.count(Verdict.RAISED) == 1


def test_a_failure_that_is_held_is_let_go_when_a_job_fails_on_its_host():
    planned = [*tasks(1, 400, "raises", of={"error": BAD_DISK}), *tasks(5, 900)]
    world = with_bad_hosts(planned, max_jobs=2, size=Size(2, walltime=100_000), held=[1])
    world.run_until(lambda: world.now > 1450)
    first, second = world.jobs.values()
    first.runners[0].leave(Cause.WALLTIME, at_once=False)
    world.fail_jobs, second.allowed, second.starts_at = {"n1"}, ["n1"], world.now + 30
    world.run_until(lambda: world.count(Status.FAILED))
    assert world.run_to_end() is None
    assert world.count(Status.DONE) == 5
