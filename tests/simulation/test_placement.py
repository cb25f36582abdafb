"""Which tasks a node is given, and in what order."""

import pytest

from hpcdispatch.engines.messages import Reply
from hpcdispatch.journal.records import Hello
from hpcdispatch.manager.core import messages as m
from hpcdispatch.resources import Size

from scenario import Scenario, tasks
from simulate import Task, busy_share, key_of


def test_tasks_of_mixed_sizes_keep_the_cores_busy():
    assert busy_share(seed=0) >= 0.9


def widths_given(waiting, *, free, prefetch):
    """The cores of each task that a node of four is given, with so many of them free."""
    size = Size(4, walltime=3600)
    world = Scenario([Task("good", 1, options) for options in waiting], size)

    def step(*observations):
        return world.manager.core.step(observations, world.now, world.now).requests

    [submit] = step()
    node = submit.job.name, "0"
    step(m.NodeRecords(*node, [Hello(world.process, "1", size)]))
    reply = Reply(b"", Size(free).room(), prefetch, None, True, ("", 1))
    [exchange] = [each for each in step(m.NodeReply(*node, reply)) if type(each) is m.Exchange]
    assert m.Wake(*node) not in step(), "it was given more, without saying that it has room"
    return [world.task(work.attempt.key).demand.cores for work in exchange.work]


def test_a_reply_sent_before_the_tasks_came_brings_no_more():
    world = Scenario(tasks(10), size := Size(4, walltime=3600))
    # The configuration and one task are there at first, and the other tasks come later.
    later, world.client_journal[3:] = world.client_journal[3:], []
    world.resume()

    def given(*observations):
        requests = world.manager.core.step(observations, world.now, world.now).requests
        return [len(each.work) for each in requests if type(each) is m.Exchange]

    def reply(free):
        return m.NodeReply(*node, Reply(b"", Size(free).room(), 0, None, True, ("", 1)))

    given()
    node = *world.manager.core.jobs, "0"
    given(m.NodeRecords(*node, [Hello(world.process, "1", size)]))
    assert given(reply(free=4)) == [1]
    assert given(reply(free=3)) == [0]
    for record in later:
        world.manager.state.apply_client(1, record)
    assert given() == [], "three tasks now wait for the end of the exchange"
    assert given(reply(free=3)) == [3]


@pytest.mark.parametrize(
    ("cores", "prefetch", "given"), [(4, 0, 1), (2, 0, 2), (3, 0, 1), (4, 2, 3), (1, 2, 6)]
)
def test_a_node_is_given_what_fits_and_only_so_many_more_as_it_asks_for(cores, prefetch, given):
    assert widths_given([{"cores": cores}] * 10, free=4, prefetch=prefetch) == [cores] * given


@pytest.mark.parametrize(
    ("waiting", "prefetch", "given"),
    [
        ([{"cores": 4}, {}], 2, []),
        ([{"cores": 2, "priority": 1}] * 5 + [{}], 0, [2]),
        ([{"cores": 2, "priority": 1}] * 5 + [{}], 2, [2] * 3),
        ([{"priority": 1}] * 9 + [{"cores": 4}], 2, [1] * 5),
        ([{"cores": 2}] * 3 + [{}] * 2 + [{"priority": -1}], 0, [2, 1]),
        ([{"cores": 2}] * 3 + [{"priority": -1}], 0, [2]),
    ],
)
def test_a_reserved_node_is_closed_only_to_tasks_that_must_give_way(waiting, prefetch, given):
    assert widths_given(waiting, free=3, prefetch=prefetch) == given


@pytest.mark.parametrize("busy_nodes", [0, 1])
def test_narrow_tasks_do_not_take_the_cores_that_more_urgent_wide_ones_wait_for(busy_nodes):
    wide = Task("good", 200, {"cores": 2, "priority": 1}, needs=[key_of(0)])
    narrow = [Task("good", 10 + 30 * i) for i in range(12)]
    planned = narrow[:4] + tasks(4 * busy_nodes, seconds=5000) + narrow[4:] + [wide] * 4
    world = Scenario(planned, Size(4, nodes=1 + busy_nodes, walltime=9000))
    world.play()
    widths = [world.task(key).demand.cores for key in world.starts]
    assert widths == [1] * 4 * (1 + busy_nodes) + [2] * 4 + [1] * 8
