"""Jobs that fail stop the run, and jobs that work never do."""

from itertools import pairwise

from hpcdispatch.journal.records import JobEnd
from hpcdispatch.manager.core.messages import Submit
from hpcdispatch.resources import Size

from scenario import Scenario, tasks


def with_failing_setup(world):
    def submit(request):
        job_id = world.answer(request)
        job = world.jobs[request.job.name]
        job.end, job.exit_status = JobEnd.OTHER, 127
        return job_id

    world.script[Submit] = submit
    return world


def test_a_failing_setup_stops_the_run_within_six_jobs_and_a_fixed_one_resumes():
    world = with_failing_setup(Scenario(tasks(10), max_jobs=2))
    reason = world.run_to_end()
    assert "its jobs end without progress" in reason
    assert f"the log of {[*world.jobs][-1]}" in reason
    assert 4 <= len(world.jobs) <= 6
    world.script.clear()
    world.resume()
    assert world.run_to_end() is None
    assert len(world.accepted) == 10


def test_probes_go_one_at_a_time_and_ever_later():
    world = with_failing_setup(Scenario(tasks(100), max_jobs=10))
    world.config.settings["max_failed_jobs"] = 7
    world.run_to_end()
    gaps = [later - earlier for earlier, later in pairwise(world.times_of(Submit)[-6:])]
    assert gaps == sorted(set(gaps))
    assert gaps[-1] >= 300


def test_a_run_of_fifteen_jobs_in_a_row_never_trips_the_breaker():
    world = Scenario(tasks(15, seconds=180), Size(1, walltime=200))
    world.config.settings["max_failed_jobs"] = 0
    assert world.run_to_end() is None
    assert len(world.jobs) == len(world.starts) == len(world.accepted) == 15


def test_the_breaker_stops_a_run_whose_every_task_takes_its_job_down():
    world = Scenario(
        tasks(1000, kind="deadly", max_failures="never"), Size(128, walltime=3600), max_jobs=2
    )
    assert "its jobs end without progress" in world.run_to_end()
    assert len(world.jobs) < 150


def test_a_task_too_long_for_two_jobs_fails_alone():
    world = Scenario(tasks(1, seconds=1e9, kind="endless") + tasks(1), Size(1, walltime=200))
    world.play()
    [endless, good] = world.tasks
    assert (world.starts.count(endless), world.starts.count(good)) == (2, 1)
    assert "longer --walltime" in world.accepted[endless].error
