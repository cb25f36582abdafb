#!/usr/bin/env python3
"""Run real task graphs on Slurm while killing, freezing and cancelling their parts at random.

    scripts/isolated scripts/private_slurm.py scripts/chaos.py --faults 500

The seed fixes which faults come and when, though not what the run is doing at that moment.
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

import hpcdispatch as hd

CLIENT = """
import os, sys, time
import hpcdispatch as hd

def note(*words):
    with open("record", "a") as record:
        print(time.time(), os.getpid(), *words, file=record)

def task(i, earlier):
    token, kind = os.urandom(4).hex(), "rank" if hd.current_task().world_size > 1 else "task"
    note("start", i, token, kind)
    time.sleep(0.25)
    note("end", i, token, kind)
    return {"square": i * i, "token": token, "earlier": earlier}

backend, (tasks, nodes, takeover) = sys.argv[1], map(int, sys.argv[2:])
graph, added = hd.TaskGraph(), []
for i in range(tasks):
    options = {3: {"cores": 2}, 7: {"ranks": nodes + 1}}.get(i % 10, {})
    earlier = added[i - 5] if i > 5 and i % 4 == 0 else None
    added.append(graph.add(str(i), task, (i, earlier), **options))
slurm = hd.SLURM(cores=2, nodes=nodes, max_jobs=3 - nodes, walltime="1m", poll_interval=2)
settings = {"backend": backend, "file_latency": 2, "takeover_after": takeover}
with hd.Dispatcher("run", slurm, max_retries=99, **settings) as d:  # A killed slot costs a retry.
    d.run_graph(graph)
"""
#: How to know each part by its command line.
PARTS = {
    "client": "client.py",
    "manager": "hpcdispatch.manager",
    "runner": "--serialized-runner-kwargs",
    "engine worker": "hpcdispatch.engines|start --block --address",
    "slot": "hpcdispatch.runner.slots.process",
}
FAULTS_PER_SWEEP, TAKEOVER, TIMEOUT = 25, 10, 400


class Sweep:
    def __init__(self, folder, backend, tasks, nodes):
        self.folder, self.tasks = folder, tasks
        self.stops = []
        self._seen = {}
        (folder / "client.py").write_text(CLIENT)
        self._argv = [sys.executable, "client.py", backend, *map(str, (tasks, nodes, TAKEOVER))]
        self._start_client()
        while not (folder / "run" / "summary.json").exists():
            time.sleep(0.1)
        self.run = hd.Run(folder / "run")

    def _start_client(self):
        with (self.folder / "client.log").open("a") as log:
            self.client = subprocess.Popen(
                self._argv,
                cwd=self.folder,
                env={**os.environ, "CHAOS_FOLDER": str(self.folder)},
                stderr=log,
            )

    def processes(self, marks=""):
        """Only those that descend from our client, which is how they came by this variable."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if any(mark in command for mark in marks.split("|")):
                    is_ours = process.environ().get("CHAOS_FOLDER") == str(self.folder)
                    found += [process] if is_ours else []
        return found

    def inject_fault(self, chance):
        """Returns what it did, or None if there was no such victim."""
        part = chance.choice([*PARTS, "job"])
        is_freeze, seconds = chance.random() < 0.3, chance.choice([2, TAKEOVER + 5])
        if part == "job":
            jobs = [
                job["id"]
                for job in self.run.status()["jobs"]
                if job["id"] and job["state"] != "ended"
            ]
            if not jobs:
                return None
            subprocess.run(
                ["scancel", *chance.sample(jobs, chance.randint(1, len(jobs)))], check=True
            )
            return "cancel job"
        with suppress(psutil.Error, IndexError):
            victim = chance.choice(self.processes(PARTS[part]))
            victim.send_signal(signal.SIGSTOP if is_freeze else signal.SIGKILL)
            if is_freeze:
                threading.Timer(seconds, _thaw, [victim]).start()
            return f"{'freeze' if is_freeze else 'kill'} {part}"
        return None

    def is_done(self, comes_back):
        """The user comes back, if at all, to a run that has said why it stopped."""
        for row in self.run.results():
            if row["i"] in self._seen or row["status"] == "done":
                assert self._seen.setdefault(row["i"], row["result"]) == row["result"], (
                    "a result changed"
                )
        status = self.run.status()
        state = status["state"]
        if (
            self.client.poll() is not None
            and state != "done"
            and (comes_back or state != "running")
        ):
            self.stops += [] if state == "running" else [(status["reason"] or state).split(".")[0]]
            self._start_client()
        return state == "done"

    def check(self):
        """Against the tasks' own record. Returns how many ran to their end more than once."""
        tokens, last_ended, journalled_by = defaultdict(set), {}, {}
        for line in (self.folder / "record").read_text().splitlines():
            when, slot, event, i, token, kind = line.split()
            if event == "end":
                tokens[int(i)].add(token)
                if kind == "task":  # A rank that ended runs again if another did not.
                    last_ended[slot] = i
                continue
            if slot in last_ended:  # A slot writes its outcome before it starts another task.
                journalled_by.setdefault(last_ended.pop(slot), float(when))
            # A node that was given up may finish a task whose copy is on its way to a frozen one.
            assert float(when) < journalled_by.get(i, float(when)) + TAKEOVER + 6, (
                f"task {i} was lost"
            )
        rows = self.run.results()
        assert [row["i"] for row in rows] == list(range(self.tasks)), "a task is missing"
        repeated = 0
        for i, row in enumerate(rows):
            ranks = row["result"] if isinstance(row["result"], list) else [row["result"]]
            earlier = row["earlier"] and rows[i - 5]["result"]
            for rank in ranks:
                is_right = (rank["square"], rank["earlier"]) == (i * i, earlier)
                assert is_right and rank["token"] in tokens[i], f"wrong: {row}"
            repeated += len(tokens[i]) > len(ranks)
        return repeated

    def leftovers(self):
        self.client.poll()
        names = {path.name for path in (self.folder / "run" / "jobs").iterdir()}
        queued = subprocess.check_output(["squeue", "--me", "-h", "-o%j"], text=True).split()
        return self.processes() or names.intersection(queued)


def _thaw(process):
    with suppress(psutil.Error):
        process.resume()


def _await(condition, complaint):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.5)


def run_with_faults(folder, backend, faults, chance):
    """One sweep, with up to so many faults. Returns a tally."""
    sweep = Sweep(folder, backend, 6 * max(faults, 10), nodes=chance.choice([1, 2]))
    tally = Counter()
    while tally.total() < faults and not sweep.is_done(comes_back=chance.random() < 0.1):
        time.sleep(chance.uniform(0, 3 if backend == "dask" else 5))
        tally.update(filter(None, [sweep.inject_fault(chance)]))
    _await(lambda: sweep.is_done(comes_back=False), f"the run in {folder} hangs")
    _await(lambda: not sweep.leftovers(), f"the run in {folder} left something behind")
    return tally, sweep.check(), sweep.stops


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backends", nargs="+", default=["dask", "ray"])
    arguments = parser.parse_args()
    chance, faults = random.Random(arguments.seed), Counter()
    backends = itertools.cycle(arguments.backends)
    while (left := arguments.faults - faults.total()) > 0:
        folder, backend = Path(tempfile.mkdtemp(prefix="chaos")), next(backends)
        tally, repeated, stops = run_with_faults(
            folder, backend, min(left, FAULTS_PER_SWEEP), chance
        )
        shutil.rmtree(folder)  # After a failed check it stays, to be looked at.
        faults += tally
        print(
            f"{backend}: {tally.total()} faults, {repeated} tasks finished twice, stops: {stops}",
            flush=True,
        )
    print(", ".join(f"{name} {count}" for name, count in sorted(faults.items())))
    print(f"{faults.total()} faults: no result lost or wrong, no hang, nothing left behind.")


if __name__ == "__main__":
    main()
