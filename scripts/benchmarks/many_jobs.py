"""The real manager and its journal, with a simulated clock, queue, engine and nodes.

The clock moves on by the time that each of the manager's steps really takes, and by its rest.
"""

import heapq
import itertools
import os
import random
import time
from collections import Counter, deque
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import psutil

import hpcdispatch as hd
from hpcdispatch.client.location import Location
from hpcdispatch.client.run_config import make_config
from hpcdispatch.engines.messages import WAKE, Reply, Request
from hpcdispatch.interpreter import allow_many_files, collect_rarely
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import HeldLease
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.manager import loop
from hpcdispatch.manager.io.scheduler_client import SchedulerClient
from hpcdispatch.processes import ProcessId
from hpcdispatch.resources import Room, Size
from hpcdispatch.runner.slots.batching import BatchSizer, reply_gap
from hpcdispatch.schedulers.queue import Report, Submitted
from hpcdispatch.settings import RunSettings

from benchmarks.trial import peak_mebibytes

SLOTS, TASK_SECONDS, WALLTIME, WARNING, POLL_INTERVAL = 128, 60, 4 * 3600, 300, 60


class Node:
    def __init__(self, world, name, time_left):
        self.world, self.name, self.ends_at = world, name, world.now + time_left
        self.is_leaving = self.has_left = self.has_news = False
        self.running, self.queue, self.sizer = [], deque(), BatchSizer()
        self.free_slots = list(range(SLOTS))
        self.request, self.answered_at = None, 0
        self.folder = world.directory.job(name)
        self.journal = JournalWriter(self.folder.journal("0"))
        self.journal.append(r.Hello(world.process, name, Size(SLOTS)))

    def receive(self, message, answer):
        if message == WAKE:
            self.due = 0
        else:
            self.request, self.answer = msgspec.msgpack.decode(message, type=Request), answer
            self.due = self.world.now + self.request.max_wait
            if work := self.request.work:
                self.journal.append(r.Assigned([each.attempt for each in work]))
                self.queue += (each.attempt for each in work)
                self._start(self.world.now)

    def _start(self, when):
        while self.queue and self.free_slots and not self.is_leaving:
            attempt, slot = self.queue.popleft(), self.free_slots.pop()
            self.journal.append(r.BatchStarted(slot, [attempt.key], False))
            seconds = self.world.random.uniform(0.5, 1.5) * TASK_SECONDS
            heapq.heappush(self.running, (when + seconds, slot, seconds, attempt))

    def step(self, now):
        while self.running and self.running[0][0] <= now:
            when, slot, seconds, attempt = heapq.heappop(self.running)
            done = r.Outcome(attempt, r.Verdict.DONE, bytes(20), when - seconds, seconds, 10**8)
            self.journal.append(done)
            self.sizer.learn(1, seconds)
            self.free_slots.append(slot)
            self.has_news = True
            self._start(when)
        if now >= self.ends_at - WARNING and not self.is_leaving:
            self.is_leaving = self.has_news = True
            self.journal.append(r.Leaving(r.Cause.WALLTIME))
        if self.is_leaving and self.queue:
            self.journal.append(r.Returned([self.queue.pop().key for _ in range(len(self.queue))]))
        if self.is_leaving and not self.running:
            self.journal.append(r.Left())
            self.journal.close()
            (self.folder.path / "exit.0").touch()
            self.has_left, self.due = True, 0
        if self.request:
            free = 0 if self.is_leaving else len(self.free_slots)
            gap = reply_gap(self.request.interval, free / SLOTS)
            if now >= self.due or (self.has_news and now >= self.answered_at + gap):
                self._reply(now, free)

    def _reply(self, now, free):
        with self.journal.path.open("rb") as file:
            file.seek(self.request.offset)
            news = file.read()
        prefetch = self.sizer.prefetch_count(SLOTS, self.request.interval) - len(self.queue)
        prefetch = 0 if self.is_leaving else max(0, prefetch)
        reply = Reply(news, Room(free), prefetch, self.ends_at - now, False, ("node", 1))
        self.answer.set_result(msgspec.msgpack.encode(reply))
        self.request, self.answered_at, self.has_news = None, now, False
        self.world.tally["exchanges"] += 1


class World:
    """It plays the queue, and the engine's head."""

    def __init__(self, jobs):
        self.now, self.random, self.process = (
            time.monotonic(),
            random.Random(0),
            ProcessId.of(os.getpid()),
        )
        self.directory = RunDirectory("run").create()
        self.nodes, self.mail, self.tally = {}, [], Counter()
        # The first jobs are of all ages, as in a run that has gone on for hours.
        ages = (self.random.uniform(0, WALLTIME - WARNING) for _ in range(jobs))
        self._ages = itertools.chain(ages, itertools.repeat(0))
        self._submitted = []

    def submit(self, name, script, after, avoid):
        self._submitted.append(name)
        return Submitted(name)

    def poll(self, ids):
        self.tally["polls"] += 1
        ended = Report(r.JobState.ENDED, "COMPLETED", r.JobEnd.OTHER)
        live = {*self.nodes, *self._submitted}
        return {id_: Report(r.JobState.RUNNING) if id_ in live else ended for id_ in ids}

    def members(self):
        return {f"{name}/0/1" for name in self.nodes}

    def call(self, member, message):
        self.mail.append((member.partition("/")[0], message, answer := Future()))
        return answer

    def step(self):
        while self._submitted:
            name = self._submitted.pop()
            self.nodes[name] = Node(self, name, WALLTIME - next(self._ages))
        for name, message, answer in self.mail:
            if node := self.nodes.get(name):
                node.receive(message, answer)
        self.mail.clear()
        for node in list(self.nodes.values()):
            node.step(self.now)
            if node.has_left:
                del self.nodes[node.name]
                self.tally["jobs that ended"] += 1


class PromptClient(SchedulerClient):
    def send(self, request):
        answer = Future()
        answer.set_result(self.run(request))
        self._under_way[answer] = request


def _add_tasks(directory, jobs, count):
    pool = hd.SLURM(
        cores=SLOTS, walltime=f"{WALLTIME}s", max_jobs=jobs, poll_interval=POLL_INTERVAL
    )
    journal = JournalWriter(directory.clients[directory.clients.claim_next()] / "journal")
    submission = r.Submission((1, 0), "f", r.Code(b"", b"", "", [], ""), {}, [], b"", {}, b"")
    config = make_config(Location(directory), [pool], RunSettings(), is_used=False)
    journal.append(config, submission)
    for _ in range(count // 2000 + 1):
        keys = [os.urandom(r.KEY_BYTES) for _ in range(2000)]
        journal.append(r.Added((1, 0), 0, keys, [bytes(20)] * len(keys)))
    journal.append(r.Disconnected())


def manage(jobs, minutes):
    """Measured for so many minutes, from when every job has finished its first tasks."""
    allow_many_files()
    collect_rarely()
    world = World(jobs)
    _add_tasks(world.directory, jobs, jobs * SLOTS * (minutes + 5))
    head_server = SimpleNamespace(head=lambda: world, is_outdated=False)
    with (
        patch.multiple(loop, SchedulerClient=PromptClient, HeadServer=lambda *_, **__: head_server),
        patch("hpcdispatch.manager.io.scheduler_client.queue_of", lambda *_: world),
    ):
        manager = loop.ManagerLoop(HeldLease.claim(world.directory, 1, 1), inside=None)

        def run_until(condition):
            world.tally.clear()
            while not condition():
                began, cpu = time.perf_counter(), time.process_time()
                assert manager.step(world.now)
                world.tally["cpu"] += time.process_time() - cpu
                rest = max(loop.rest_after_step(len(world.nodes), 0), 0.005)
                world.now += (seconds := time.perf_counter() - began + rest)
                world.tally["seconds"] += seconds
                world.tally["busy"] += seconds * sum(len(n.running) for n in world.nodes.values())
                world.step()
            return world.tally

        ramp = run_until(lambda: len(world.nodes) == jobs)["seconds"]
        run_until(lambda: world.tally["seconds"] > 1.5 * TASK_SECONDS)
        tally = run_until(lambda: world.tally["seconds"] > 60 * minutes)
    assert manager.state.table.totals["waiting"] > jobs * SLOTS, "work did not wait to the end"
    seconds = tally["seconds"]
    return {
        "seconds to submit all": ramp,
        "% of a core, without the head": 100 * tally["cpu"] / seconds,
        "% of cores busy": 100 * tally["busy"] / seconds / (jobs * SLOTS),
        "polls an interval": tally["polls"] / (seconds / POLL_INTERVAL),
        "exchanges/s": tally["exchanges"] / seconds,
        "jobs that ended": tally["jobs that ended"],
        "tasks": len(manager.state.table),
        "MiB": peak_mebibytes(psutil.Process()),
    }
