"""Making options of ours out of dask-jobqueue's, which that package never checks."""

from typing import Any

from hpcdispatch.errors import UsageError
from hpcdispatch.options import declared, overlaid, restored
from hpcdispatch.schedulers import BATCH_SYSTEMS
from hpcdispatch.schedulers.batch import ANY_RUN, BatchScheduler


def adopt_options(kind: str, values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The options that give the same jobs, and the names of those that cannot be had."""
    [batch] = (each for each in BATCH_SYSTEMS if each.kind == kind)
    directives, walltime = values.pop("directives", []), values.pop("walltime")
    patterns = values.pop("skip_directives", [])
    skipped = [batch.jobqueue_flags.get(pattern.split()[0], pattern) for pattern in patterns]

    refused = [each for each in directives if not _takes_directive(batch, each)]
    directives = [each for each in directives if each not in refused]
    # As an option, unlike a directive, the walltime can be outranked by a flag.
    time_setting = batch.settings_in(batch.walltime_flag)
    times = [each for each in directives if batch.settings_in(each) == time_setting]
    directives = [each for each in directives if each not in times]
    size = batch.size_in(times or ([f"{batch.walltime_flag}{walltime}"] if walltime else []))
    if "walltime" in size:
        values["walltime"] = size["walltime"] and f"{size['walltime']:.0f}s"
    elif walltime or times:
        refused.append("walltime")
    else:  # The queue's default holds.
        values["walltime"], skipped = None, [*skipped, batch.walltime_flag]

    scheduler = restored(batch, {})
    for name in [name for name in values if name in declared(batch)]:
        try:
            scheduler = overlaid(scheduler, {name: values[name]})
        except UsageError:
            refused.append(f"{name}={values.pop(name)}")
    # There the later of two lines counts, and directives come last.
    theirs = {setting for each in directives for setting in batch.settings_in(each)}
    for ours in scheduler.own_directives(ANY_RUN):
        if theirs & batch.settings_in(ours.text):
            values = {name: value for name, value in values.items() if name not in ours.options}
    return {**values, "directives": directives, "skip_directives": skipped}, refused


def _takes_directive(batch: type[BatchScheduler], directive: str) -> bool:
    try:
        batch(directives=[directive])
    except UsageError:
        return False
    return True
