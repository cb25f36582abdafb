"""The flags that name the work, for `submit` and `script`."""

from collections.abc import Callable, Mapping
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.site import Site

_WAYS = (
    "FILE.py:FUNCTION, `-- PROGRAM ARGUMENTS`, `--shell LINE`, `--commands FILE` or "
    "`--batch-script FILE`"
)
_COMMAND_PATHS = ("stdout", "stderr", "cwd")


class WorkloadVerb(flags.SectionedVerb):
    """Keeps the words after `--` apart from a function's name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.params["argv"] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["RUN [OPTIONS] [FILE.py:FUNCTION | -- PROGRAM ARGUMENTS...]"]


def work_flags(command: flags.F) -> flags.F:
    grid_help = "A parameter and its values: L=16,32 or T=1.0:3.0:0.1. A range includes its end."
    params_help = (
        "A row for each task: CSV, TSV, .xlsx, JSON or JSON Lines, or - for standard input."
    )
    files_help = "A task for each match, with the names that it captures: 'reads/{id}.fq'."
    option = click.option
    decorators: list[Callable[[flags.F], flags.F]] = [
        flags.run_argument,
        click.argument("target", nargs=-1, shell_complete=flags.complete_file),
        option("--shell", metavar="LINE", help="A shell command, with {name} placeholders."),
        option("--commands", metavar="FILE", help="A command on each line, or -."),
        option(
            "--batch-script", metavar="FILE", help="A SLURM or PBS script: a task for each index."
        ),
        option("--array", metavar="INDICES", help="In place of the script's own, such as 1-99%5."),
        option("--grid", multiple=True, metavar="NAME=VALUES", help=grid_help),
        option("--params", metavar="FILE", help=params_help),
        option("--files", multiple=True, metavar="PATTERN", help=files_help),
        option(
            "--limit", type=click.IntRange(1), metavar="N", help="Only the first N, as a trial."
        ),
        option("--after", multiple=True, metavar="NAME", help="Wait for the tasks of this name."),
        option("--stdout", metavar="FILE", help="A command's output. It appears only on success."),
        option("--stderr", metavar="FILE", help="A file for a command's standard error."),
        option("--cwd", metavar="FOLDER", help="Where a command starts."),
        option("--ok-codes", metavar="0,1", help="The exit codes that count as success."),
        flags.profile_flag,
        flags.scheduler_flag,
        flags.option_flags(flags.JOB_OPTIONS, flags.TASK_OPTIONS, flags.RUN_OPTIONS),
    ]
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


def check_one_way(given: Mapping[str, Any]) -> None:
    if given["batch_script"]:  # The words after it are its arguments.
        given = {**given, "target": (), "argv": []}
    if len(given["target"]) > 1 and not given["shell"]:
        raise UsageError(
            f"{' '.join(given['target'])!r} is more than one word. Name the work as {_WAYS}."
            + " Put the pattern of --files or --inputs in 'quotes'."
            * bool(given["files"] or given["inputs"])
        )
    if given["target"] and given["shell"]:
        raise UsageError("--shell takes its whole line as one word. Put the line in 'quotes'.")
    ways = [way for way in ("target", "shell", "commands", "batch_script") if given[way]]
    if len(ways) + bool(given["argv"]) != 1:
        raise UsageError(f"Name the work in exactly one way: {_WAYS}.")
    if ways in (["commands"], ["batch_script"]) and any(
        given[n] for n in ("params", "grid", "files")
    ):
        flag = ways[0].replace("_", "-")
        raise UsageError(f"--{flag} takes no parameters. Use --shell with --params or --grid.")
    if given["array"] and not given["batch_script"]:
        raise UsageError("--array is for --batch-script. For other work, write --grid i=1:100.")
    if given["target"] and (own := [n for n in (*_COMMAND_PATHS, "ok_codes") if given[n]]):
        raise UsageError(f"--{own[0].replace('_', '-')} is for a command, not a function. Drop it.")


def command_keywords(site: Site, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a `Command`."""
    paths = {name: given[name] and site.expand_user(given[name]) for name in _COMMAND_PATHS}
    codes = (given["ok_codes"] or "0").replace(",", " ").split()
    if not (codes and all(code.isdecimal() and int(code) < 256 for code in codes)):
        raise UsageError(f"--ok-codes {given['ok_codes']!r} must be codes from 0 to 255, like 0,1.")
    return {**{name: path or None for name, path in paths.items()}, "ok_codes": map(int, codes)}
