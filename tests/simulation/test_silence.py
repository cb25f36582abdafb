"""Nodes that are cut off, and clients that were killed on another host."""

from hpcdispatch.journal import records as r
from hpcdispatch.journal.task import Status
from hpcdispatch.resources import Size

from scenario import Scenario, tasks
from simulate import Manager


def test_a_node_that_is_cut_off_is_named_and_waited_for_though_its_journal_shows_late():
    world = Scenario(tasks(8, 400), Size(2, walltime=100_000))
    world.latency = world.config.settings["file_latency"] = 90
    world.run_until(lambda: world.starts)
    [job] = world.jobs.values()
    began = world.now
    job.runners[0].cut_until = began + 800
    world.run_until(lambda: "n1 does not answer over the network" in world.notices)
    assert world.now - began <= 60
    assert "n1 does not answer" in world.state.jobs[job.name].trouble
    assert world.run_to_end() is None
    assert (len(world.jobs), len(world.starts), world.count(Status.DONE)) == (1, 8, 8)
    assert world.notices.count("does not answer") <= 2
    assert "n1 answers again" in world.notices


def with_open_client(world, number):
    world.manager.state.apply_client(number, r.Opened(world.process))


def test_a_client_that_never_closes_keeps_jobs_for_one_idle_timeout_and_no_later_ones():
    world = Scenario(tasks(1, 1000))
    with_open_client(world, 2)
    world.run_until(lambda: world.now > 1250)
    assert world.state.may_get_work
    world.run_to_end()
    assert world.now < 2100
    world.manager = Manager(world)
    assert not world.state.may_get_work


def test_an_idle_client_counts_again_once_it_writes():
    world = Scenario(tasks(1, 1000))
    with_open_client(world, 2)
    world.run_until(lambda: not world.state.may_get_work)
    world.manager.state.apply_client(2, r.InputProgress("f", finished=False))
    assert world.state.may_get_work
