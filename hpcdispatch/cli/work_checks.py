"""Mistakes in a command line's work, found before its run directory is made or touched."""

import re
from collections import Counter

from hpcdispatch.cli.batch_script import array_script_in
from hpcdispatch.cli.parameters import Parameters
from hpcdispatch.client.submit.checks import check_fit
from hpcdispatch.client.submit.row_options import filled, with_values
from hpcdispatch.client.submit.run_files import RunFiles
from hpcdispatch.client.submit.task_files import (
    files_of,
    inputs_of,
    outputs_of,
    stamp_inputs,
    stdout_of,
)
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.records import Pool
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.command import Command, CommandSpec, command_of, spec_of
from hpcdispatch.tasks.function import AnyCallable, signature_of
from hpcdispatch.tasks.grid import Points
from hpcdispatch.tasks.placeholders import CORES, pattern_for
from hpcdispatch.tasks.site import Site
from hpcdispatch.units import count_of

_MAX_LISTED = 20
_UNMISTAKABLY_OURS = {"--scheduler", "--walltime", "--max-jobs", "--grid", "--dry-run", "--detach"}
#: What GNU parallel and xargs fill from a list.
_LIST_FIELD = re.compile(r"\{(1|[./]{0,2})\}")


def check_header(parameters: Parameters, function: AnyCallable) -> None:
    """A table's first row may be data, if the work names none of its columns."""
    if not ((table := parameters.table) and table.has_header):
        return
    command = spec_of(function).text if isinstance(function, Command) else ""
    signature = None if command else signature_of(function)
    taken = signature.parameters if signature else ()
    if not any(name in taken or parameters.is_used(name) for name in table.rows[0]):
        is_list = len(parameters.names) == 1 and bool(_LIST_FIELD.search(command))
        table.check_unused_header(say, is_list=is_list)


def warn_of_likely_mistakes(
    site: Site, command: CommandSpec, argv: list[str], parameters: Parameters
) -> None:
    """None is refused, since each may be intended."""
    if flag := min(_UNMISTAKABLY_OURS.intersection(argv), default=None):
        say(f"{flag} comes after --, so it goes to the program. Put it before the --.")
    if names := parameters.names:
        if not any(map(parameters.is_used, names)):
            say(f"The command uses no parameter. To pass one, write {{{names[0]}}}.")
        return
    if script := site.call(array_script_in, command.text.split()[:3]):
        say(f"{script} runs once. For the array in its header, use --batch-script {script}.")
    fields = (found["field"] for found in pattern_for((), True).finditer(command.text))
    if field := next((each for each in fields if each not in (None, CORES)), None):
        say(f"There is no --params or --grid, so {{{field}}} stays as it is.")


def check_formats(function: AnyCallable, points: Points) -> None:
    if isinstance(function, Command) and spec_of(function).has_formats(next(iter(points))):
        for point in points:
            spec_of(function).fill(point)


def check_folders(site: Site, function: AnyCallable, points: Points) -> None:
    for spec, keywords in filter(None, (command_of(function, point) for point in points)):
        if not site.is_dir(cwd := spec.fill(keywords).cwd):
            raise UsageError(f"There is no folder {cwd} to start in. Make it, or fix --cwd.")


def check_sizes(name: str, options: TaskOptions, points: Points, pools: list[Pool]) -> None:
    check_fit(name, options, pools)
    seen = set()
    for point in points if options.unfilled else ():
        if (like := repr(values := filled(options, point))) not in seen:
            seen.add(like)
            check_fit(name, with_values(options, values, point), pools)


def check_files(
    name: str, function: AnyCallable, options: TaskOptions, points: Points, files: RunFiles
) -> None:
    site = files.site
    site.prefetch(files_of(site, function, options, point) for point in points)
    printed = Counter(stdout_of(site, function, options, point) for point in points)
    if shared := next((path for path, count in printed.items() if path and count > 1), None):
        raise UsageError(
            f"{printed[shared]:,} tasks would overwrite {site.relative(shared)}. Put "
            "placeholders into --stdout so that each has its own file, or remove a repeated row."
        )
    inputs: dict[str, None] = {}
    for point in points:
        outputs = outputs_of(site, function, options, point)
        paths = files.resolve(inputs_of(site, options, point), outputs.__contains__)
        inputs |= dict.fromkeys(path for path in paths if not files.is_made(path))
        files.plan(outputs)
    if missing := [path for path in inputs if not site.exists(path)]:
        raise UsageError(
            f"{name} lacks {count_of(len(missing), 'input')}. Fix the paths, or first submit "
            "the stage that has them as its --outputs:\n"
            + "\n".join(map(repr, missing[:_MAX_LISTED]))
        )
    stamp_inputs(site, name, inputs)
