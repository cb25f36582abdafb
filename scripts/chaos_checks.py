"""What scripts/chaos.py holds a sweep to. It sees the files as they are, through no cache."""

import time
from collections import defaultdict

import hpcdispatch as hd
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.log import JournalReader
from hpcdispatch.journal.replay import Replay

#: For a task that was on its way to a node as its result came from another.
IN_FLIGHT = 1.0


class JournalWatch:
    """Notes when a manager in charge accepts each result, and when nodes take each task."""

    def __init__(self, run):
        self.directory = RunDirectory(run)
        self.accepted, self.taken = defaultdict(list), defaultdict(list)
        self._readers = {}

    def _news(self, path, kind):
        if path not in self._readers:
            self._readers[path] = JournalReader(path, kind)
        return list(self._readers[path].read())

    def look(self):
        for job in self.directory.jobs.glob("*"):
            files = (folder := self.directory.job(job.name)).listing()
            for node in files.nodes:
                for record in self._news(folder.journal(node), r.NodeRecord):
                    for attempt in record.attempts if isinstance(record, r.Assigned) else ():
                        key, _ = r.split_key(attempt.key)
                        self.taken[key].append((time.time(), files.hosts[node]))
        lease = self.directory.leases.last()
        news = self._news(self.directory.leases[lease] / "journal", r.ManagerRecord)
        for record in news if lease == self.directory.leases.last() else ():
            for outcome in record.outcomes if isinstance(record, r.Accepted) else ():
                if outcome.verdict is r.Verdict.DONE:
                    self.accepted[outcome.attempt.key].append((time.time(), outcome.value))

    def check(self, was_held_up):
        """Returns when each task's result was accepted."""
        times = {}
        for task in Replay(self.directory).refresh().state.table:
            i = int(task.details.node)
            for when, value in self.accepted[task.key]:
                assert value == task.value, f"the accepted result of task {i} was replaced"
                times.setdefault(i, when)
                for taken_at, host in self.taken[task.key]:
                    is_late = taken_at > when + IN_FLIGHT and not was_held_up(host, when)
                    assert not is_late, f"task {i} was given to {host} though it was done"
        return times


def check_results(run, record, tasks, accepted_at, longest_delay):
    """Against the tasks' own record. Returns how many ran to their end more than once, and how
    many started after their result had been accepted."""
    tokens, last_ended, journalled_by, late = defaultdict(set), {}, {}, set()
    for line in record.read_text().splitlines():
        when, slot, event, i, token, kind = line.split()
        when, i = float(when), int(i)
        if event == "end":
            tokens[i].add(token)
            if kind == "task":  # A rank that ended runs again if another did not.
                last_ended[slot] = i
            continue
        if slot in last_ended:  # A slot writes its outcome before it starts another task.
            journalled_by.setdefault(last_ended.pop(slot), when)
        # A node that was given up may finish a task whose copy is on its way to a frozen one.
        assert when < journalled_by.get(i, when) + longest_delay, f"task {i} was lost"
        if when > accepted_at.get(i, when):
            late.add(i)
    rows = hd.Run(run).results()
    assert [row["i"] for row in rows] == list(range(tasks)), "a task is missing"
    repeated = 0
    for i, row in enumerate(rows):
        ranks = row["result"] if isinstance(row["result"], list) else [row["result"]]
        earlier = row["earlier"] and rows[i - 5]["result"]
        for rank in ranks:
            is_right = (rank["square"], rank["earlier"]) == (i * i, earlier)
            assert is_right and rank["token"] in tokens[i], f"wrong: {row}"
        repeated += len(tokens[i]) > len(ranks)
    return repeated, len(late)
