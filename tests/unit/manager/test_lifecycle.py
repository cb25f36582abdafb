"""A job's phases."""

import math
import re

import pytest

from hpcdispatch.journal.records import Job, JobEnd, JobFiles, JobState
from hpcdispatch.manager.core.jobs.lifecycle import TRANSITIONS, Phase, TrackedJob
from hpcdispatch.schedulers.queue import FORGOTTEN, Report

from helpers import TESTS


@pytest.fixture
def job():
    job = TrackedJob(Job("name", "pool"), {}, now=0, write=lambda record: None)
    job.confirm("42", now=0)
    return job


def after(job, report, now=1):
    job.observe_report(report, polled_at=now, now=now)
    return job.phase


def test_a_job_follows_the_queue_through_a_hold_and_a_suspension(job):
    assert job.phase is Phase.PENDING
    assert after(job, Report(JobState.PENDING, is_stuck=True)) is Phase.HELD
    assert after(job, Report(JobState.PENDING)) is Phase.PENDING
    assert after(job, Report(JobState.RUNNING)) is Phase.RUNNING
    assert after(job, Report(JobState.RUNNING, is_suspended=True)) is Phase.RUNNING
    assert job.is_suspended
    assert after(job, Report(JobState.RUNNING)) is Phase.RUNNING
    assert not job.is_suspended
    assert after(job, Report(JobState.ENDED, "TIMEOUT", JobEnd.WALLTIME)) is Phase.ENDED
    job.settle("reached its walltime", time_of_day=2)
    assert job.phase is Phase.GONE


def test_a_job_that_has_exited_is_gone_only_once_the_queue_agrees(job):
    job.observe_folder(JobFiles(exit_status=0), now=1)
    assert job.phase is Phase.ENDED
    job.settle("done", time_of_day=2)
    assert after(job, Report(JobState.RUNNING)) is Phase.SETTLED
    assert after(job, FORGOTTEN) is Phase.GONE


def test_a_new_job_that_the_queue_does_not_list_is_not_dead_yet(job):
    assert after(job, FORGOTTEN, now=1) is Phase.PENDING
    assert after(job, FORGOTTEN, now=60) is Phase.ENDED


def test_a_move_that_is_not_in_the_table_is_refused(job):
    with pytest.raises(RuntimeError, match="Job 42 cannot go from PENDING to SETTLED"):
        job.settle("too early", time_of_day=1)
    job.end("died", now=1)
    with pytest.raises(RuntimeError, match="from ENDED to DRAINING"):
        job.drain(now=math.inf)


def test_every_phase_leads_to_the_last_and_is_in_the_diagram():
    leading = {Phase.GONE}
    for _ in Phase:
        leading |= {phase for phase, targets in TRANSITIONS.items() if targets & leading}
    assert leading == set(Phase)
    page = (TESTS.parent / "docs/internals/development.md").read_text()
    diagram = page.partition("## A job's phases")[2].split("```")[1]
    assert set(re.findall("[A-Z]{4,}", diagram)) == {phase.name for phase in Phase}
