"""Cancelling, pausing and waiting for the tasks that a run already has."""

import time
from concurrent import futures

from hpcdispatch.client.client import Client
from hpcdispatch.client.local_connection import LocalConnection
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.views.console import say
from hpcdispatch.client.watcher import SHUTDOWN_TIMEOUT
from hpcdispatch.errors import DispatchError, UsageError
from hpcdispatch.journal.records import Closed, Stopped, Withdrawn
from hpcdispatch.journal.task import OPEN, Status, Tasks
from hpcdispatch.units import count_of

_MANAGER_TIMEOUT = 10
#: Tasks have `warn_before` to save, which may be long.
_PAUSE_TIMEOUT = 1800
#: A change to more tasks is worth a snapshot.
_MANY = 20_000


def cancel(client: Client, selection: Selection) -> int:
    """Withdraw unfinished tasks and, if that leaves none, the jobs. Returns how many tasks."""
    if selection.is_narrow:
        return _give_up(client, selection)
    with client.connection.lock:
        state = client.connection.refresh()
        # A manager would cancel the children too, but a paused run has none.
        tasks = state.table.with_descendants(state.table.named(selection.name, OPEN), OPEN)
        jobs, everything = state.live_jobs(), len(tasks) == state.table.totals[Status.OPEN]
        if tasks or (everything and jobs) or state.serves_cluster:
            _withdraw(client, tasks, state.submitted, everything)
    if everything:
        client.connection.manager.mark_cancelled(jobs)
        if not client.watcher.wait_for_shutdown(_MANAGER_TIMEOUT):
            if client.connection.manager.silence > 0.9 * _MANAGER_TIMEOUT:
                client.connection.manager.cancel_jobs()
            else:
                client.watcher.wait_for_shutdown()
    return len(tasks)


def cancel_and_leave(client: Client, selection: Selection) -> int:
    """As `cancel`, for a client that adds no tasks, and so need not have jobs kept for it."""
    count = cancel(client, selection)
    client.connection.close()
    if selection.is_narrow and count:
        client.watcher.wait_for_shutdown()
    return count


def _give_up(client: Client, selection: Selection) -> int:
    """Withdraw chosen tasks, failed ones too. They stay so unless they are chosen or submitted."""
    with client.connection.lock:
        client.connection.refresh()
        tasks = selection.tasks(client.connection).with_status(Status.OPEN, Status.FAILED)
        _withdraw(client, tasks := tasks.table.with_descendants(tasks, OPEN), submissions=0)
    return len(tasks)


def cancel_waiting(client: Client) -> None:
    """Withdraw the awaited tasks that have not started."""
    with client.connection.lock:
        state = client.connection.refresh()
        awaited = client.watcher.awaited_tasks().with_status(Status.OPEN)
        waiting = (task for task in awaited if task.key not in state.table.running)
        _withdraw(client, Tasks.of(state.table, waiting), state.submitted)
    client.watcher.catch_up()


def _withdraw(client: Client, tasks: Tasks, submissions: int, everything: bool = False) -> None:
    """The last go first, so that none fails because one that it needs was cancelled before it."""
    for chunk in tasks[::-1].chunks():
        groups = ((group.keys(), group[0].round_to_run) for group in chunk[::-1].groups())
        rounds = [(key, round_) for keys, round_ in groups for key in keys]
        client.connection.append(Withdrawn(rounds, submissions))
    if everything:
        client.connection.append(Withdrawn([], submissions, everything))
    client.connection.sync()
    if len(tasks) > _MANY:
        client.connection.call(LocalConnection.save_snapshot)


def pause(client: Client) -> bool:
    """Have running tasks save, and wait for the jobs to go. False if there was nothing to pause."""
    connection = client.connection
    with connection.lock:
        state = connection.refresh()
        if state.scaled:
            raise UsageError(f"{connection} is a Cluster's folder. Scale that to no jobs instead.")
        if is_active := state.has_work or state.may_get_work:
            error = DispatchError("The run is paused. To continue, run `hpcdispatch resume`.")
            connection.append(Stopped.by(error, state.config_count, is_pause=True), Closed())
            connection.sync()
        if running := len(state.table.running):
            say(f"Waiting for {count_of(running, 'running task')} to save or end.")
    if not client.watcher.wait_for_shutdown(_PAUSE_TIMEOUT):
        raise DispatchError(
            f"The run is paused, but still has jobs. See `hpcdispatch status {connection}`."
        )
    if is_active and not state.is_paused:
        raise DispatchError("The run was resumed while it was being paused, so it continues.")
    return state.is_paused


def wait(client: Client, selection: Selection, seconds: float | None) -> Tasks:
    """Wait until the chosen tasks have settled, later ones of their name too. Returns them."""
    connection, watcher = client.connection, client.watcher
    deadline = None if seconds is None else time.monotonic() + seconds
    with connection.lock:
        tasks = selection.tasks(connection)
    while tasks.with_status(Status.OPEN):
        with connection.lock:
            connection.append(Closed())  # So that a stand-in manager stays.
            watcher.follow(tasks)
        left = None if deadline is None else deadline - time.monotonic()
        if not watcher.wait_until(lambda: not (watcher.awaited or watcher.failure), left):
            raise futures.TimeoutError
        with connection.lock:
            connection.refresh()
            tasks = tasks if selection.is_narrow else selection.tasks(connection)
    left = SHUTDOWN_TIMEOUT if deadline is None else deadline - time.monotonic()
    watcher.wait_for_shutdown(min(left, SHUTDOWN_TIMEOUT))
    return tasks
