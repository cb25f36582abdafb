"""A task that is killed for memory gets more room, and the waiting ones of its name learn."""

from hpcdispatch.journal.records import JobEnd, Verdict
from hpcdispatch.journal.task import Status
from hpcdispatch.resources import Size

from scenario import Scenario, tasks
from simulate import Manager

NODE = Size(8, memory=8000, walltime=100_000)


def most_at_once(world, until):
    most = 0
    while not until():
        world.tick()
        runners = (each for job in world.jobs.values() for each in job.runners if each.is_alive)
        most = max(most, sum(len(runner.running) for runner in runners))
    return most


def test_waiting_tasks_learn_and_no_retry_is_charged():
    world = Scenario(tasks(100, of={"memory": 3000}), NODE)
    world.run_until(lambda: world.count(Status.DONE))
    world.manager = Manager(world)
    assert most_at_once(world, lambda: world.manager.is_over) == 2
    assert world.count(Status.DONE) == 100
    assert len(world.starts) <= 100 + 8 + 4 + 4
    assert "killed for memory" in world.notices


def test_the_room_doubles_up_to_a_whole_node_and_then_it_fails():
    world = Scenario(tasks(1, of={"memory": 9000}), NODE)
    world.run_to_end()
    [task] = world.state.table
    assert [attempt.next_scale for attempt in task.past_attempts] == [2, 4, 8]
    assert task.outcome.verdict is Verdict.CRASHED


def test_memory_that_was_asked_for_doubles_too():
    world = Scenario(tasks(20, memory=3000, of={"memory": 7000}), NODE)
    world.run_to_end()
    assert (world.count(Status.DONE), world.state.scales) == (20, {"f": 4})


def test_other_names_learn_nothing():
    world = Scenario(tasks(4, of={"memory": 7000}) + tasks(40, of={"name": "g"}), NODE)
    world.run_to_end()
    assert world.state.scales == {"f": 8}


def test_one_large_task_does_not_slow_the_rest_for_long():
    world = Scenario(tasks(1, of={"memory": 7000}) + tasks(400, of={"memory": 100}), NODE)
    world.run_until(lambda: world.count(Status.DONE) > 200)
    assert most_at_once(world, lambda: world.manager.is_over) == 8


def test_a_job_that_is_ended_for_its_memory_teaches_the_same():
    world = Scenario(tasks(40, 600), NODE)
    world.run_until(lambda: len(world.starts) == 8)
    [job] = world.jobs.values()
    job.kill(JobEnd.MEMORY)
    world.run_until(lambda: len(world.jobs) > 1)
    assert most_at_once(world, lambda: world.count(Status.DONE)) == 4
