"""The manager's policies under seeded schedules of faults. scripts/simulate.py has the checks."""

import pytest

from hpcdispatch.engines.messages import Reply
from hpcdispatch.journal.records import Hello
from hpcdispatch.resources import Size

from simulate import Manager, Task, World, busy_share, key_of, simulate


@pytest.mark.parametrize("first_seed", range(0, 2000, 500))
def test_the_promise_holds(first_seed):
    simulate(range(first_seed, first_seed + 500))


def test_jobs_are_not_left_behind_after_a_stall_or_for_tasks_settled_elsewhere():
    simulate([2290, 4833])


def test_tasks_of_mixed_sizes_keep_the_cores_busy():
    assert busy_share(seed=0) >= 0.9


def widths_given(waiting, *, free, spare):
    """The cores of each task that a node of four is given, with so many of them free."""
    size = Size(4, walltime=3600)

    class OneNode(World):
        def plan(self):
            self.sizes, self.max_jobs = {"cpu": size}, 1
            return [Task("good", 1, options) for options in waiting]

    manager = Manager(world := OneNode(seed=0))
    manager.jobs.step(now := world.now)
    node = manager.tasks.node(*manager.state.jobs, "0", now)
    manager.tasks.observe(node, [Hello(world.process, "1", size)], now)

    def given_after_a_reply():
        reply = Reply(b"", Size(free).room(), spare, None, True, ("", 1))
        manager.tasks.observe_reply(node, reply, now)
        manager.jobs.step(now)
        return [world.task(work.attempt.key).demand.cores for work in node.outbox]

    given = given_after_a_reply()
    assert given_after_a_reply() == given, "a reply sent before the tasks came brought it more"
    return given


@pytest.mark.parametrize(
    ("cores", "spare", "given"), [(4, 0, 1), (2, 0, 2), (3, 0, 1), (4, 2, 3), (1, 2, 6)]
)
def test_a_node_is_given_what_fits_and_only_so_many_more_as_it_asks_for(cores, spare, given):
    assert widths_given([{"cores": cores}] * 10, free=4, spare=spare) == [cores] * given


@pytest.mark.parametrize(
    ("waiting", "spare", "given"),
    [
        ([{"cores": 4}, {}], 2, []),
        ([{"cores": 2, "priority": 1}] * 5 + [{}], 0, [2]),
        ([{"cores": 2, "priority": 1}] * 5 + [{}], 2, [2] * 3),
        ([{"priority": 1}] * 9 + [{"cores": 4}], 2, [1] * 5),
        ([{"cores": 2}] * 3 + [{}] * 2 + [{"priority": -1}], 0, [2, 1]),
        ([{"cores": 2}] * 3 + [{"priority": -1}], 0, [2]),
    ],
)
def test_a_kept_node_is_closed_only_to_tasks_that_must_give_way(waiting, spare, given):
    assert widths_given(waiting, free=3, spare=spare) == given


@pytest.mark.parametrize("busy_nodes", [0, 1])
def test_narrow_tasks_do_not_take_the_cores_that_more_urgent_wide_ones_wait_for(busy_nodes):
    widths = []

    class Urgent(World):
        def plan(self):
            size = Size(4, nodes=1 + busy_nodes, walltime=9000)
            self.sizes, self.max_jobs, self.mishaps_left = {"cpu": size}, 1, 0
            wide = Task("good", 200, {"cores": 2, "priority": 1}, needs=[key_of(0)])
            narrow = [Task("good", 10 + 30 * i) for i in range(12)]
            return narrow[:4] + [Task("good", 5000)] * 4 * busy_nodes + narrow[4:] + [wide] * 4

        def note_start(self, key):
            widths.append(self.task(key).demand.cores)

    Urgent(seed=0).play()
    assert widths == [1] * 4 * (1 + busy_nodes) + [2] * 4 + [1] * 8


def test_the_breaker_stops_a_run_whose_every_task_takes_its_job_down():
    class Doomed(World):
        def plan(self):
            self.sizes, self.max_jobs, self.mishaps_left = {"cpu": Size(128, walltime=3600)}, 2, 0
            return [Task("deadly", 1) for _ in range(1000)]

        def watch(self, manager):
            if manager.state.stopped:
                raise RuntimeError(manager.state.stopped.message)

    world = Doomed(seed=0)
    with pytest.raises(RuntimeError, match="its jobs end without progress"):
        world.play()
    assert len(world.jobs) < 150
