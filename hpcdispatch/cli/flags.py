"""Flags, made from the one declaration of each option."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from hpcdispatch.client.location import Location, locate
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.summary import STATUS_WORDS, stored_summary
from hpcdispatch.options import Option, Options, declared, switch
from hpcdispatch.schedulers import BY_NAME
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.settings import RunSettings, TaskOptions

F = TypeVar("F", bound=Callable[..., Any])


def _options_of(
    kinds: Iterable[type[Options]], without: Collection[str] = ()
) -> dict[str, Option[Any]]:
    options: dict[str, Option[Any]] = {}
    for kind in kinds:
        for name, option in declared(kind).items():
            if name not in without:
                options.setdefault(option.alias or name, option)
    return options


JOB_OPTIONS = _options_of(BY_NAME.values())
RUN_OPTIONS = _options_of([RunSettings], without=["max_retries"])
TASK_OPTIONS = _options_of([TaskOptions], without=["key"])

SCHEDULERS = click.Choice(list(BY_NAME), case_sensitive=False)


def complete_folder(ctx: click.Context, param: click.Parameter, begun: str) -> list[CompletionItem]:
    return [CompletionItem(begun, type="dir")]


def complete_file(ctx: click.Context, param: click.Parameter, begun: str) -> list[CompletionItem]:
    return [CompletionItem(begun, type="file")]


def _complete_name(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    run_dir = ctx.params.get("run_dir") or next(iter(ctx.args), None)
    summary = run_dir and stored_summary(RunDirectory(run_dir))
    return [name for name in (summary.counts if summary else ()) if name.startswith(begun)]


def selection_flags(command: F) -> F:
    """They reach the verb as `name`, `status` and `task`, which a `Selection` takes."""
    task_help = "Only this task: by id, or by parameters as in T=2.2,L=16.  [repeatable]"
    for decorate in (
        click.option("--task", metavar="ID", multiple=True, help=task_help, callback=_or_none),
        click.option(
            "--status",
            type=click.Choice(STATUS_WORDS),
            multiple=True,
            metavar="STATUS",
            callback=_or_none,
            help=f"Only these: {', '.join(STATUS_WORDS)}.  [repeatable]",
        ),
        click.option(
            "--name",
            metavar="NAME",
            help="Only the tasks of this name.",
            shell_complete=_complete_name,
        ),
    ):
        command = decorate(command)
    return command


failed_flag = click.option("--failed", is_flag=True, help="Short for --status failed.")


def _or_none(ctx: click.Context, param: click.Parameter, items: tuple[str, ...]) -> object:
    return items or None


def _note_python(ctx: click.Context, param: click.Parameter, python: str | None) -> None:
    ctx.meta["remote_python"] = python


remote_python_flag = click.option(
    "--remote-python",
    metavar="PATH",
    expose_value=False,
    callback=_note_python,
    help="For host:path, the Python there that has hpcdispatch.",
)


def remote_python() -> str | None:
    python: str | None = click.get_current_context().meta["remote_python"]
    return python


def run_argument(command: F) -> F:
    """The verb gets it as `run_dir`, for `located`."""
    argument = click.argument("run_dir", metavar="RUN", shell_complete=complete_folder)
    return argument(remote_python_flag(command))


def located(run_dir: str, profile: str | None = None) -> Location:
    return locate(run_dir, remote_python(), profile)


scheduler_flag = click.option(
    "--scheduler",
    type=SCHEDULERS,
    help="By default the profile's, else the allocation that this runs in,"
    " else the batch system on PATH, else local.",
)
profile_flag = click.option(
    "--profile", metavar="NAME", help="Options from a profile, jobqueue:slurm or jobqueue:pbs."
)
detach_flag = click.option("--detach", is_flag=True, help="Return once a job is queued.")


#: The flags that most people need, in the order in which help shows them.
_COMMON = (
    *("grid", "params", "cores", "memory", "walltime"),
    *("max_jobs", "queue", "account", "detach", "dry_run"),
)
#: The other sections. A flag goes into the first that has it.
_SECTIONS: dict[str, Collection[str]] = {
    "What to run": ("shell", "commands", "batch_script", "array", "files", "limit"),
    "Which tasks": ("status", "task", "failed"),
    "Commands": ("stdout", "stderr", "cwd", "ok_codes", "resumable", "signal", "until"),
    "Stages and reruns": (
        "name",
        "after",
        "inputs",
        "outputs",
        "version",
        "force",
        "on_code_change",
    ),
    "Tasks": TASK_OPTIONS,
    "Jobs": ("profile", "scheduler", "nodes", *declared(Scheduler)),
    "The site": JOB_OPTIONS,
    "The run": RUN_OPTIONS,
}
#: What a flag's value is called, by the last word of its name.
_METAVARS = {
    "N": "cores gpus jobs nodes node ranks priority running retries child continuations failures",
    "SIZE": "memory core",
    "TIME": "walltime before interval time limit timeout after latency",
    "NAME=VALUE": "env",
    "FILE": "template inputs outputs",
    "LINE": "setup directives until end prefix python",
    "CHOICE": "change backend manager dialect resources",
}


class SectionedVerb(click.Command):
    """A verb whose help shows the common flags first, and the rest in sections."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = {f.name: f for f in self.get_params(ctx) if isinstance(f, click.Option)}
        sections = {"Common options": _COMMON, **_SECTIONS, "Other": [*flags]}
        if "task" in flags:  # Here a name chooses tasks, and does not name them.
            sections["Which tasks"] = ("name", *_SECTIONS["Which tasks"], "force")
        for title, names in sections.items():
            records = (flags.pop(name).get_help_record(ctx) for name in names if name in flags)
            if shown := [*filter(None, records)]:
                with formatter.section(title):
                    formatter.write_dl(shown)


def _metavar(name: str) -> str:
    word = name.rpartition("_")[2]
    return next((m for m, words in _METAVARS.items() if word in words.split()), "NAME")


def option_flags(
    *groups: Mapping[str, Option[Any]], without: Collection[str] = (), show_defaults: bool = True
) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for name, option in reversed([item for group in groups for item in group.items()]):
            if name not in without:
                shows_default = option.default and show_defaults
                remark = f"  [default: {option.default}]" if shows_default else ""
                flag = f"--{option.item_flag or name.replace('_', '-')}"
                shape: dict[str, Any] = {"metavar": _metavar(name)}
                if option.item_flag:
                    shape, remark = {**shape, "multiple": True}, "  [repeatable]"
                if option.parse is switch:
                    shape = {"is_flag": True, "default": None}
                command = click.option(flag, name, help=option.help + remark, **shape)(command)
        return command

    return decorate


def given(flags: Mapping[str, Any], group: Mapping[str, Option[Any]]) -> dict[str, Any]:
    return {o.name: flags[name] for name, o in group.items() if flags.get(name) not in (None, ())}
