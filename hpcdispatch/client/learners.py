"""run_learners: each `adaptive` learner is one task that goes on across jobs."""

import copy
import inspect
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent import futures
from datetime import datetime, timedelta
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from hpcdispatch.client.dispatcher import Dispatcher, calls_of
from hpcdispatch.client.extras import import_extra
from hpcdispatch.client.futures import TaskFuture, seconds_to_wait
from hpcdispatch.client.submit.calls import Calls
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.errors import UsageError, UsageTypeError, suggest
from hpcdispatch.journal.task import Status, Task
from hpcdispatch.options import checked, one_of, user_path
from hpcdispatch.runner import learning
from hpcdispatch.runner.learning import FORMATS, Files, Goal, Learner, learn, load, parts_of
from hpcdispatch.tasks.inputs.checker import Change
from hpcdispatch.tasks.keys import NameOnlyEncoder
from hpcdispatch.tasks.placeholders import escape
from hpcdispatch.tasks.values import Keyed
from hpcdispatch.tasks.variables import THREAD_SETTINGS
from hpcdispatch.units import Duration, parse_period

#: What tells one learner from another, whatever points it has.
_DEFINITION = ("function", "bounds", "sequence", "atol", "rtol", "tol")


class Learners:
    """What `run_learners` returns. A future's result has the learner's `npoints` and `loss`."""

    def __init__(self, learners: list[Learner], files: list[Files], tasks: list[TaskFuture]):
        self.futures = tasks
        self._learners, self._files = learners, files

    def wait(self, timeout: Duration | None = None) -> None:
        """Wait until all have ended, then raise the first failure, if any."""
        if futures.wait(self.futures, seconds_to_wait(timeout)).not_done:
            raise futures.TimeoutError
        for future in self.futures:
            if not future.cancelled():
                future.result()

    def load(self) -> list[Learner]:
        """Give the learners the points that have been saved so far, and return them."""
        for learner, fname in zip(self._learners, self._files, strict=True):
            load(learner, fname)
        return self._learners

    def to_dataframe(self) -> Any:
        """The points that have been saved so far, with each learner's file as `fname`."""
        pandas = import_extra("pandas", "to_dataframe")
        frames = [
            learning.to_frame(part).assign(fname=path)
            for learner, fname in zip(self.load(), self._files, strict=True)
            for part, path in parts_of(learner, fname)
            if part.npoints
        ]
        return pandas.concat(frames, ignore_index=True) if frames else pandas.DataFrame()


def run_learners(
    dispatcher: Dispatcher,
    learners: Iterable[Learner],
    fnames: Iterable[Any],
    *,
    goal: Goal,
    runner_kwargs: Mapping[str, Any] | None = None,
    save_interval: Duration = "5m",
    save_dataframe: bool = True,
    dataframe_format: str = "pickle",
) -> Learners:
    """Run each learner until it reaches the goal, going on from its file if there is one.

    With `dispatcher.options(cores=8)`, each evaluates eight points at a time.
    """
    import_extra("adaptive", "run_learners", "adaptive")
    if not isinstance(dispatcher, Dispatcher):
        raise UsageTypeError(f"run_learners takes a Dispatcher first, not {dispatcher!r:.60}.")
    if calls_of(dispatcher).results.connection.location.is_remote:
        raise UsageError(
            "run_learners does not work over ssh, since it reads the files that its tasks "
            "save. Run the script on the cluster."
        )
    goal = checked("goal", _goal, goal)
    interval = checked("save_interval", parse_period, save_interval)
    frame_format = (
        checked("dataframe_format", _frame_format, dataframe_format) if save_dataframe else None
    )
    options = _runner_options(runner_kwargs or {})
    learners, files = _paired(learners, fnames)
    for learner, fname in zip(learners, files, strict=True):
        load(learner.new() if hasattr(learner, "new") else copy.deepcopy(learner), fname)

    # Each core has a process of its own, which must not start a thread for every core too.
    given = calls_of(dispatcher).call_options.options
    env = {**dict.fromkeys(THREAD_SETTINGS, "1"), **given.env}
    view = dispatcher.options(env=env, name=given.name or "learners")
    calls: list[tuple[Any, ...]] = []
    for learner, fname in zip(learners, files, strict=True):
        settings = (Keyed(None, each) for each in (options, interval, frame_format))
        calls.append((fname, Keyed(_definition(learner), learner), goal, *settings))
    _check_files(calls_of(view), calls)
    tasks = [view.options(outputs=_literal(call[0])).submit(learn, *call) for call in calls]
    return Learners(learners, files, tasks)


def _goal(value: Any) -> Goal:
    if isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0:
        return int(value) if isinstance(value, Integral) else float(value)
    if value is None or callable(value) or isinstance(value, datetime | timedelta):
        goal: Goal = value
        return goal
    raise ValueError("must be points, a loss, a function, a datetime, a timedelta or None")


def _frame_format(value: object) -> str:
    format_ = one_of(*FORMATS)(value)
    try:
        pandas = import_extra("pandas", "to_dataframe")
        with tempfile.TemporaryDirectory() as folder:
            trial = Path(folder, f"trial.{FORMATS[format_][0]}")
            learning.write_frame(pandas.DataFrame({"x": [0]}), trial, format_)
    except ImportError as error:
        raise ValueError(f"cannot be written: {error}. Or pass save_dataframe=False") from None
    return format_


def _runner_options(given: Mapping[str, Any]) -> dict[str, Any]:
    from adaptive import AsyncRunner

    parameters = inspect.signature(AsyncRunner).parameters
    known = {name for name in parameters if "goal" not in name} - {"learner", "ioloop"}
    if name := min(given.keys() - known, default=None):
        raise UsageError(f"runner_kwargs cannot have {name!r}. {suggest(name, known)}")
    return dict(given)


def _paired(
    learners: Iterable[Learner], fnames: Iterable[Any]
) -> tuple[list[Learner], list[Files]]:
    if not isinstance(learners, Iterable) or isinstance(fnames, str | os.PathLike):
        raise UsageTypeError("run_learners takes a list of learners, and a list of file names.")
    learners, files = list(learners), list(map(_absolute, fnames))
    _check_lengths("run_learners was given", learners, files)
    for learner, fname in zip(learners, files, strict=True):
        if not hasattr(learner, "ask"):
            raise UsageTypeError(f"{learner!r:.60} is not a learner of adaptive.")
        if isinstance(fname, list) or hasattr(learner, "learners"):
            if not hasattr(learner, "learners") or not isinstance(fname, list):
                raise UsageError(
                    f"A BalancingLearner takes a list of file names, and any other learner "
                    f"a single one. This {type(learner).__name__} has {fname!r:.200}."
                )
            _check_lengths("A BalancingLearner has", learner.learners, fname)
    paths = Counter(path for fname in files for path in _listed(fname))
    if shared := [path for path, count in paths.items() if count > 1]:
        raise UsageError(f"Several learners have the file {shared[0]}. Give each its own.")
    return learners, files


def _check_lengths(subject: str, learners: list[Learner], files: list[Any]) -> None:
    if len(learners) != len(files):
        raise UsageError(
            f"{subject} {len(learners)} learners and {len(files)} file names. Give one for each."
        )


def _absolute(fname: Any) -> Files:
    if isinstance(fname, list | tuple):
        return [str(_absolute(each)) for each in fname]
    return os.path.abspath(user_path(fname))  # noqa: PTH100  Links stay, as in `outputs`.


def _listed(fname: Files) -> list[str]:
    return [fname] if isinstance(fname, str) else fname


def _literal(fname: Files) -> list[str]:
    return [escape(path) for path in _listed(fname)]


def _definition(learner: Learner) -> object:
    if hasattr(learner, "learners"):
        return list(map(_definition, learner.learners))
    return type(learner).__name__, [getattr(learner, name, None) for name in _DEFINITION]


def _check_files(view: Calls, calls: list[tuple[Any, ...]]) -> None:
    """Refuse a file with two writers, or with points of other code that the user has not kept."""
    connection, submitter = view.results.connection, view.submitter
    template = submitter.template(learn, view.call_options.options)
    submitter.begin_batch()
    guard, outcomes = submitter.guard, Outcomes(connection)
    stale: dict[Task, list[Change]] = {}
    outdated: dict[str, Task] = {}
    with connection.lock:
        prepared = [submitter.prepare(template, view.call_options, call, {})[2] for call in calls]
        owns = list(map(submitter.task_for, prepared))
        for call, own in zip(calls, owns, strict=True):
            for path in _listed(call[0]):
                makers = connection.state.table.makers_of(path)
                if any(task.status is Status.OPEN and task != own for task in makers):
                    raise UsageError(
                        f"An unfinished task with another goal or learner saves to {path}. Wait "
                        f"for it, or run `hpcdispatch cancel {connection}` first."
                    )
        for call, each, own in zip(calls, prepared, owns, strict=True):
            draft = submitter.draft(template, each, view.call_options)
            for path in filter(os.path.exists, _listed(call[0])):
                if maker := connection.state.table.newest_maker(path):
                    is_reused = maker == own and maker.status is Status.DONE
                    if is_reused and guard.policy != "rerun":
                        continue
                    changes = guard.changes_for(maker, draft, is_finished=False)
                    if changes := changes or _other_function(outcomes, maker, call[1].value):
                        stale[maker], outdated[path] = changes, maker
        if stale:
            guard.resolve(stale, template.name, files=stale)
    for path, maker in outdated.items() if guard.policy != "keep" else ():
        Path(path).rename(aside := f"{path}.{maker.key.hex()[:10]}.old")
        say(f"The points in {path} were made before the change, and are now in {aside}.")


def _other_function(outcomes: Outcomes, maker: Task, learner: Learner) -> list[Change]:
    """A change to the learner's function, including the values that are bound to it."""
    try:
        old = outcomes.params(maker)["learner"]
    except Exception:  # It was no learner, or its function has gone.
        return [Change.of("the learner's function", maker.key, None)]
    was, now = (NameOnlyEncoder(lenient=True).encode(_functions(each)) for each in (old, learner))
    return [Change.of("the learner's function", was, now)] if was != now else []


def _functions(learner: Learner) -> object:
    if hasattr(learner, "learners"):
        return list(map(_functions, learner.learners))
    return learner.function, getattr(learner, "sequence", None)
