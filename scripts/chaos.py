#!/usr/bin/env python3
"""Run real task graphs on the test bed, while their processes are killed or frozen, their jobs
cancelled, their caches damaged, and their hosts stalled, cut off or given file system errors at
random. It needs root.

    scripts/chaos.py --faults 250

The seed fixes which faults come and when, though not what the run is doing at that moment.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from stored_run import harm

import hpcdispatch as hd

from chaos_checks import IN_FLIGHT, JournalWatch, check_results
from private_hosts import private_hosts

CLIENT = """
import os, socket, sys, time
import hpcdispatch as hd

def note(*words):
    with open(os.environ["CHAOS_FOLDER"] + "/record", "a") as record:
        print(time.time(), f"{socket.gethostname()}:{os.getpid()}", *words, file=record)

def task(i, earlier):
    token, kind = os.urandom(4).hex(), "rank" if hd.current_task().world_size > 1 else "task"
    note("start", i, token, kind)
    time.sleep(0.25)
    note("end", i, token, kind)
    return {"square": i * i, "token": token, "earlier": earlier}

backend, manager, (tasks, nodes, takeover, cache) = *sys.argv[1:3], map(int, sys.argv[3:])
graph, added = hd.TaskGraph(), []
for i in range(tasks):
    options = {3: {"cores": 2}, 7: {"ranks": nodes + 1}}.get(i % 10, {})
    earlier = added[i - 5] if i > 5 and i % 4 == 0 else None
    added.append(graph.add(str(i), task, (i, earlier), **options))
slurm = hd.SLURM(cores=2, nodes=nodes, max_jobs=3 - nodes, walltime="1m", poll_interval=2)
settings = dict(backend=backend, manager=manager, file_latency=cache, takeover_after=takeover)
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
FAULTS_PER_SWEEP, TAKEOVER, TIMEOUT = 25, 10, 600


class Sweep:
    """One run in the shared folder. Its script, log and tasks' record lie beside that."""

    def __init__(self, hosts, arguments, chance):
        self.hosts, self.folder, self.run = hosts, hosts.folder.parent, hosts.folder / "run"
        self.stops = []
        self._chance, self._seen = chance, {}
        (self.folder / "record").touch()
        (script := self.folder / "client.py").write_text(CLIENT)
        self._words = [f"CHAOS_FOLDER={self.folder}", sys.executable, script, *map(str, arguments)]
        self._start_client()
        _await((self.run / "summary.json").exists, f"the run in {self.folder} does not start")

    def _start_client(self):
        host = self._chance.choice([self.hosts.login, self.hosts.login2])
        with (self.folder / "client.log").open("a") as log:
            self.client = subprocess.Popen(self.hosts.argv(host, *self._words), stderr=log)

    def processes(self, marks=""):
        """Each with its host. Only ours, which came by this variable through our client."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                command = " ".join(process.cmdline())
                is_part = any(mark in command for mark in marks.split("|"))
                if is_part and process.environ().get("CHAOS_FOLDER") == str(self.folder):
                    found += [(process, host) for host in self.hosts.all if host.has(process.pid)]
        return found

    def await_progress(self):
        """Until another task starts or ends, or for half a minute."""
        record, deadline = self.folder / "record", time.monotonic() + 30
        length = record.stat().st_size
        while record.stat().st_size == length and time.monotonic() < deadline:
            time.sleep(0.1)

    def jobs(self):
        return self.hosts.ask("squeue", "-h", "-o%i").split()

    def is_done(self, comes_back):
        """The user comes back, if at all, to a run that has said why it stopped."""
        for row in hd.Run(self.run).results():
            if row["i"] in self._seen or row["status"] == "done":
                first = self._seen.setdefault(row["i"], row["result"])
                assert first == row["result"], f"a result changed in {self.folder}"
        if self.client.poll() is None:
            return False
        asked = self.hosts.ask(sys.executable, "-m", "hpcdispatch", "status", "run", "--json")
        state = (status := json.loads(asked))["state"]
        if state != "done" and (comes_back or state != "running"):
            self.stops += [] if state == "running" else [(status["reason"] or state).split(".")[0]]
            self._start_client()
        if state == "done":
            assert "purged" not in str(status["damage"]), f"a false alarm in {self.folder}"
        return state == "done"


class Faults:
    """Injects faults. Those that last are ended by a thread of their own."""

    def __init__(self, sweep, chance, longest, threads):
        self._sweep, self._chance, self._longest, self._threads = sweep, chance, longest, threads
        self._faulty_hosts = {}
        #: The host, the beginning and the end of each fault that lasts.
        self._delays = []
        self.endings = []

    def inject(self):
        """Returns what it did, or None if there was no such victim."""
        kind = self._chance.choice([*PARTS, "job", "stall", "errors", "cut", "cache"])
        seconds = self._chance.choice([2, self._longest])
        with suppress(psutil.Error, IndexError):
            if kind == "job":
                return self._cancel_jobs()
            if kind == "cache":
                return self._harm_caches()
            if kind in PARTS:
                return self._harm_process(kind, seconds)
            return self._harm_host(kind, seconds)

    def was_held_up(self, host, when):
        spans = (span for name, *span in self._delays if name == host)
        return any(began <= when + IN_FLIGHT and when <= ended for began, ended in spans)

    def _cancel_jobs(self):
        if jobs := self._sweep.jobs():
            chosen = self._chance.sample(jobs, self._chance.randint(1, len(jobs)))
            self._sweep.hosts.ask("scancel", *chosen)
        return "cancel job" if jobs else None

    def _harm_caches(self):
        for name in ("snapshot", "summary.json"):
            harm(self._sweep.run / name, self._chance)
        return "harm caches"

    def _harm_process(self, part, seconds):
        victim, host = self._chance.choice(self._sweep.processes(PARTS[part]))
        if self._chance.random() < 0.3:
            self._keep_up(_frozen(victim), host, seconds)
            return f"freeze {part}"
        victim.kill()
        return f"kill {part}"

    def _harm_host(self, kind, seconds):
        _, host = self._chance.choice(self._sweep.processes("|".join(PARTS.values())))
        if host in self._faulty_hosts and not self._faulty_hosts[host].done():
            return None
        error, one_in = self._chance.choice(["EIO", "ESTALE"]), self._chance.choice([1, 3, 20])
        fault = {
            "stall": host.stalled,
            "errors": lambda: host.failing(error, one_in=one_in),
            "cut": lambda: self._sweep.hosts.cut(host),
        }[kind]()
        self._faulty_hosts[host] = self._keep_up(fault, host, seconds)
        return kind

    def _keep_up(self, fault, host, seconds):
        (stack := ExitStack()).enter_context(fault)
        self._delays.append((host.name, time.time(), time.time() + seconds))
        self.endings.append(self._threads.submit(lambda: (time.sleep(seconds), stack.close())))
        return self.endings[-1]


@contextmanager
def _frozen(process):
    process.suspend()
    yield
    with suppress(psutil.Error):
        process.resume()
        if (parent := process.parent()).name() == "nsenter":  # Which stops when its child does.
            parent.resume()


@contextmanager
def _watching(journals, threads):
    over = threading.Event()

    def watch():
        while not over.wait(0.2):
            journals.look()

    watcher = threads.submit(watch)
    try:
        yield
    finally:
        over.set()
    watcher.result()


def _await(condition, complaint):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(1)


def run_with_faults(folder, backend, manager, count, chance, cache=5):
    """One sweep, with up to so many faults. Returns a tally of those, the sweep's stops, and the
    figures of `check_results`."""
    tasks, tally, longest = 8 * max(count, 10), Counter(), TAKEOVER + cache + 5
    arguments = backend, manager, tasks, chance.choice([1, 2]), TAKEOVER, cache
    (folder / "shared").mkdir()
    with private_hosts(folder / "shared", cache=cache) as hosts, ThreadPoolExecutor(30) as threads:
        sweep = Sweep(hosts, arguments, chance)
        faults, journals = Faults(sweep, chance, longest, threads), JournalWatch(sweep.run)
        with _watching(journals, threads):
            while tally.total() < count and not sweep.is_done(comes_back=chance.random() < 0.1):
                if chance.random() < 0.3:  # Or most faults would meet a run that is recovering.
                    sweep.await_progress()
                time.sleep(chance.uniform(0, 3))
                tally.update(filter(None, [faults.inject()]))
            for ending in faults.endings:
                ending.result()
            _await(lambda: sweep.is_done(comes_back=False), f"the run in {folder} hangs")
            left = f"the run in {folder} left something behind"
            _await(lambda: not (sweep.processes() or sweep.jobs()), left)
    accepted_at = journals.check(faults.was_held_up)
    assert accepted_at, "no acceptance was seen"
    figures = check_results(sweep.run, folder / "record", tasks, accepted_at, 2 * longest)
    return tally, sweep.stops, *figures


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=int, default=5, help="seconds; also the file_latency")
    parser.add_argument("--backends", nargs="+", default=["dask", "ray"])
    parser.add_argument("--managers", nargs="+", default=["here", "job"])
    arguments = parser.parse_args()
    if os.geteuid():
        sys.exit("Run this as root.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    chance, faults = random.Random(arguments.seed), Counter()
    kinds = list(itertools.product(arguments.backends, arguments.managers))
    kinds = itertools.cycle(chance.sample(kinds, len(kinds)))
    while (left := arguments.faults - faults.total()) > 0:
        folder, (backend, manager) = Path(tempfile.mkdtemp(prefix="chaos")), next(kinds)
        tally, stops, repeated, late = run_with_faults(
            folder, backend, manager, min(left, FAULTS_PER_SWEEP), chance, arguments.cache
        )
        shutil.rmtree(folder)  # After a failed check it stays, to be looked at.
        faults += tally
        print(
            f"{backend}, manager {manager}: {tally.total()} faults, {repeated} tasks finished "
            f"twice, {late} started after acceptance, stops: {stops}",
            flush=True,
        )
    print(", ".join(f"{name} {count}" for name, count in sorted(faults.items())))
    print(f"{faults.total()} faults: no result lost or wrong, no hang, nothing left behind.")


if __name__ == "__main__":
    main()
