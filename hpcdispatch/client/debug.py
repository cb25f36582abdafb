"""Running one stored task in this terminal. Nothing is written to the run."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.location import Location
from hpcdispatch.client.moves import Move
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.stored_environment import (
    check_stored,
    differences,
    stand_in_for,
    stored_environment,
)
from hpcdispatch.client.views.console import say
from hpcdispatch.engines.messages import DebugRequest, Work
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.records import Submission
from hpcdispatch.journal.task import DONE, Status, Task, Tasks
from hpcdispatch.processes import START_FOLDER, our_module
from hpcdispatch.tasks.variables import (
    SEARCH_PATHS,
    THREAD_SETTINGS,
    Environment,
    describes_job,
    describes_terminal,
)

_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_ONE_RANK |= {"MASTER_ADDR": "localhost", "MASTER_PORT": "0"}


def debug(location: Location, selection: Selection) -> int:
    """Returns 0 if the task has succeeded."""
    if location.is_remote:
        from hpcdispatch.client.remote.debug import debug_remotely

        status = debug_remotely(location, selection)
    else:
        with (
            debugger_command(location, selection) as (argv, popen),
            subprocess.Popen(argv, **popen) as child,
        ):
            while child.returncode is None:
                with suppress(KeyboardInterrupt):  # That is for the task, or for its debugger.
                    child.wait()
        status = child.returncode
    return status if status >= 0 else 128 - status


@contextmanager
def debugger_command(
    location: Location, selection: Selection
) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """The command line that runs the task, and keywords for `Popen`."""
    location.check_private()
    connection = location.connect(with_unaccepted=True)
    task, state = _choose(connection, selection), connection.state
    submission = state.submissions[task.submission]
    check_stored(connection, submission)
    submission = Move(location, state.current_pools).submission(submission)
    needed = state.table.with_keys(task.details.needs if task.details else ())
    if lacking := [each for each in needed if each.number < 0 or not each.has_result]:
        raise UsageError(
            f"The task needs the result of task {lacking[0].key.hex()[:10]}, which has none. "
            "Debug that one, or wait for it."
        )
    say(f"Running task {task.key.hex()[:10]} of {submission.name} here. Nothing is stored.")
    environment = _environment(connection, submission, task)
    values = [each.value or b"" for each in needed]
    attempt = (task.last_attempt and task.last_attempt.attempt) or task.next_attempt
    work = Work(attempt, submission.id, task.arguments, task.details, values)
    request = DebugRequest(
        str(location.directory.path),
        submission,
        work,
        list(map(os.fsencode, environment.argv)),
        goes_on=task.status is not DONE,
    )
    with tempfile.NamedTemporaryFile() as file:
        file.write(msgspec.msgpack.encode(request))
        file.flush()
        variables = _variables(connection, submission, environment)
        popen = {"cwd": START_FOLDER, "env": variables, "umask": environment.umask}
        yield our_module("runner.debug", file.name), popen


def _choose(connection: Connection, selection: Selection) -> Task:
    """Of several, the first that has failed."""
    tasks = selection.tasks(connection)
    if len(tasks) != 1 and (failed := tasks.with_status(Status.FAILED)):
        return next((task for task in failed if task.job), failed[0])
    if not selection and len(tasks) != 1:
        raise UsageError("No task has failed. Choose one with --task.")
    return selection.one(connection)


def _environment(connection: Connection, submission: Submission, task: Task) -> Environment:
    if environment := stored_environment(connection, submission.code):
        return environment
    differing = differences(connection, submission, Tasks.of(task.table, [task]))
    remark = f", which differ in {', '.join(differing)}" if differing else ""
    say(f"Its variables are no longer stored, so it gets yours{remark}.")
    return stand_in_for(connection, submission.code)


def _variables(
    connection: Connection, submission: Submission, environment: Environment
) -> dict[str, str]:
    options, pools = submission.options, connection.state.current_pools[:1]
    if any(pool.options.get("setup") for pool in pools):
        say("The jobs' `setup` is not run here. If the task needs it, run it in this shell first.")
    variables = {k: v for k, v in os.environ.items() if describes_job(k) or describes_terminal(k)}
    variables |= environment.variables
    for name in SEARCH_PATHS & os.environ.keys():  # They stand in for what `setup` adds.
        stored = variables.get(name, "").split(":")
        added = [folder for folder in os.environ[name].split(":") if folder not in stored]
        variables[name] = ":".join(filter(None, [*stored, *added]))
    for pool in pools:
        variables |= pool.options.get("env", {})
    if not options.get("whole_job"):
        threads = dict.fromkeys(THREAD_SETTINGS, str(cores := options.get("cores", 1)))
        variables = variables | threads if cores > 1 else threads | variables
    if ranks := options.get("ranks"):
        say(f"It runs as one rank, and not as {ranks}.")
        variables |= _ONE_RANK
    return {**variables, **options.get("env", {}), "PWD": submission.code.directory}
