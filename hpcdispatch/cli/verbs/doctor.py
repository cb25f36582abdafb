import itertools
import sys
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.client.doctor import Doctor, check_connection, scratch_run
from hpcdispatch.client.profiles import profile_at
from hpcdispatch.client.views.terminal import printable
from hpcdispatch.options import checked
from hpcdispatch.units import parse_period

_MARKS = {"ok": "green", "note": "yellow", "FAIL": "red"}
_OF_NO_USE = ("max_jobs", "max_failed_jobs", "on_code_change", "on_end")


@click.command("doctor", cls=flags.SectionedVerb)
@click.argument("folder", default=".", shell_complete=flags.complete_folder)
@flags.remote_python_flag
@click.option(
    "--timeout",
    metavar="TIME",
    default="15m",
    show_default=True,
    help="How long to wait for the job.",
)
@flags.profile_flag
@flags.scheduler_flag
@flags.option_flags(flags.JOB_OPTIONS, flags.RUN_OPTIONS, without=_OF_NO_USE)
def command(
    folder: str, timeout: str, profile: str | None, scheduler: str | None, **given: Any
) -> None:
    """Send one tiny job, and check step by step what a run in FOLDER needs.

    Give it the options that your runs will have. FOLDER may be host:path. It exits with 1 if a
    check fails.

    \b
    hpcdispatch doctor --scheduler slurm --account ab12 --walltime 5m
    """
    seconds = checked("--timeout", parse_period, timeout)
    location = scratch_run(folder, flags.remote_python(), profile)
    chosen = profile_at(location, profile, scheduler)
    doctor = Doctor(
        location.call(chosen.scheduler, {**flags.given(given, flags.JOB_OPTIONS), "max_jobs": 1}),
        chosen.settings({**flags.given(given, flags.RUN_OPTIONS), "max_failed_jobs": 0}),
    )
    has_failed = False
    for mark, words in itertools.chain(check_connection(location), doctor.run(location, seconds)):
        has_failed |= mark == "FAIL"
        indented = printable(words).replace("\n", "\n      ")
        click.echo(f"{click.style(f'{mark:4}', _MARKS[mark], bold=True)}  {indented}")
    sys.exit(has_failed)
