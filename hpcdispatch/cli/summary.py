"""How `submit`, `resume` and `wait` end: they wait for their tasks, and print a summary."""

import shlex
import sys
from collections import Counter
from contextlib import suppress
from typing import NoReturn

from hpcdispatch.client.client import Client
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.records import Verdict
from hpcdispatch.journal.task import Status, Tasks
from hpcdispatch.units import count_of


def follow(client: Client, tasks: Tasks, *, detach: bool, is_whole: bool = True) -> NoReturn:
    """Unless `is_whole`, the user has picked these from among the tasks of their names."""
    if detach:
        with suppress(DispatchError):
            client.detach()
            if client.watcher.awaited:
                sys.exit(0)
    client.finish()
    if client.watcher.failure:
        raise client.watcher.failure
    for name, earlier in _earlier_failures(client, tasks).items() if is_whole else ():
        say(
            f"The run also has {count_of(earlier, 'failed task')} of {name} from before, which "
            "`resume` would run again. If you have replaced them, cancel them: "
            f"`hpcdispatch cancel {client.connection} --failed --name {shlex.quote(name)}`."
        )
    conclude(client, tasks)


def conclude(client: Client, tasks: Tasks, *, retry: str = "The same command") -> NoReturn:
    counts = {status: count for status in Status if (count := len(tasks.with_status(status)))}
    run = client.connection
    if counts.get(Status.DONE, 0) == len(tasks):
        say(f"{count_of(len(tasks), 'task')} done. See them with `hpcdispatch results {run}`.")
        sys.exit(0)
    say(", ".join(f"{count:,} {status.value}" for status, count in counts.items()) + ".")
    if failed := next((task.outcome for task in tasks.with_status(Status.FAILED)), None):
        say(f"The first failure: {failed.error}")
        say(f"See why with `hpcdispatch logs {run} --failed`. {retry} retries them.")
        if failed.verdict is Verdict.DEPENDENCY_FAILED:
            say(
                "They need a task that has failed, so fix that one first. If it is no longer "
                f"wanted, cancel it: `hpcdispatch cancel {run} --failed`."
            )
    sys.exit(1)


def _earlier_failures(client: Client, tasks: Tasks) -> Counter[str]:
    """How many other tasks of each of these names have failed, such as rows that were fixed."""
    state, failed = client.state, Counter[str]()
    names = {state.submissions[id_].name for id_ in tasks.submissions()}
    for id_, each in state.submissions.items():
        failed[each.name] += state.table.counts[id_, Status.FAILED] * (each.name in names)
    for group in tasks.with_status(Status.FAILED).groups():
        failed[state.submissions[group[0].submission].name] -= len(group)
    return +failed
