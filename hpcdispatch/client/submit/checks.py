"""Refusing, before anything is submitted, work that could only fail."""

import functools
import itertools
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hpcdispatch.errors import UsageError, suggest
from hpcdispatch.journal.records import Pool
from hpcdispatch.options import stored
from hpcdispatch.resources import Demand
from hpcdispatch.schedulers import scheduler_of
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.command import Command, command_of, spec_of
from hpcdispatch.tasks.function import AnyCallable, function_name, signature_of
from hpcdispatch.tasks.site import Site
from hpcdispatch.tasks.values import Promise

Points = Iterable[Mapping[str, Any]]


def _misfits(options: TaskOptions, pools: list[Pool]) -> list[str | None]:
    demand = Demand.of(stored(options))
    return [pool.size.misfit(demand, options.expected_time or 0) for pool in pools]


def fits(options: TaskOptions, pools: list[Pool]) -> bool:
    return not all(_misfits(options, pools))


def check_fit(name: str, options: TaskOptions, pools: list[Pool]) -> None:
    if all(misfits := _misfits(options, pools)):
        advice = "Ask for larger jobs, or for less for the task."
        if not all(pool.size.misfit(Demand.of(stored(options))) for pool in pools):
            advice = (
                "Ask for a longer walltime or, if it saves checkpoints, leave expected_time out."
            )
        reasons = "; in another, ".join(map(str, dict.fromkeys(misfits)))
        raise UsageError(f"{name} does not fit in any job: {reasons}. {advice}")


def check_calls(function: AnyCallable, points: Points, options: TaskOptions) -> None:
    """Refuse a sweep whose calls would fail for the names of their parameters."""
    unpassed = stored(options).get("unpassed", ())
    for names in {tuple(point) for point in points}:
        _check_keywords(function, [name for name in names if name not in unpassed], options.until)


def _check_keywords(function: AnyCallable, names: Collection[str], until: str | None) -> None:
    if isinstance(function, Command):
        spec_of(function).check_names(names, until)
        return
    # A decorator may supply or consume any argument, so only the outermost signature counts.
    if not (signature := signature_of(function, follow_wrapped=False)):
        return
    shown = f"{function_name(function)}{signature}"
    for name in names:
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            raise UsageError(
                f"{shown} takes no keyword {name!r}. {suggest(str(name), signature.parameters)}"
            ) from None
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise UsageError(f"{shown} cannot be called: {error}. Add it to the parameters.") from None


def _is_set_up(options: TaskOptions, pools: list[Pool], search_path: str) -> bool:
    """Whether jobs may find more than the site's own Python and that variable lead to."""
    return any(
        each.setup or each.template or each.python or search_path in each.env | options.env
        for each in map(scheduler_of, pools)
    )


def check_packages(
    name: str, missing: Collection[str], options: TaskOptions, pools: list[Pool]
) -> None:
    """Refuse code that needs packages which only the client's machine has."""
    if missing and not _is_set_up(options, pools, "PYTHONPATH"):
        raise UsageError(
            f"{name} needs {', '.join(sorted(missing))}, which the cluster's Python lacks, and "
            "installed packages are not copied. Install that there with pip, name another Python "
            "with remote_python, or have the jobs' `setup` provide it."
        )


def check_programs(
    site: Site, function: AnyCallable, points: Points, options: TaskOptions, pools: list[Pool]
) -> None:
    """Refuse a command whose program is missing, unless jobs are set up to find others."""
    if _is_set_up(options, pools, "PATH") or not all(
        scheduler_of(p).shares_programs for p in pools
    ):
        return
    programs, cwd = set[str | None](), site.cwd
    for point in points:
        if not (found := command_of(function, point)):
            return
        if any(isinstance(value, Promise) for value in point.values()):
            continue
        programs.add(found[0].program(found[1], cwd))
    try:
        site.call(_check_found, names := sorted(filter(None, programs)), cwd)
    except UsageError:
        for name in names:
            site.check_not_left_behind(site.relative(name))
        raise


def variables_in_commands(function: AnyCallable, points: Points) -> Iterator[str]:
    """Those that their lines for bash name."""
    for point in itertools.islice(points, 1) if isinstance(function, Command) else points:
        if not (found := command_of(function, point)):
            return
        if isinstance(line := found[0].cmd, str):
            yield from {*re.findall(r"\$\{?(\w+)", line)} - found[0].env.keys()


def _check_found(programs: list[str], cwd: str) -> None:
    for program in programs:
        path = Path(cwd, program)
        if shutil.which(path if "/" in program else program) or program in _words_of_bash():
            continue
        if path.is_file():
            remedy = f"Run `chmod +x {program}`." if "/" in program else f"Write ./{program}."
        elif " " in program:
            remedy = (
                "Give each argument as a word of its own, or use --shell (in Python, a string)."
            )
        else:
            remedy = "Check its name, or make it available with `setup` or `env`."
        raise UsageError(f"There is no program {program!r} that can be run. {remedy}")


@functools.cache
def _words_of_bash() -> set[str]:
    """Its keywords and builtins, and functions that it inherits, like `module`."""
    listing = ["bash", "-c", "compgen -b -k -A function"]
    return set(subprocess.run(listing, capture_output=True, text=True).stdout.split())
