#!/usr/bin/env python3
"""Drive the manager's core through seeded schedules of faults, with a fake clock and queue.

scripts/simulate.py 100000        # that many schedules
scripts/simulate.py --seed 1234   # one, printing every record
"""

import argparse
import itertools
import random
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field

from stored_run import StoredRun, describe

from hpcdispatch.engines.messages import Reply
from hpcdispatch.journal import records as r
from hpcdispatch.journal.records import JobEnd
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Status
from hpcdispatch.manager.core import messages as m
from hpcdispatch.manager.core.step import ManagerCore
from hpcdispatch.resources import Demand, Room, Size
from hpcdispatch.schedulers import limits_of
from hpcdispatch.schedulers.queue import FORGOTTEN, QueueError, RefusedError, Report, Submitted

TICK, WALLTIME, WARNING, TAKEOVER, POLL_INTERVAL = 10, 200, 20, 60, 30
BAD_DISK = "OSError: [Errno 5] Input/output error"
#: What each kind of task should come to, whatever happens around it.
VERDICTS = {
    "good": r.Verdict.DONE,
    "raises": r.Verdict.RAISED,
    "deadly": r.Verdict.JOB_DIED,
    "endless": r.Verdict.OUTGREW_JOB,
}


@dataclass
class Task:
    kind: str
    seconds: float
    options: dict = field(default_factory=dict)
    needs: list = field(default_factory=list)
    name: str = "f"
    error: str = "ValueError: raised"
    #: The MiB that it really uses.
    memory: int = 0
    #: How long it takes to fail on a bad host.
    seconds_if_bad: float = 1

    @property
    def demand(self):
        return Demand.of(self.options)


@dataclass
class Runner:
    """A node: it runs tasks, and writes a journal that other hosts see late."""

    world: "World"
    job: "Job"
    host: str
    journal: list = field(default_factory=list)
    running: dict = field(default_factory=dict)
    leaving: bool = False
    is_alive: bool = True
    frozen_until: float = 0
    cut_until: float = 0

    def write(self, record):
        self.journal.append(record)

    @property
    def answers(self):
        return self.is_awake and self.world.now >= self.cut_until

    @property
    def is_awake(self):
        return self.is_alive and self.world.now >= self.frozen_until and not self.job.is_suspended

    @property
    def is_early(self):
        return self.world.now <= self.job.started_at + 2 * TICK

    @property
    def is_bad(self):
        return self.host in self.world.fail_tasks

    def receive(self, exchanges):
        self.take([work for each in exchanges for work in each.work])
        if keys := [key for each in exchanges for key in each.drop]:
            self.drop(keys)
        if any(each.dismiss for each in exchanges):
            self.leave(r.Cause.DISMISSED, at_once=False)

    def take(self, work):
        if work:
            self.write(r.Assigned([each.attempt for each in work]))
        for each in work:
            key, task = each.attempt.key, self.world.task(each.attempt.key)
            if self.leaving:
                self.write(r.Returned([key]))
                continue
            demand = task.demand._replace(scale=each.scale).on(self.job.size)
            assert self.room().count(demand), "a node was given more than it has room for"
            self.world.note_start(key)
            slot = min(set(range(self.job.size.cores)) - self.running.keys())
            self.write(r.BatchStarted(slot, [key], self.is_early))
            seconds = task.seconds_if_bad if self.is_bad else task.seconds
            self.running[slot] = each, demand, self.world.now + seconds

    def drop(self, keys):
        self.running = {
            slot: each for slot, each in self.running.items() if each[0].attempt.key not in keys
        }
        self.write(r.Returned(keys))

    def room(self):
        room = Room() if self.leaving else self.job.size.room()
        for _, demand, _ in () if self.leaving else self.running.values():
            room.take(demand, room.choose_gpus(demand))
        return room

    def step(self):
        for slot, (work, demand, ends_at) in list(self.running.items()):
            task, rank = self.world.task(key := work.attempt.key), r.split_key(work.attempt.key)[1]
            # When rank 0 fails, the others are stuck.
            if self.world.now < ends_at or (rank and task.kind != "good" and not self.is_bad):
                continue
            if task.kind == "deadly" and not self.is_bad:
                self.job.kill(JobEnd.OTHER)
                return
            del self.running[slot]
            self.write(outcome := self.outcome(task, work, demand))
            if outcome.verdict is r.Verdict.DONE:
                self.world.finished.setdefault(key, self)
        self.write(r.Heartbeat())
        time_left = self.job.started_at + self.job.size.walltime - self.world.now
        if self.job.name in self.world.marked:
            self.leave(r.Cause.TERMINATED, at_once=True)
        elif time_left <= WARNING or self.leaving:
            self.leave(r.Cause.WALLTIME, at_once=time_left <= TICK)

    def outcome(self, task, work, demand):
        outcome = r.Outcome(work.attempt, r.Verdict.RAISED, self.world.random.randbytes(4))
        room = self.job.size.memory_for(demand)
        outcome.peak_memory = min(task.memory, room) * 2**20
        if self.is_bad or task.kind == "raises":
            outcome.error = BAD_DISK if self.is_bad else task.error
        elif task.memory <= room:
            outcome.verdict = r.Verdict.DONE
        elif demand.cores < self.job.size.cores:
            outcome.verdict, outcome.next_scale = r.Verdict.OUT_OF_MEMORY, 2 * work.scale
        else:
            outcome.verdict, outcome.error = r.Verdict.CRASHED, "killed"
        return outcome

    def leave(self, cause, at_once):
        if not self.leaving:
            self.leaving = True
            self.write(r.Leaving(cause))
        if at_once or not self.running:
            self.write(r.Left())
            self.is_alive = False


@dataclass
class Job:
    world: "World"
    name: str
    id: str
    starts_at: float
    size: Size
    #: Those that it may have, in the order in which the queue hands them out.
    allowed: list
    hosts: list = field(default_factory=list)
    started_at: float = 0
    runners: list = field(default_factory=list)
    end: JobEnd | None = None
    exit_status: int | None = None
    is_suspended: bool = False

    def step(self):
        now = self.world.now
        if self.is_suspended:
            self.started_at += TICK
            return
        if not (self.end or self.runners) and now >= self.starts_at:
            self.started_at = now
            self.start()
        for runner in self.runners:
            if runner.is_awake:
                runner.step()
        if self.runners and not self.end:
            if not any(runner.is_alive for runner in self.runners):
                self.end, self.exit_status = JobEnd.OTHER, 0
            elif now > self.started_at + self.size.walltime:
                self.kill(JobEnd.WALLTIME)

    def start(self):
        taken = Counter(
            host for job in self.world.jobs.values() if not job.end for host in job.hosts
        )
        self.hosts = sorted(self.allowed, key=taken.__getitem__)[: self.size.nodes]
        if not self.world.fail_jobs.isdisjoint(self.hosts):
            self.end, self.exit_status = JobEnd.OTHER, 1
            return
        self.runners = [Runner(self.world, self, host) for host in self.hosts]
        size = Size(self.size.cores, self.size.memory, self.size.gpus)
        for runner in self.runners:
            runner.write(r.Hello(self.world.process, self.id, size, host=runner.host))

    def files(self):
        begun_on = self.world.fail_jobs.intersection(self.hosts) or self.hosts
        hosts = {str(i): host for i, host in enumerate(self.hosts) if host in begun_on}
        return r.JobFiles(exit_status=self.exit_status, hosts=hosts)

    def kill(self, end):
        self.end = self.end or end
        for runner in self.runners:
            runner.is_alive = False

    def terminate(self, end):
        for runner in self.runners:
            if runner.is_awake:
                runner.leave(r.Cause.TERMINATED, at_once=True)
                self.exit_status = 0
        self.kill(end)

    def report(self):
        if self.end:
            host = self.hosts[0] if len(self.hosts) == 1 else ""
            return Report(r.JobState.ENDED, self.end.name, self.end, host=host)
        state = r.JobState.RUNNING if self.runners else r.JobState.PENDING
        limit, nodes = self.size.walltime, len(self.hosts)
        return Report(state, is_suspended=self.is_suspended, time_limit=limit, nodes=nodes)


class View:
    """A host's cache of the file system. What it has once seen stands for up to the latency."""

    def __init__(self, world):
        self.world, self._cached = world, {}

    def look(self, name, truth):
        if self.world.now >= self._cached.get(name, (0,))[0]:
            lifetime = self.world.random.choice([0, self.world.latency])
            self._cached[name] = self.world.now + lifetime, truth
        return self._cached[name][1]


class Manager:
    """The real core, in a loop that talks to the fake world."""

    def __init__(self, world, own_node=None):
        self.world, self.state = world, world.replay()
        token = f"{next(world.manager_numbers):06x}"
        self.core = ManagerCore(
            self.state, world.now, limits_of=limits_of, token=token, own_node=own_node
        )
        self.answers, self.offsets, self.polled_at = [], Counter(), Counter()
        self.unsent, self.is_over = defaultdict(list), False
        self.view = world.random.choice(world.views)

    def step(self):
        """Returns False if it is killed."""
        world, now, answering = self.world, self.world.now, []
        records, requests, self.is_over = self.core.step(self.observe(answering), now, now)
        world.journal(records)
        if world.fault(0.02):
            return False  # Between its decisions and its actions.
        self.answers = []
        for request in requests:
            if isinstance(request, m.Poll):
                self.check_poll(request.jobs[0].pool)
            if isinstance(request, m.Exchange):
                self.unsent[request.job, request.node].append(request)
            elif isinstance(request, m.ReadLog):
                self.answers.append(m.Answer(request, f"the log of {request.job.name}"))
            elif not isinstance(request, m.Wake):  # Here a node replies at every tick anyway.
                self.answers.append(m.Answer(request, world.run(request)))
        for place, runner in answering:
            if world.fault(0.005):
                return False  # With a gang half sent out.
            if runner.answers:
                runner.receive(self.unsent.pop(place, []))
        return not world.fault(0.02)

    def observe(self, answering):
        yield from self.answers
        for name in [name for name, job in self.core.jobs.items() if not job.is_settled]:
            job = self.world.jobs.get(name)
            for index, runner in enumerate(job.runners if job else ()):
                place = name, str(index)
                length = self.view.look(place, len(runner.journal))
                records = runner.journal if runner.answers else runner.journal[:length]
                if not records:
                    continue
                yield m.NodeRecords(*place, news := records[self.offsets[place] :])
                self.check_accepted(news)
                self.offsets[place] += len(news)
                if runner.answers:
                    reply = Reply(b"", runner.room(), 0, None, runner.is_early, ("host", 1))
                    yield m.NodeReply(*place, reply)
                    answering.append((place, runner))
            yield m.FolderListing(name, self.view.look(name, job.files() if job else r.JobFiles()))

    def check_poll(self, pool):
        is_due = self.world.now >= self.polled_at[pool] + POLL_INTERVAL
        assert is_due or not self.state.has_work, "the queue was polled too soon"
        self.polled_at[pool] = self.world.now

    def check_accepted(self, records):
        """A success counts, even from a node that was given up."""
        for record in records:
            if isinstance(record, r.Outcome) and record.verdict is r.Verdict.DONE:
                task = self.state.table.get(record.attempt.key)  # None for a rank.
                assert not task or task.status is Status.DONE, "a result was read and not accepted"


def key_of(index):
    return index.to_bytes(r.KEY_BYTES, "big")


class World:
    def __init__(self, seed, verbose=False):
        self.random, self.verbose, self.now = random.Random(seed), verbose, 1000.0
        self.max_retries, self.faults_left = self.random.choice([0, 1]), self.random.randint(0, 8)
        self.latency, self.views = self.random.choice([30, 90]), [View(self), View(self)]
        #: The hosts, those on which every task or every job fails, and if jobs can avoid any.
        self.hosts, self.fail_tasks, self.fail_jobs = [f"n{n}" for n in range(1, 9)], set(), set()
        self.can_avoid = True
        self.tasks = {key_of(index): task for index, task in enumerate(self.plan())}
        # Three deaths that nothing explains, one of them alone, do fail an innocent task.
        self.blind_kills = 0 if any(task.kind == "deadly" for task in self.tasks.values()) else 2
        self.process = r.ProcessId("node", 1, 0, "")
        self.jobs, self.marked, self.finished, self.accepted = {}, set(), {}, {}
        self.manager_numbers = itertools.count()
        options = {"max_jobs": self.max_jobs, "poll_interval": POLL_INTERVAL}
        pools = [
            r.Pool(id_, "slurm", options, "", size, "", "") for id_, size in self.sizes.items()
        ]
        self.config = r.RunConfig({"takeover_after": TAKEOVER, "file_latency": self.latency}, pools)
        self.manager_journal, self.client_journal = [], [self.config, *self.records(), r.Closed()]
        self.may_repeat = False
        self.manager = Manager(self)

    def plan(self):
        """Sets the pools, and returns the tasks. Half the worlds have only plain ones."""
        pick, is_plain = self.random.choice, self.random.random() < 0.5
        self.max_jobs, size = (
            pick([1, 2, 3]),
            Size(pick([1, 2, 4]), None, 0, pick([1, 1, 2]), WALLTIME),
        )
        self.sizes = (
            {"cpu": size} if is_plain else {"cpu": size, "gpu": Size(2, None, 1, 1, WALLTIME)}
        )
        shapes = [{}] * 3 + [{"cores": size.cores}, {"gpus": 0.5}, {"whole_job": True}]
        shapes += [{"ranks": size.nodes}, {"ranks": size.nodes * size.cores}, {"max_running": 1}]
        kinds = ["good"] * self.random.randint(1, 12) + pick(
            [[], [], *([kind] for kind in VERDICTS)]
        )
        self.random.shuffle(kinds)
        pick([self.fail_tasks, self.fail_jobs, set(), set()]).add(pick(self.hosts[:2]))
        tasks = [Task(kind, 1e9 if kind == "endless" else pick([1, 1, 30, 100])) for kind in kinds]
        for index, task in enumerate([] if is_plain else tasks):
            task.options = pick(shapes)
            task.needs = [
                *map(key_of, self.random.sample(range(index), min(index, pick([0, 0, 1, 2]))))
            ]
        return tasks

    def records(self):
        code = r.Code(b"", b"", "", [], "")
        for index, (key, task) in enumerate(self.tasks.items()):
            options = {"max_retries": self.max_retries, **task.options}
            yield r.Submission((1, index), task.name, code, options, [], b"", {}, b"")
            yield r.Added((1, index), 0, [key], [b""], [r.Details(needs=task.needs)])

    def replay(self):
        state = RunState()
        for client_record in self.client_journal:
            state.apply_client(1, client_record)
        for record in self.manager_journal:
            state.apply_manager(record)
        return state

    def fault(self, chance):
        happens = self.faults_left > 0 and self.random.random() < chance
        self.faults_left -= happens
        return happens

    def note_start(self, key):
        task = self.task(key)
        assert key not in self.accepted, "a task was started after it had been accepted"
        may_repeat = self.may_repeat or task.demand.ranks
        assert key not in self.finished or may_repeat, "a finished task was started again"
        assert all(self.accepted[each].verdict is r.Verdict.DONE for each in task.needs)

    def task(self, key):
        return self.tasks[r.split_key(key)[0]]

    def journal(self, records):
        for record in records:
            if self.verbose:
                print(self.now, record)
            self.manager_journal.append(record)
            if isinstance(record, r.Job) and record.settled:
                self.marked.add(record.name)
            for outcome in record.outcomes if isinstance(record, r.Accepted) else ():
                assert outcome.attempt.key not in self.accepted, "a task was accepted twice"
                self.accepted[outcome.attempt.key] = outcome

    def run(self, request):
        if self.fault(0.05):
            if isinstance(request, m.Submit | m.Cancel) and self.random.random() < 0.5:
                self.answer(request)  # It took effect, and the answer was lost.
            return QueueError("timed out")
        return self.answer(request)

    def answer(self, request):
        match request:
            case m.Submit(job):
                starts_at, size = (
                    self.now + self.random.choice([0, 0, 30, 150]),
                    self.sizes[job.pool],
                )
                allowed = [h for h in self.hosts if not (self.can_avoid and h in job.avoids)]
                if len(allowed) < size.nodes:
                    return RefusedError("Requested node configuration is not available")
                self.jobs[job.name] = Job(
                    self, job.name, str(len(self.jobs)), starts_at, size, allowed
                )
                return Submitted(self.jobs[job.name].id)
            case m.Find(job):
                return self.jobs[job.name].id if job.name in self.jobs else None
            case m.Poll(jobs):
                reports = {job.id: self.jobs[job.name].report() for job in jobs}
                return {
                    id_: FORGOTTEN if report.end is JobEnd.OTHER and self.fault(0.2) else report
                    for id_, report in reports.items()
                }
            case m.Cancel(jobs):
                for job in jobs:
                    self.marked.add(job.name)
                    self.jobs[job.name].terminate(JobEnd.OUTSIDE)
        return None

    def inject(self, job):
        match self.random.choice(
            ["cancel", "preempt", "kill", "lose node", "freeze", "stall", "cut"]
        ):
            case "cancel":
                job.terminate(JobEnd.OUTSIDE)
            case "preempt":
                job.terminate(JobEnd.PREEMPTED)
            case "kill" if self.blind_kills:
                self.blind_kills -= 1
                job.kill(JobEnd.OTHER)
            case "lose node":  # The queue gives it up, and it runs on.
                job.end, self.may_repeat = JobEnd.OUTSIDE, True
            case "stall":  # The file system holds up the manager and all runners alike.
                self.stall()
            case "cut" if job.runners:  # It lives and writes, so nothing may run twice for that.
                self.random.choice(job.runners).cut_until = self.now + self.random.choice([30, 150])
            case "freeze" if job.runners:
                self.may_repeat = True
                self.random.choice(job.runners).frozen_until = self.now + self.random.choice(
                    [30, 120]
                )

    def stall(self):
        self.now += 2 * TAKEOVER
        for job in self.jobs.values():
            job.started_at += 2 * TAKEOVER
            for runner in job.runners:
                runner.frozen_until = max(runner.frozen_until, self.now + TICK)

    def tick(self):
        self.now += TICK
        live = [job for job in self.jobs.values() if not job.end]
        if live and self.fault(0.1):
            self.inject(self.random.choice(live))
        for job in self.jobs.values():
            if not job.end or any(runner.is_alive for runner in job.runners):
                job.step()
        if not self.manager.step():
            self.manager = Manager(self)
        wanted = (job for job in self.jobs.values() if not job.end and job.name not in self.marked)
        most = max(Counter(job.size for job in wanted).values(), default=0)
        assert most <= self.max_jobs, "more jobs than max_jobs"

    def resume(self):
        self.client_journal.append(self.config)
        self.manager = Manager(self)

    def play(self):
        """Run to the end, resuming after a stop as a user would, and check the outcomes."""
        stops = 0
        for _ in range(20_000):
            self.tick()
            if self.manager.is_over:
                assert all(job.end for job in self.jobs.values()), "a job was left behind"
                if not self.manager.state.table.totals[Status.OPEN]:
                    return self.check(Manager(self).state)
                assert self.manager.state.stopped, "the run ended without saying why"
                assert (stops := stops + 1) <= 3, "the breaker stops a run that could finish"
                self.resume()
        raise AssertionError("the run hangs")

    def check(self, state):
        for key, planned in self.tasks.items():
            task, kind = state.table[key], planned.kind
            if any(state.table[each].status is Status.FAILED for each in planned.needs):
                assert task.outcome.verdict is r.Verdict.DEPENDENCY_FAILED
                continue
            attempts = [*task.past_attempts, task.outcome]
            if charged := [
                a for a in attempts if a.verdict is r.Verdict.RAISED and BAD_DISK in a.error
            ]:
                # With so few tasks, a bad host may not have failed enough of them to be found.
                assert {each.host for each in charged} <= self.fail_tasks, (
                    "the wrong host was recorded"
                )
                continue
            assert task.outcome.verdict is VERDICTS[kind], (
                f"a {kind} task ended {task.outcome.verdict}"
            )
            assert task.outcome == self.accepted[key], "an accepted result changed"
            charges = sum(attempt.verdict is r.Verdict.RAISED for attempt in task.past_attempts)
            assert charges == (self.max_retries if kind == "raises" else 0), (
                "retries were miscounted"
            )


class Mix(World):
    """Tasks of 1, 4 and 16 cores in jobs of 32, with no fault. It measures how busy those are."""

    def plan(self):
        self.sizes, self.max_jobs = {"cpu": Size(32, walltime=4 * 3600)}, 4
        self.faults_left = self.busy = self.held = 0
        return [
            Task("good", self.random.uniform(60, 900), {"cores": self.random.choice([1, 1, 4, 16])})
            for _ in range(1000)
        ]

    def running(self):
        return sum(len(runner.running) for job in self.jobs.values() for runner in job.runners)

    def tick(self):
        super().tick()
        if len(self.finished) + self.running() < len(self.tasks):
            for runner in (each for j in self.jobs.values() if not j.end for each in j.runners):
                self.held += runner.job.size.cores
                self.busy += sum(demand.cores for _, demand, _ in runner.running.values())


def busy_share(seed):
    world = Mix(seed)
    world.play()
    return world.busy / world.held


class WorldOnDisk(World):
    """Its managers start from real journals, and from a snapshot that may have been harmed."""

    def __init__(self, seed, verbose=False):
        self.folder = tempfile.TemporaryDirectory()
        self.files = StoredRun(self.folder.name, random.Random(seed))
        super().__init__(seed, verbose)

    def replay(self):
        self.files.harm_snapshot()
        state = self.files.open(self.client_journal)
        assert describe(state) == describe(super().replay()), "the snapshot changed the state"
        return state

    def journal(self, records):
        super().journal(records)
        self.files.commit(records)

    def play(self):
        with self.folder, closing(self.files):
            super().play()


def simulate(seeds, verbose=False):
    """Every twentieth schedule is played on disk."""
    for seed in seeds:
        try:
            (World if seed % 20 else WorldOnDisk)(seed, verbose).play()
        except Exception as error:
            raise AssertionError(
                f"{error}. To see it: scripts/simulate.py --seed {seed}"
            ) from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("schedules", nargs="?", type=int, default=10_000)
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()
    seeds = range(arguments.schedules) if arguments.seed is None else [arguments.seed]
    simulate(seeds, verbose=arguments.seed is not None)
    print(f"All checks held in {len(seeds):,} schedules.")
    print(f"With mixed sizes, {busy_share(0):.1%} of the cores were busy while work waited.")
