"""Ending what tasks have left running. Some batch systems lose sight of a daemon."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hpcdispatch.processes import START_FOLDER, kill_marked, our_module
from hpcdispatch.schedulers import BATCH_SYSTEMS

#: All that tasks start inherits this variable, which names their node.
NODE_MARK = "HPCDISPATCH_NODE"
#: In a session of its own, it runs its arguments if its input closes without a line.
_AFTER_A_KILL = 'trap "" TERM USR1; exec 3<&0; (read line <&3 || exec "$@") &'


@contextmanager
def ending_leftovers(mark: str) -> Iterator[None]:
    """Kill the processes with this mark at the end, even if we are killed outright."""
    # A job that a task has submitted inherits the mark too, and may land on this host.
    ids = filter(None, (batch.job_id_variable for batch in BATCH_SYSTEMS))
    marks = {NODE_MARK: mark, **{name: os.environ.get(name) for name in ids}}
    source, sink = os.pipe()
    subprocess.run(
        ["/bin/sh", "-c", _AFTER_A_KILL, "sh", *our_module("runner.leftovers", json.dumps(marks))],
        stdin=source,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=START_FOLDER,
        start_new_session=True,
    )
    os.close(source)
    try:
        yield
    finally:
        kill_marked(marks)
        with suppress(BrokenPipeError):
            os.write(sink, b"\n")


if __name__ == "__main__":
    kill_marked(json.loads(sys.argv[1]))
