"""How `submit` and `resume` end: they wait for their tasks, and print a summary."""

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


def follow(client: Client, tasks: Tasks, *, detach: bool) -> NoReturn:
    if detach:
        with suppress(DispatchError):
            client.detach()
            if client.watcher.awaited:
                sys.exit(0)
    client.finish()
    if client.watcher.failure:
        raise client.watcher.failure
    counts = Counter(task.status for task in tasks)
    run = client.connection
    if earlier := _earlier_failures(client, tasks):
        say(
            f"The run also has {count_of(earlier, 'failed task')} of this name from before. If "
            f"these take their place, give those up with `hpcdispatch cancel {run} --failed`, or "
            "`resume` would run them again."
        )
    if counts[Status.DONE] == len(tasks):
        say(f"{count_of(len(tasks), 'task')} done. See them with `hpcdispatch results {run}`.")
        sys.exit(0)
    say(", ".join(f"{count:,} {status.value}" for status, count in counts.items()) + ".")
    if failed := next((task.outcome for task in tasks if task.status is Status.FAILED), None):
        say(f"The first failure: {failed.error}")
        say(f"See them all with `hpcdispatch logs {run} --failed`. The same command retries them.")
        if failed.verdict is Verdict.DEPENDENCY_FAILED:
            say(
                "First submit again what they need or, if that is no longer wanted, give it up "
                f"with `hpcdispatch cancel {run} --failed`."
            )
    sys.exit(1)


def _earlier_failures(client: Client, tasks: Tasks) -> int:
    """How many other tasks of these names have failed, such as rows that were fixed since."""
    state = client.state
    names = {state.submissions[id_].name for id_ in tasks.submissions()}
    named = (id_ for id_, each in state.submissions.items() if each.name in names)
    own = len(tasks.with_status(Status.FAILED))
    return sum(state.table.counts[id_, Status.FAILED] for id_ in named) - own
