"""The options that would have fitted a run's finished tasks, where they would save much."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from hpcdispatch.journal.records import JobEnd, Pool, Verdict
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.stats import Usage
from hpcdispatch.journal.task import Status
from hpcdispatch.resources import Demand
from hpcdispatch.units import count_of, format_duration, format_memory

#: Advice is given only where it at least halves a request.
_SAVING = 2
_MEMORY_MARGIN, _TIME_MARGIN, _CPU_SLACK = 1.25, 1.5, 0.1
#: In MiB: the least to ask for a task, and what our own processes take on a node.
_LEAST_MEMORY, _OWN_MEMORY = 128, 1024
_LEAST_WALLTIME = 600
#: After any of these, the tasks that finished say too little about what is needed.
_SHORT_OF_MEMORY = {Verdict.OUT_OF_MEMORY, Verdict.CRASHED, Verdict.JOB_DIED}
_SHORT_OF_TIME = {Verdict.CONTINUED, Verdict.CUT_OFF, Verdict.OUTGREW_JOB, Verdict.TIMED_OUT}


class Advice(msgspec.Struct):
    #: As a profile has it.
    option: str
    value: str
    #: The tasks that it is for, or None for the jobs.
    name: str | None
    reason: str


def advice_for(state: RunState) -> list[Advice]:
    every_usage = state.usage_by_name()
    usages = {name: usage for name, usage in every_usage.items() if usage.done}
    options: dict[str, list[dict[str, Any]]] = {name: [] for name in usages}
    for id_, each in state.submissions.items():
        if each.name in usages and state.table.counts[id_, Status.DONE]:
            options[each.name].append(each.options)
    demands = {name: set(map(Demand.of, some)) for name, some in options.items() if some}
    advice = [
        each
        for name, asked in demands.items()
        if len(asked) == 1  # Else each row has its own, which no one flag could replace.
        for each in _for_tasks(name, min(asked), usages[name])
    ]
    totals = state.table.totals
    with_tasks = {
        each.name
        for id_, each in state.submissions.items()
        if state.table.counts[id_, Status.FAILED] or state.table.counts[id_, Status.CANCELLED]
    }
    tasks = totals.total() - totals[Status.REPLACED]
    # Jobs must also suit the tasks that did not finish, of which too little may be known.
    is_known = with_tasks <= demands.keys() and 2 * totals[Status.DONE] >= tasks > 0
    if demands and is_known and len(state.current_pools) == 1:
        pool, total = state.current_pools[0], Usage.total(list(every_usage.values()))
        fitted = [
            (_fitted(each, usages[name]) if len(asked) == 1 else each, usages[name])
            for name, asked in demands.items()
            for each in asked
        ]
        advice += _for_job_size(pool, fitted, total, tasks)
        if not totals[Status.CANCELLED]:
            advice += _for_walltime(state, pool, total, tasks / totals[Status.DONE])
    return advice


def _fitted(asked: Demand, usage: Usage) -> Demand:
    """What a task takes if the advice is followed."""
    cores, memory = max(1, math.ceil(usage.busy_cores - _CPU_SLACK)), _memory_for(usage)
    # A GPU's task may need its cores in bursts, and for a gang the figure is that of all ranks.
    is_measured = usage.busy_cores and usage.has_whole_tree and not (asked.gpus or asked.spans_job)
    return asked._replace(
        cores=cores if is_measured and cores * _SAVING <= asked.cores else asked.cores,
        memory=memory if memory and memory * _SAVING <= asked.memory else asked.memory,
    )


def _for_tasks(name: str, asked: Demand, usage: Usage) -> Iterator[Advice]:
    fitted = _fitted(asked, usage)
    if fitted.cores < asked.cores:
        reason = f"none kept more than {usage.busy_cores:.1f} of its {asked.cores} cores busy"
        yield Advice("task_cores", str(fitted.cores), name, reason)
    if fitted.memory < asked.memory:
        peak, given = format_memory(usage.peak_memory), format_memory(asked.memory * 2**20)
        yield Advice(
            "task_memory", _as_size(fitted.memory), name, f"the peak was {peak} of {given}"
        )


def _memory_for(usage: Usage) -> int | None:
    """The MiB that each of these tasks should get, if all their memory was seen."""
    if not (usage.peak_memory and usage.has_whole_tree) or usage.verdicts & _SHORT_OF_MEMORY:
        return None
    return _rounded_up(max(_LEAST_MEMORY, usage.peak_memory * _MEMORY_MARGIN / 2**20))


def _for_job_size(
    pool: Pool, fitted: list[tuple[Demand, Usage]], total: Usage, tasks: int
) -> Iterator[Advice]:
    size, every = pool.size, [demand for demand, _ in fitted]
    if any(demand.spans_job for demand in every):
        return
    fillable = tasks * max(demand.cores for demand in every)
    if "cores" in pool.options and fillable * _SAVING <= size.cores:
        reason = f"{count_of(tasks, 'task')} can use no more of {size.cores}"
        yield Advice("cores", str(fillable), None, reason)
    if "memory" in pool.options and size.memory and _memory_for(total):
        # Slots are filled by cores, so a job must hold as many tasks as those allow.
        needed = max(
            min(tasks, size.cores // demand.cores)
            * max(demand.memory, _memory_for(usage) or _LEAST_MEMORY)
            for demand, usage in fitted
        )
        if (memory := _rounded_up(needed + _OWN_MEMORY)) * _SAVING <= size.memory:
            peak, given = format_memory(total.peak_memory), format_memory(size.memory * 2**20)
            reason = f"no task took more than {peak}, and jobs had {given}"
            yield Advice("memory", _as_size(memory), None, reason)


def _for_walltime(state: RunState, pool: Pool, total: Usage, scale: float) -> Iterator[Advice]:
    """`scale` is how much more work there would have been, had no task failed."""
    jobs = [job for job in state.jobs.values() if job.pool == pool.id and job.started_at]
    if total.verdicts & _SHORT_OF_TIME or any(job.end is JobEnd.WALLTIME for job in jobs):
        return
    spans = [job.ended_at - job.started_at for job in jobs if job.ended_at and job.started_at]
    longest = max([total.longest, *spans])
    expected = (each.options.get("expected_time", 0) for each in state.submissions.values())
    needed = max(_LEAST_WALLTIME, max([longest * scale, *expected]) * _TIME_MARGIN)
    step = 300 if needed < 3600 else 3600
    walltime = math.ceil(needed / step) * step
    if spans and pool.size.walltime and walltime * _SAVING <= pool.size.walltime:
        ran, given = format_duration(round(longest)), format_duration(pool.size.walltime)
        reason = f"the longest job ran for {ran} of {given}, and short jobs start sooner"
        yield Advice("walltime", format_duration(walltime), None, reason)


def _rounded_up(mebibytes: float) -> int:
    step = 64 if mebibytes < 1024 else 256 if mebibytes < 4096 else 1024
    return math.ceil(mebibytes / step) * step


def _as_size(mebibytes: int) -> str:
    return f"{mebibytes // 1024}G" if mebibytes % 1024 == 0 else f"{mebibytes}M"
