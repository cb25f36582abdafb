"""Tasks for the tests. They keep their own record, in the folder from which they were submitted."""

import os
import time
from pathlib import Path

import hpcdispatch as hd


def note(event, item):
    with Path("record").open("a") as record:
        record.write(f"{event} {item} {os.getpid()}\n")


def noted(event):
    """The items of all such events so far, with repeats."""
    lines = Path("record").read_text().splitlines() if Path("record").exists() else []
    return [int(line.split()[1]) for line in lines if line.startswith(f"{event} ")]


def pid_of(item):
    lines = Path("record").read_text().splitlines()
    return [int(line.split()[2]) for line in lines if line.startswith(f"start {item} ")][-1]


def open_gate():
    Path("gate").touch()


def wait_for_gate():
    while not Path("gate").exists():
        time.sleep(0.05)


def square(i, seconds=0):
    note("start", i)
    time.sleep(seconds)
    note("end", i)
    return i * i


def simulate(i):
    return square(i, seconds=0.5)


def gated(i, first_gated=0):
    """From `first_gated` on, tasks run until the test opens the gate."""
    note("start", i)
    if i >= first_gated:
        wait_for_gate()
    note("end", i)
    return i * i


def gated_after(i, ended):
    """Once so many have ended, the rest wait for the gate. Short tasks start in no fixed order."""
    note("start", i)
    if not Path("gate").exists() and len(noted("end")) >= ended:
        note("held", i)
        wait_for_gate()
    note("end", i)
    return i * i


def use_up_job(i, count=1):
    """Each of the first `count` tasks ends just after its job's warning. Returns that job."""
    note("start", i)
    while i < count and not hd.current_task().stopping:
        time.sleep(0.05)
    return os.environ["HPCDISPATCH_JOB_ID"]


def fail_on(i, bad):
    note("start", i)
    if i in bad:
        raise ValueError(f"{i} is bad")
    return i
