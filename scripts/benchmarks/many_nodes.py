"""The head's cost for each node: real runners and engine workers, whose slots only pretend.

Jobs run this module in place of the runner's.
"""

import pickle
import shlex
import sys
import time
from multiprocessing import Pipe
from pathlib import Path
from types import SimpleNamespace

import hpcdispatch as hd
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.records import Outcome, Verdict
from hpcdispatch.resources import Demand
from hpcdispatch.runner import main, runner
from hpcdispatch.runner.exchange import ExchangeServer
from hpcdispatch.runner.slots.binding import Binding
from hpcdispatch.runner.slots.handle import Slot
from hpcdispatch.runner.slots.messages import BatchDone

from benchmarks import work
from benchmarks.trial import await_tasks, cpu_seconds, manager, peak_mebibytes, timed

SLOTS = 128


class PretendSlot(Slot):
    """It has no process. A task's argument is its length, and its result."""

    child = SimpleNamespace(process=SimpleNamespace(pid=0), reap=lambda: None, signal=lambda _: 0)
    gauge = SimpleNamespace(reading=lambda: [0])
    submission, started, since, tasks_run = None, 0, 0, 0
    progress = printed = blocked_since = idle_since = None
    is_busy = needs_restart = False

    def __init__(self, settings, changes, output):
        self.changes, self.batch, self.binding = changes, [], Binding(Demand(), [], [])
        self._journal = JournalWriter(Path(settings.journal))
        self.connection, self._silent_end = Pipe()

    def run(self, submission, batch, binding, node, now):
        self.submission, self.batch, self.binding = submission, batch, binding
        self.is_busy, self.started, self.since = True, 1, now
        [self._seconds], _ = pickle.loads(batch[0].arguments)

    def observe(self, now):
        return False

    def revoke(self, now):
        return []

    def messages(self):
        if self.is_busy and time.monotonic() >= self.since + self._seconds:
            [task], seconds = self.batch, self._seconds
            value, started = pickle.dumps(seconds), time.time() - seconds
            self._journal.append(Outcome(task.attempt, Verdict.DONE, value, started, seconds))
            yield BatchDone(1, seconds)

    def dismiss(self):
        self.child = SimpleNamespace(process=SimpleNamespace(poll=lambda: 0))

    def kill(self):
        self._journal.close()


class CountedExchange(ExchangeServer):
    def answer(self, reply, now):
        super().answer(reply, now)
        with Path("exchanges").open("a") as tally:
            tally.write(".")


def heads_cost(backend, nodes, seconds):
    """With tasks of a minute on average, whose first ends are spread evenly."""

    def counts():
        exchanges, done = Path("exchanges").stat().st_size, run.status()["tasks"]["done"]
        return cpu_seconds(*processes), exchanges, done

    def watch(before):
        time.sleep(seconds)
        while counts()[1] == before[1]:
            time.sleep(0.1)

    python = Path("python").resolve()
    python.write_text(f'#!/bin/sh\nshift 2\nexec {shlex.quote(sys.executable)} -m {__name__} "$@"')
    python.chmod(0o755)
    # Ray gives up on nodes that all start at once on two cores, so each waits for its turn.
    gap = 4 if backend == "ray" else 0
    in_turn = f"n=${{HPCDISPATCH_JOB##*/hd}}; sleep $(( (${{n%%-*}} - 1) * {gap} ))"
    pool, cores = hd.Local(cores=SLOTS, max_jobs=nodes, python=python, setup=in_turn), nodes * SLOTS
    lengths = (30 + 60 * (i * 0.618034 % 1) for i in range(300 * cores // seconds))
    with hd.Dispatcher("run", pool, backend=backend, progress=False) as d:
        d.map(work.nap, (length * seconds / 30 for length in lengths))
        run = hd.Run("run")
        await_tasks(lambda tasks: tasks["running"] > 0.95 * cores and tasks["done"] > cores / 2)
        processes = manager()
        before = counts()
        elapsed, _ = timed(watch, before)
        cpu, exchanges, done = (b - a for a, b in zip(before, counts(), strict=True))
        peak = peak_mebibytes(*processes)
        d.cancel()
    return {
        "tasks/s": done / elapsed,
        "exchanges/s": exchanges / elapsed,
        "% of a core": 100 * cpu / elapsed,
        "ms an exchange": 1000 * cpu / exchanges,
        "manager's MiB": peak,
    }


if __name__ == "__main__":
    runner.Slot, runner.ExchangeServer = PretendSlot, CountedExchange
    main.main()
