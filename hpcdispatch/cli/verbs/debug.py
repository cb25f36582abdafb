import sys
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.client.debug import debug
from hpcdispatch.client.selection import Selection


@click.command("debug")
@flags.run_argument
@flags.selection_flags
def command(run_dir: str, **chosen: Any) -> None:
    """Run one task in this terminal, and open the debugger where it raises.

    It has its stored code, arguments, folder and variables, and goes on from its checkpoint. A
    command is also shown for pasting. Nothing is stored. Of several tasks, it takes the first that
    has failed.

    \b
    hpcdispatch debug run --task T=2.2,L=16
    """
    sys.exit(debug(flags.located(run_dir).check(), Selection(**chosen)))
