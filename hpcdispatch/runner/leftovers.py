"""Removing the processes and temporary files that tasks have left."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from hpcdispatch.file_io import remove_tree
from hpcdispatch.processes import START_FOLDER, kill_marked, our_module
from hpcdispatch.schedulers import BATCH_SYSTEMS
from hpcdispatch.schedulers.user_script import SHOWN_JOB_ID

#: All that tasks start inherits these variables, which name their node and their slot.
NODE_MARK, SLOT_MARK = "HPCDISPATCH_NODE", "HPCDISPATCH_SLOT"
_STEP_MARK, _HAS_STEPS = "HPCDISPATCH_STEP", "has-steps"
#: In a session of its own, it runs its arguments if its input closes without a line.
_AFTER_A_KILL = 'trap "" TERM USR1; exec 3<&0; (read line <&3 || exec "$@") &'


def _is_of_job(environ: Mapping[str, str]) -> bool:
    """A job that a task has submitted inherits the marks too, and may land on this host."""
    names = filter(None, (batch.job_id_variable for batch in BATCH_SYSTEMS))
    shown = environ.get(SHOWN_JOB_ID, "")
    return all(environ.get(name) in (os.environ.get(name), shown) for name in names)


@contextmanager
def removing_leftovers(mark: str) -> Iterator[str]:
    """Yields a folder for temporary files. At the end, even if we are killed outright, that goes
    and so do the processes with this mark. Some batch systems lose sight of a daemon."""
    scratch = tempfile.mkdtemp(prefix="hd")
    source, sink = os.pipe()
    subprocess.run(
        ["/bin/sh", "-c", _AFTER_A_KILL, "sh", *our_module("runner.leftovers", mark, scratch)],
        stdin=source,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=START_FOLDER,
        start_new_session=True,
    )
    os.close(source)
    try:
        yield scratch
    finally:
        _remove(mark, scratch)
        with suppress(BrokenPipeError):
            os.write(sink, b"\n")


def take_step_mark(slot: str) -> bool:
    """Whether job steps were started in this slot since the last call."""
    with suppress(OSError):
        os.rmdir(f"{slot}/{_HAS_STEPS}")  # noqa: PTH106
        return True
    return False


def end_steps(slot: str) -> None:
    """Kill the job steps that were left running in this slot."""
    kill_leftovers({SLOT_MARK: slot, _STEP_MARK: "1"})


def kill_leftovers(marks: Mapping[str, str]) -> None:
    """Kill this job's processes that have inherited these variables."""
    kill_marked(lambda environ: marks.items() <= environ.items() and _is_of_job(environ))


def _remove(mark: str, scratch: str) -> None:
    kill_leftovers({NODE_MARK: mark})
    remove_tree(scratch)


if __name__ == "__main__":
    _remove(*sys.argv[1:])
