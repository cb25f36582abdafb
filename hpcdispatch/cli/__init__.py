"""The command line: a file for each verb."""

import sys
from importlib import import_module
from typing import Any

import click

from hpcdispatch.errors import CodeChangedError, DispatchError, UsageError, suggest
from hpcdispatch.limits import limits_behind
from hpcdispatch.version import __version__

_VERBS = {
    "submit": "Run a function or a program for each set of parameters.",
    "script": "Store tasks, and print a job script to submit by hand.",
    "list": "Show the runs in a folder.",
    "status": "Show a run's progress, jobs and failures.",
    "results": "Print or save a row for each task.",
    "logs": "Print what jobs and tasks printed, or why tasks failed.",
    "wait": "Wait for the tasks, and exit as submit does.",
    "pause": "Let running tasks save, and release the jobs.",
    "resume": "Continue a run, retry its failed tasks, or redo chosen ones.",
    "cancel": "Cancel the unfinished tasks, or chosen ones.",
    "debug": "Run one task in this terminal, with a debugger.",
    "clean": "Remove the files that no result needs.",
    "forget": "Remove chosen tasks with their values.",
    "report": "Write a page of jobs, progress, resources and failures.",
    "doctor": "Check with one tiny job that a site can run tasks.",
}

_CLICKS = click.ClickException, click.Abort, click.exceptions.Exit


class _Verbs(click.Group):
    """The group of verbs. It imports only the one that is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in (*_VERBS, "serve"):
            if ctx.resilient_parsing:  # The shell asks what to complete.
                return None
            ctx.fail(f"There is no command {name!r}. {suggest(name, _VERBS)}")
        command: click.Command = import_module(f"{__name__}.verbs.{name}").command
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        verbs = (item for item in _VERBS.items() if item[0].startswith(incomplete))
        flags = click.Command.shell_complete(self, ctx, incomplete)
        return [*(CompletionItem(verb, help=words) for verb, words in verbs), *flags]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_VERBS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)
        except BrokenPipeError:
            raise  # click leaves quietly.
        except Exception as error:
            limits = "" if isinstance(error, DispatchError) else limits_behind(repr(error))
            if isinstance(error, _CLICKS) or not (
                limits or isinstance(error, DispatchError | OSError)
            ):
                raise
            click.echo(
                f"hpcdispatch: {str(error) or repr(error)}{limits and '.'}{limits}", err=True
            )
            ctx.exit(2 if isinstance(error, UsageError | CodeChangedError) else 1)


@click.group(
    cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="hpcdispatch")
def main() -> None:
    """Run thousands of calls on SLURM or PBS without losing a finished result.

    Exit status: 0 all done, 1 tasks failed or the run stopped, 2 bad usage or input,
    130 interrupted.

    \b
    To complete verbs and flags in bash (or zsh_source, or fish_source):
    eval "$(_HPCDISPATCH_COMPLETE=bash_source hpcdispatch)"
    """
    from hpcdispatch.client.views.terminal import has_colour
    from hpcdispatch.interpreter import collect_rarely

    collect_rarely()
    if not has_colour():
        click.get_current_context().color = False
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)  # A result may be a factorial.
