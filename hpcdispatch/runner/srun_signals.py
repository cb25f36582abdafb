"""Signalling the tasks under an `srun`, which answers most signals by killing them."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from contextlib import suppress

import psutil

_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


def deliver(process: psutil.Process, number: int) -> None:
    if process.name() == "srun" and number not in _FORWARDED:
        with suppress(OSError, subprocess.SubprocessError, KeyError):
            listing = _ask("scontrol", "--oneliner", "show", "step", os.environ["SLURM_JOB_ID"])
            if steps := re.findall(rf"StepId=(\S+) .*SrunHost:Pid=\S+:{process.pid}\b", listing):
                _ask("scancel", f"--signal={int(number)}", *steps)
                return
    process.send_signal(number)


def _ask(*argv: str) -> str:
    return subprocess.run(argv, capture_output=True, text=True, check=True, timeout=20).stdout
