"""An `adaptive` learner as a task. Stored tasks name `learn`, so that is part of the run format."""

import asyncio
import inspect
import multiprocessing
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from hpcdispatch.errors import UsageError
from hpcdispatch.file_io import replacing
from hpcdispatch.runner.slots.loader import reseed_for
from hpcdispatch.tasks import values
from hpcdispatch.tasks.context import checkpoint, current_task, restore

Learner = Any
Goal = int | float | datetime | timedelta | Callable[[Learner], bool] | None
#: One file or, for a BalancingLearner, one for each of its learners.
Files = str | list[str]

#: For each format, a file's suffix and the keywords of the DataFrame's `to_<format>`.
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "pickle": ("pickle", {}),
    "csv": ("csv", {"index": False}),
    "json": ("json", {"double_precision": 15}),
    "parquet": ("parquet", {}),
    "feather": ("feather", {}),
    "excel": ("xlsx", {"index": False}),
    "hdf": ("hdf", {"key": "data"}),
}
_TICK = 0.1


def parts_of(learner: Learner, fname: Files) -> list[tuple[Learner, str]]:
    if isinstance(fname, str):
        return [(learner, fname)]
    return list(zip(learner.learners, fname, strict=True))


def load(learner: Learner, fname: Files) -> None:
    """Load the learner's data. Unlike `learner.load`, it refuses a truncated file."""
    from adaptive.utils import load as read

    for part, path in parts_of(learner, fname):
        try:
            if Path(path).exists():
                part._set_data(read(path))
        except Exception as error:
            raise UsageError(
                f"{path} cannot be read as the data of a {type(part).__name__}: {error!r}. It is "
                "left as it is. Move it away to start that learner over."
            ) from None


def to_frame(learner: Learner) -> Any:
    """Its points as a DataFrame. A LearnerND has names of its own for three dimensions only."""
    first = getattr(learner, "learners", [learner])[0]
    if type(first).__name__ != "LearnerND":
        return learner.to_dataframe()
    names = "xyz"[: first.ndim] if first.ndim <= 3 else (f"x{i}" for i in range(first.ndim))
    return learner.to_dataframe(point_names=tuple(names))


def write_frame(frame: Any, path: Path, format_: str) -> None:
    getattr(frame, f"to_{format_}")(path, **FORMATS[format_][1])


def _save(learner: Learner, fname: Files, dataframe_format: str | None) -> None:
    for part, path in parts_of(learner, fname):
        with _replacing(Path(path)) as draft:
            part.save(str(draft))
    if dataframe_format and all(part.npoints for part, _ in parts_of(learner, fname)):
        first = Path(parts_of(learner, fname)[0][1])
        name = f"dataframe.{first.name.removesuffix('.pickle')}.{FORMATS[dataframe_format][0]}"
        try:
            with _replacing(first.with_name(name)) as draft:
                write_frame(to_frame(learner), draft, dataframe_format)
        except Exception as error:  # The points are safe, and worth more than their table.
            print(f"hpcdispatch: {name} cannot be made: {error!r}. Pass save_dataframe=False.")


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """As `replacing`, but an empty file is an error: adaptive does not report failed writes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        yield draft
        if not draft.stat().st_size:
            raise OSError(f"{path} could not be written. Is the disk or quota full?")


def _is_reached(goal: Goal, learner: Learner, seconds: float) -> bool:
    children = getattr(learner, "learners", [learner])
    if all(hasattr(child, "done") and child.done() for child in children):
        return True
    match goal:
        case int():
            return all(child.npoints >= goal for child in children)
        case float():
            return bool(learner.loss() <= goal)
        case datetime():
            return datetime.now(goal.tzinfo) >= goal
        case timedelta():
            return seconds >= goal.total_seconds()
    return bool(goal and goal(learner))


_function: Callable[[Any], Any]


def _evaluate(point: bytes) -> bytes:
    return values.dumps(_function(pickle.loads(point)))


class _Evaluators(ProcessPoolExecutor):
    """Forks of the slot, so that they have its function, its modules and its initializer's work."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        global _function
        _function = function
        super().__init__(count, multiprocessing.get_context("fork"), reseed_for, (function,))

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        def unpack(packed: Future[bytes]) -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(pickle.loads(packed.result()))
                except Exception as error:
                    result.set_exception(error)

        result: Future[Any] = Future()
        super().submit(_evaluate, values.dumps(*args)).add_done_callback(unpack)
        return result

    def abandon(self) -> None:
        for process in list(self._processes.values()):
            process.kill()
        self.shutdown()


def learn(
    fname: Files,
    learner: Learner,
    goal: Goal,
    runner_kwargs: Mapping[str, Any],
    save_interval: float,
    dataframe_format: str | None,
) -> dict[str, float]:
    from adaptive import AsyncRunner

    task, earlier_seconds, began = current_task(), restore(0.0), time.monotonic()
    load(learner, fname)

    def seconds() -> float:
        return float(earlier_seconds + time.monotonic() - began)

    def is_reached(learner: Learner) -> bool:
        return _is_reached(goal, learner, seconds())

    async def run() -> None:
        # The learner changes only while this awaits, so it can be saved at any other time.
        own = {} if inspect.iscoroutinefunction(learner.function) else {"executor": evaluators}
        runner = AsyncRunner(learner, is_reached, **{"ntasks": task.cores, **own, **runner_kwargs})
        saved_at, is_timed = time.monotonic(), isinstance(goal, datetime | timedelta)
        while not (runner.task.done() or task.stopping or (is_timed and is_reached(learner))):
            await asyncio.wait([runner.task], timeout=_TICK)
            if time.monotonic() - saved_at >= save_interval:
                _save(learner, fname, dataframe_format)
                checkpoint(seconds())
                saved_at = time.monotonic()
        if runner.task.done() and not task.stopping:
            runner.task.result()

    evaluators = _Evaluators(learner.function, task.cores)
    try:
        asyncio.run(run())
    finally:
        try:
            _save(learner, fname, dataframe_format)
        finally:
            evaluators.abandon()
    if not is_reached(learner) and task.stopping:
        checkpoint(seconds())
    return {"npoints": learner.npoints, "loss": float(learner.loss())}
