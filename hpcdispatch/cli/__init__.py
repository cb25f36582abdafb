"""The command line: a file for each verb."""

from __future__ import annotations

import sys
from typing import Any

import click

import hpcdispatch
from hpcdispatch.cli import cancel, doctor, logs, report, results, resume, script, status, submit
from hpcdispatch.errors import CodeChangedError, DispatchError, UsageError
from hpcdispatch.processes import collect_rarely


class _Verbs(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)
        except BrokenPipeError:
            raise  # click leaves quietly.
        except (DispatchError, OSError) as error:
            click.echo(f"hpcdispatch: {error}", err=True)
            ctx.exit(2 if isinstance(error, UsageError | CodeChangedError) else 1)


@click.group(
    cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(hpcdispatch.__version__, prog_name="hpcdispatch")
def main() -> None:
    """Run thousands of calls on SLURM or PBS without losing a finished result.

    Exit status: 0 all done, 1 tasks failed or the run stopped, 2 bad usage or input,
    130 interrupted.
    """
    collect_rarely()
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)  # A result may be a factorial.


for verb in (submit, script, status, results, logs, resume, cancel, report, doctor):
    main.add_command(verb.command)
