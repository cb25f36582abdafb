"""Every option by the name that it has in a profile, in `Run.resume` and in Hydra's launcher."""

from collections.abc import Collection, Mapping
from typing import Any

from hpcdispatch.errors import UsageTypeError, suggest
from hpcdispatch.options import checked, declared, one_of, optional
from hpcdispatch.schedulers import BY_NAME
from hpcdispatch.settings import RunSettings, TaskOptions

JOB_KEYS = {name for kind in BY_NAME.values() for name in declared(kind)}
RUN_KEYS = set(declared(RunSettings))
TASK_KEYS = {option.alias or name for name, option in declared(TaskOptions).items()}
TASK_KEYS -= {*RUN_KEYS, "name", "key", "version", "force"}


def split_options(
    options: Mapping[str, Any], taker: str, refused: Collection[str] = ()
) -> dict[str, Any]:
    """The scheduler's name, and the options of jobs, of tasks and of the run."""
    groups = {"job_options": JOB_KEYS, "task_options": TASK_KEYS, "settings": RUN_KEYS}
    known = {"scheduler", *JOB_KEYS, *TASK_KEYS, *RUN_KEYS}.difference(refused)
    if (key := min(options.keys() - known, default=None)) is not None:
        raise UsageTypeError(f"`{taker}` has no option {key!r}. {suggest(key, known)}")
    split: dict[str, Any] = {
        group: {k.removeprefix("task_"): v for k, v in options.items() if k in keys}
        for group, keys in groups.items()
    }
    kind = checked("scheduler", optional(one_of(*BY_NAME)), options.get("scheduler"))
    return {**split, "scheduler": kind}
