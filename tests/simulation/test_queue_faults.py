"""What the manager makes of a queue that fails, limits, forgets or does not start its jobs."""

import re

import pytest

from hpcdispatch.journal.records import Cause, JobEnd, JobState
from hpcdispatch.journal.task import Status
from hpcdispatch.manager.core.messages import Cancel, Find, Poll, Submit
from hpcdispatch.resources import Size
from hpcdispatch.schedulers.queue import (
    FORGOTTEN,
    LimitError,
    QueueError,
    RefusedError,
    Report,
    Submitted,
)

from scenario import Scenario, tasks
from simulate import Manager


def test_failed_polls_change_nothing():
    world = Scenario(tasks(1), held=[0])
    world.script[Poll] = lambda _: QueueError("Socket timed out")
    world.run_until(lambda: len(world.times_of(Poll)) == 100)
    assert (len(world.times_of(Submit)), world.times_of(Cancel)) == (1, [])
    assert world.notices.count("Socket timed out") == 1


@pytest.mark.parametrize("error", [QueueError("timed out"), RefusedError("status 1")])
@pytest.mark.parametrize("held", [[], [0]])
def test_a_job_that_was_queued_in_spite_of_the_answer_is_adopted(error, held):
    world = Scenario(tasks(5), held=held)
    world.script[Submit] = lambda request: world.answer(request) and error
    world.run_until(lambda: world.times_of(Poll))
    [job] = world.jobs.values()
    job.starts_at = 0
    world.play()
    assert len(world.times_of(Submit)) == len(world.reasons) == 1


def test_a_limit_on_queued_jobs_is_lived_with():
    world = Scenario(tasks(20, seconds=100), max_jobs=10)
    full = QueueError("QOSMaxSubmitJobPerUserLimit")
    world.script[Submit] = lambda request: world.answer(request) if len(world.jobs) < 3 else full
    world.play()
    assert len(world.jobs) == 3 < len(world.times_of(Submit)) < 15
    assert world.notices.count("will be tried again") == 1


def test_a_refusal_stops_the_run_and_is_not_repeated():
    world = Scenario(tasks(5), max_jobs=5)
    world.script[Submit] = lambda _: RefusedError("Invalid account")
    assert "The job was refused. Invalid account" in world.run_to_end()
    assert len(world.times_of(Submit)) == 1


def refuse_after_the_first_job(world):
    refusal = RefusedError("Words that nobody has seen")
    world.script[Submit] = lambda request: refusal if world.jobs else world.answer(request)


def test_options_that_were_once_accepted_are_not_at_fault():
    world = Scenario(tasks(5, seconds=100), Size(1, walltime=200))
    refuse_after_the_first_job(world)
    world.run_until(lambda: world.now > 3 * 3600)
    assert not world.state.stopped
    assert world.notices.count("Words that nobody has seen") == 1
    assert len(world.times_of(Submit)) < 3 * 3600 / 200
    world.script.clear()
    world.play()
    assert not world.state.refusals


@pytest.mark.parametrize("is_queue_readable", [True, False])
def test_an_outage_stops_the_run_after_twelve_hours_however_many_managers_wait(is_queue_readable):
    world = Scenario(tasks(5, seconds=100), Size(1, walltime=200))
    refuse_after_the_first_job(world)
    if not is_queue_readable:
        world.run_until(lambda: world.jobs)
        world.script |= dict.fromkeys((Submit, Find), lambda _: QueueError("Words of a time-out"))
    for hours in range(1, 12):
        world.run_until(lambda h=hours: world.now > h * 3600)
        world.manager = Manager(world)
    assert not world.state.stopped
    assert re.search(r"has lasted for 12h\S*\. Words", world.run_to_end())


@pytest.mark.parametrize("held", [[], [1]], ids=["running", "pending"])
def test_under_a_limit_another_job_gives_its_place_to_the_successor(held):
    world = Scenario(tasks(50, seconds=100), max_jobs=10, held=held)

    def queued():
        return [world.state.jobs[name] for name, job in world.jobs.items() if not job.end]

    full = LimitError("QOSMaxSubmitJobPerUserLimit")
    world.script[Submit] = lambda request: world.answer(request) if len(queued()) < 2 else full
    world.run_until(lambda: world.count(Status.DONE))
    own = next(iter(world.jobs))
    world.manager = Manager(world, own_node=(own, "0"))
    world.run_until(lambda: world.now > 1500)
    assert [job.after for job in queued()] == [None, own]
    assert len(world.starts) == len(set(world.starts)), "a running task was cut off"


@pytest.mark.parametrize("seconds_in_queue", [0, 20])
def test_a_manager_outstays_its_runner_for_the_place_of_a_job_that_ends_with_it(seconds_in_queue):
    world = Scenario(tasks(4, seconds=3000), max_jobs=10)
    ended_at = {}

    def submit(request):
        """A job that has ended counts against the limit for a while."""
        for name in [name for name, job in world.jobs.items() if job.end]:
            ended_at.setdefault(name, world.now)
        gone = sum(world.now >= when + seconds_in_queue for when in ended_at.values())
        return world.answer(request) if len(world.jobs) - gone < 2 else LimitError("would exceed")

    world.script[Submit] = submit
    world.run_until(lambda: len(world.starts) == 2)
    own, other = world.jobs.values()
    world.manager = Manager(world, own_node=(own.name, "0"))
    world.run_until(lambda: world.now > 2000)
    own.runners[0].leave(Cause.WARNED, at_once=True)
    own.step = lambda: None  # Its script waits for the manager.
    other.terminate(JobEnd.OTHER)
    world.run_until(lambda: world.manager.is_over)
    assert [job.after for job in world.state.jobs.values() if job.id] == [None, None, own.name]


@pytest.mark.parametrize("polls", range(2, 8))
def test_a_place_that_a_poll_shows_to_be_free_goes_to_the_successor(polls):
    """That poll comes during a backoff, or between a refusal and its look-up."""
    world = Scenario(tasks(4, seconds=3000), max_jobs=2)
    world.run_until(lambda: len(world.starts) == 2)
    own, other = world.jobs.values()

    def poll(request):
        if len(world.times_of(Poll)) == polls:
            own.runners[0].leave(Cause.WARNED, at_once=True)
            own.step = lambda: None  # Its script waits for the manager.
        elif len(world.times_of(Poll)) == polls + 1:
            other.kill(JobEnd.OTHER)
        return world.answer(request)

    full = LimitError("would exceed")
    world.script |= {Submit: lambda each: world.answer(each) if other.end else full, Poll: poll}
    world.manager = Manager(world, own_node=(own.name, "0"))
    world.run_until(lambda: world.manager.is_over)
    assert [job.after for job in world.state.jobs.values() if job.id] == [None, None, own.name]


def test_no_job_is_given_up_for_a_successor_during_an_outage():
    world = Scenario(tasks(50, seconds=100), max_jobs=2, held=[1])
    world.run_until(lambda: len(world.jobs) == 2)
    world.script[Submit] = lambda _: RefusedError("Required partition not available")
    world.manager = Manager(world, own_node=(next(iter(world.jobs)), "0"))
    world.run_until(lambda: world.now > 3000)
    assert (world.times_of(Cancel), world.state.stopped) == ([], None)


def test_a_job_that_the_scheduler_forgot_is_replaced():
    world = Scenario(tasks(1))
    world.script |= {Submit: lambda _: Submitted("987654"), Poll: lambda _: {"987654": FORGOTTEN}}
    world.run_until(lambda: world.reasons and "no longer known" in world.reasons[0])
    world.script.clear()
    world.play()
    assert len(world.reasons) == 2


def test_running_jobs_take_all_the_work_from_one_that_never_starts():
    world = Scenario(tasks(100), max_jobs=3, held=[0])
    world.play()
    assert [bool(job.runners) for job in world.jobs.values()] == [False, True, True]


def test_pending_jobs_count_as_coming():
    world = Scenario(tasks(3), Size(2, walltime=3600), max_jobs=10, held=[0, 1])
    world.run_until(lambda: len(world.times_of(Poll)) == 100)
    assert (len(world.jobs), world.times_of(Cancel)) == (2, [])
    next(iter(world.jobs.values())).starts_at = 0
    world.play()
    assert len(world.jobs) == 2


def test_a_job_that_can_never_start_is_explained_once_and_not_repeated():
    world = Scenario(tasks(1), max_jobs=10, held=[0])
    world.script[Poll] = lambda _: {"0": Report(JobState.PENDING, "JobHeldUser", is_stuck=True)}
    world.run_until(lambda: len(world.times_of(Poll)) == 100)
    assert world.notices.count("will not start by itself: JobHeldUser") == len(world.jobs) == 1


def test_jobs_that_survive_a_cancel_are_named():
    world = Scenario(tasks(20), max_jobs=2, held=[0])
    world.script[Cancel] = lambda _: None
    world.run_to_end()
    assert world.notices.endswith("cancel them by hand: 0")
    assert len(world.times_of(Cancel)) > 1
