"""A manager as clients and runners start it: see `journal.launcher`."""

import os
import signal
import sys
import traceback
from contextlib import suppress

from hpcdispatch.file_io import storage_advice
from hpcdispatch.interpreter import block_heavy_imports, collect_rarely, without_colours
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import HeldLease
from hpcdispatch.journal.stop_note import leave_stop_note
from hpcdispatch.limits import limits_behind
from hpcdispatch.manager.watchdog import Watchdog
from hpcdispatch.retries import retried
from hpcdispatch.settings import RunSettings

if __name__ == "__main__":
    collect_rarely()
    signal.signal(signal.SIGUSR1, lambda *_: None)  # A job's warning may go to every process.
    run_dir, number, starts, node = sys.argv[1:]
    try:
        directory = RunDirectory(run_dir)
        retried(os.chdir)(run_dir)  # Jobs are submitted from here.
        held_lease = HeldLease.claim(directory, int(number), int(starts))
    except OSError as error:
        sys.exit(f"The run directory cannot be written: {error}. {storage_advice(error)}.")
    if held_lease:
        log = retried(os.open)(held_lease.lease.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        watchdog = Watchdog()
        watchdog.check(RunSettings().takeover_after)
        held_lease.on_beat = watchdog.check

        try:
            # Imported only now, so that a manager that dies of an import is counted and has a log.
            with without_colours():
                from hpcdispatch.manager.loop import ManagerLoop

            loop = ManagerLoop(held_lease, inside=node or None)
            if scaled := loop.state.scaled:  # A Cluster's head loads the graphs that it is sent.
                os.chdir(scaled.directory)
                sys.path[:1] = scaled.path
            else:
                block_heavy_imports()
            loop.serve()
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
            where = f"{why}.{limits_behind(why)} See {held_lease.lease.log}."
            leave_stop_note(directory, f"The last manager failed with {where}")
            with suppress(OSError):
                traceback.print_exc()
        # Engines and hung scheduler commands leave threads that would delay a normal exit.
        os._exit(0)
