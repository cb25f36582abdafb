"""A run's tasks, and the one table through which everything reads them.

A task takes about 40 bytes here, in the index and four columns. The rest stays in the journals.
"""

import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from hpcdispatch.errors import UsageError, suggest
from hpcdispatch.journal import records as r
from hpcdispatch.journal.key_index import KeyIndex
from hpcdispatch.journal.links import Links
from hpcdispatch.journal.pages import Pager, additions_in, endings_in
from hpcdispatch.journal.records import Key, Outcome, SubmissionId, Verdict
from hpcdispatch.journal.stats import Failure, Failures
from hpcdispatch.journal.task import CODES, DONE, OPEN, Facts, Status, Task, Tasks, TaskSet

_OPEN, _DONE, _UNKNOWN = CODES[OPEN], CODES[DONE], CODES[Status.UNKNOWN]
_SUCCESS = Verdict.DONE
_ADDED = [status for status in Status if status is not Status.UNKNOWN]


class TaskTable:
    """The tasks, numbered in the order of submission, with their counts and their links."""

    def __init__(self, submissions: Mapping[SubmissionId, r.Submission]) -> None:
        self._submissions = submissions
        self.index = KeyIndex()
        self.additions, self.endings = Pager(additions_in), Pager(endings_in)
        # The columns. An id of zero stands for no addition, or no outcome.
        self.statuses = array("B")
        self.fact_ids, self.addition_ids, self.ending_ids = array("I"), array("I"), array("I")
        self.facts = [Facts()]
        self._fact_ids = {Facts(): 0}
        #: The numbers of the tasks that no record adds.
        self.unknown: set[int] = set()
        #: By a task's number, the ids of its past attempts.
        self.histories: dict[int, tuple[int, ...]] = {}
        #: The files in blobs/ that hold results, by their tasks' numbers, and that hold arguments.
        self.result_files: dict[int, str] = {}
        self.argument_files: set[str] = set()
        self.counts: Counter[tuple[SubmissionId, Status]] = Counter()
        self.totals: Counter[Status] = Counter()
        #: How many tasks are cancelled, by submission and `Facts.cancelled_at`.
        self.cancels: Counter[tuple[SubmissionId, int]] = Counter()
        self.failures = Failures(self._failure_of)
        #: Open tasks that were seen running, and their jobs.
        self.running: dict[Key, str] = {}
        #: When each of them was first seen, among the times of some that have ended.
        self.running_since: dict[Key, float] = {}
        self.links = Links(self.additions, submissions, self._is_replaced)
        #: For a task that has submitted others, those submissions.
        self.children: dict[Key, list[SubmissionId]] = {}
        #: For a task, the older ones that must end before it starts, each with its round.
        self.predecessors: dict[Key, list[tuple[Key, int]]] = {}
        #: Records whose submission is damaged or has not shown yet, each with its first id.
        self.early_records: defaultdict[SubmissionId, list[tuple[r.Added, int]]] = defaultdict(list)
        self._changed: array[int] | None = None

    def get(self, key: Key) -> Task | None:
        return Task(self, number) if (number := self.index.find(key)) >= 0 else None

    def __getitem__(self, key: Key) -> Task:
        if (number := self.index.find(key)) < 0:
            raise KeyError(key)
        return Task(self, number)

    def _is_replaced(self, key: Key) -> bool:
        return self[key].is_replaced

    def __contains__(self, key: Key) -> bool:
        return self.index.find(key) >= 0

    def __len__(self) -> int:
        return self.totals.total() + len(self.unknown)

    def __iter__(self) -> Iterator[Task]:
        return itertools.chain(self.select(), Tasks(self, sorted(self.unknown)))

    def with_keys(self, keys: Iterable[Key]) -> Tasks:
        return Tasks(self, self.index.find_all(list(keys)))

    def select(self, *statuses: Status, where: Callable[[Facts], object] | None = None) -> Tasks:
        """The tasks that have one of these statuses, or any, and whose facts pass the test."""
        wanted = [status for status in statuses or _ADDED if self.totals[status]]
        tasks = Tasks(self, range(len(self.statuses) if wanted else 0)).with_status(*wanted)
        return tasks.with_facts(where) if where else tasks

    def of_submissions(self, ids: Container[SubmissionId], *statuses: Status) -> Tasks:
        return self.select(*statuses, where=lambda facts: facts.submission in ids)

    def named(self, name: str | None, *statuses: Status, old: bool = False) -> Tasks:
        """The tasks with this name, or all; with `old`, also the results of replaced code."""
        check_name(name, {each.name for each in self._submissions.values()})
        ids = {id_ for id_, each in self._submissions.items() if name in (None, each.name)}
        statuses = statuses or tuple(s for s in _ADDED if old or s is not Status.REPLACED)
        tasks = self.select(*statuses, where=lambda f: f.submission in ids and not f.is_forgotten)
        if old and self.totals[Status.REPLACED]:
            has_ended = (
                t for t in tasks if t.has_result or t.facts.failed_round >= 0 or not t.is_replaced
            )
            return Tasks.of(self, has_ended)
        return tasks

    def parent_of(self, task: Task) -> Task | None:
        submission = self._submissions.get(task.submission)
        return self.get(submission.parent.key) if submission and submission.parent else None

    def children_of(self, keys: Iterable[Key], *statuses: Status) -> Tasks:
        ids = {id_ for key in keys for id_ in self.children.get(key, ())}
        ids = {id_ for id_ in ids if any(self.counts[id_, each] for each in statuses)}
        return self.of_submissions(ids, *statuses) if ids else Tasks(self)

    def with_descendants(self, tasks: Tasks, *statuses: Status) -> Tasks:
        """These, and their descendants that have one of the statuses."""
        if not self.children:
            return tasks
        found = TaskSet()
        while new := Tasks(self, filter(found.add, tasks.numbers)):
            tasks = self.children_of(new.keys(), *statuses)
        return Tasks(self, found)

    def gangs(self) -> set[SubmissionId]:
        return {id_ for id_, each in self._submissions.items() if "ranks" in each.options}

    def makers_of(self, path: str) -> list[Task]:
        """The tasks that list the file as an output, the newest last."""
        return [self[key] for key in self.links.makers.get(path, ())]

    def newest_maker(self, path: str) -> Task | None:
        return self[next(reversed(makers))] if (makers := self.links.makers.get(path)) else None

    def first_successes(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Those to accept. A success of any attempt counts, even of a cancelled task."""
        numbers = self.index.find_all([outcome.attempt.key for outcome in outcomes])
        facts, fact_ids, ending_ids = self.facts, self.fact_ids, self.ending_ids
        return [
            outcome
            for outcome, number in zip(outcomes, numbers, strict=True)
            if outcome.verdict is _SUCCESS
            if number < 0
            or (
                (known := facts[fact_ids[number]]).lost_round < outcome.attempt.round
                and (known.failed_round >= 0 or not ending_ids[number])
            )
        ]

    def take_changes(self) -> Tasks:
        """The tasks that were added, settled or requeued since the last call, if there was one."""
        changed, self._changed = self._changed, array("I")
        return Tasks(self, changed or ())

    def _failure_of(self, number: int) -> Failure | None:
        task = Task(self, number)
        if task.status is Status.FAILED and (outcome := task.outcome):
            return self._submissions[task.submission].name, outcome
        return None

    # Changes, which only `RunState` makes

    def add(self, record: r.Added) -> None:
        first_id = self.additions.register(record)
        if record.submission in self._submissions:
            self._add(record, first_id)
        else:
            self.early_records[record.submission].append((record, first_id))

    def add_submission(self, submission: r.Submission) -> None:
        if submission.parent:
            self.children.setdefault(submission.parent.key, []).append(submission.id)
        for early in self.early_records.pop(submission.id, []):
            self._add(*early)

    def _add(self, record: r.Added, first_id: int) -> None:
        keys, is_plain = record.keys, not (record.details or record.after)
        if not is_plain or self._submissions[record.submission].parent:
            self.links.add(record, first_id)
        self.argument_files |= _files_in(record.arguments)
        if keys and keys[0] not in self:  # Then mostly all are new.
            facts = Facts(record.submission, record.round, is_plain)
            first = self._append(_OPEN, facts, range(first_id, first_id + len(keys)))
            new = self.index.add(keys)
            for column in (self.statuses, self.fact_ids, self.addition_ids, self.ending_ids):
                del column[first + new :]
            self._count(record.submission, OPEN, new)
            self._note_changes(range(first, first + new))
            keys, first_id = keys[new:], first_id + new
        if keys:
            self._add_known(record, keys, first_id, is_plain)

    def _add_known(self, record: r.Added, keys: list[Key], first_id: int, is_plain: bool) -> None:
        """For keys of which the table may have some already."""
        for key in keys if self.unknown else ():
            if (task := self._task(key)).number in self.unknown:
                self.unknown.add(self._move_to_end(task).number)
        ids = dict(
            zip(reversed(keys), reversed(range(first_id, first_id + len(keys))), strict=True)
        )
        for group in self._groups(keys):
            if (record.round, record.submission) > (
                (facts := group[0].facts).round,
                facts.submission,
            ):
                self.unknown.difference_update(group.numbers if self.unknown else ())
                for number, key in zip(group.numbers, group.keys(), strict=True):
                    self.addition_ids[number] = ids[key]
                self._update_all(
                    group, submission=record.submission, round=record.round, is_plain=is_plain
                )

    def _append(self, status: int, facts: Facts, addition_ids: Sequence[int]) -> int:
        """Add rows, before the index leads other threads to them. Returns the first's number."""
        first, count = len(self.statuses), len(addition_ids)
        self.fact_ids += array("I", [self._id_of(facts)]) * count
        self.addition_ids.extend(addition_ids)
        self.ending_ids += array("I", [0]) * count
        self.statuses += array("B", [status]) * count
        return first

    def _task(self, key: Key) -> Task:
        if (number := self.index.find(key)) < 0:
            self.unknown.add(number := self._append(_UNKNOWN, Facts(), [0]))
            self.index.add([key])
        return Task(self, number)

    def _move_to_end(self, task: Task) -> Task:
        """Only the record that adds a task gives it its place in the order. Its old row is left."""
        self.unknown.remove(old := task.number)
        if old == len(self.statuses) - 1:
            return task
        new = self._append(_UNKNOWN, task.facts, [0])
        self.ending_ids[new] = self.ending_ids[old]
        sparse_columns: list[dict[int, Any]] = [self.histories, self.result_files]
        for by_number in sparse_columns:
            if old in by_number:
                by_number[new] = by_number.pop(old)
        self.index.renumber(old)
        return Task(self, new)

    def accept(self, record: r.Accepted) -> None:
        statuses, ending_ids = self.statuses, self.ending_ids
        first_id = self.endings.register(record)
        keys = [outcome.attempt.key for outcome in record.outcomes]
        facts, fact_ids, done = self.facts, self.fact_ids, []
        for id_, outcome, number in zip(
            itertools.count(first_id), record.outcomes, self.index.find_all(keys)
        ):
            is_usual = outcome.verdict is _SUCCESS and not outcome.reads and number >= 0
            if is_usual and statuses[number] == _OPEN and facts[fact_ids[number]].failed_round < 0:
                ending_ids[number], statuses[number] = id_, _DONE
                done.append(number)
            elif (number := self._settle(outcome, id_)) < 0:
                continue
            if type(value := outcome.value) is r.Blob and not value.span:
                self.result_files[number] = value.name
        for fact_id, count in Counter(map(self.fact_ids.__getitem__, done)).items():
            self._count(self.facts[fact_id].submission, OPEN, -count)
            self._count(self.facts[fact_id].submission, DONE, count)
        if self.running:
            for key in self.running.keys() & keys:
                if self[key].status is not OPEN:
                    del self.running[key]
        self._note_changes(done)

    def _settle(self, outcome: Outcome, id_: int) -> int:
        """A success is final, and a failure replaces one of an earlier round. Returns the task's
        number, or -1 if the outcome does not count."""
        task, round_ = self._task(outcome.attempt.key), outcome.attempt.round
        facts, is_success = task.facts, outcome.verdict is _SUCCESS
        is_outdated = round_ <= (facts.lost_round if is_success else facts.failed_round)
        if task.has_result or is_outdated or facts.is_forgotten:
            return -1
        self._update(
            task,
            id_,
            failed_round=-1 if is_success else round_,
            failures=facts.failures
            + (outcome.verdict not in (_SUCCESS, Verdict.DEPENDENCY_FAILED)),
            has_reads=bool(outcome.reads),
        )
        return task.number

    def requeue(self, record: r.Requeued) -> None:
        for id_, outcome in enumerate(record.outcomes, self.endings.register(record)):
            task = self._task(outcome.attempt.key)
            if all(known.attempt != outcome.attempt for _, known in task.history):
                self.histories[task.number] = (*self.histories.get(task.number, ()), id_)
                self.running.pop(outcome.attempt.key, None)
                self._update(task, has_history=True)

    def order(self, keys: list[Key], earlier: list[tuple[Key, int]]) -> None:
        for key in keys:
            known = self.predecessors.get(key)
            self.predecessors[key] = known + earlier if known else earlier

    def cancel(self, tasks: list[tuple[Key, int]], submissions: int) -> None:
        for round_, some in itertools.groupby(tasks, lambda each: each[1]):
            for group in self._groups([key for key, _ in some]):
                facts = group[0].facts
                last = max((facts.cancelled_round, facts.cancelled_at), (round_, submissions))
                self._update_all(group, cancelled_round=last[0], cancelled_at=last[1])

    def replace(self, keys: list[Key], is_forgotten: bool) -> None:
        gone = {"ending_id": 0, "is_forgotten": True, "failed_round": -1, "has_reads": False}
        for group in self._groups(keys):
            self._update_all(group, is_replaced=True, **(gone if is_forgotten else {}))
            for number in group.numbers if is_forgotten and self.result_files else ():
                self.result_files.pop(number, None)

    def _groups(self, keys: list[Key]) -> list[Tasks]:
        numbers = self.index.find_all(keys)
        if -1 in numbers:
            numbers = [self._task(key).number for key in keys]
        groups = Tasks(self, dict.fromkeys(numbers)).groups()
        if not self.unknown:
            return list(groups)
        # The status of a task that no record adds does not tell whether it has a result.
        parts = (itertools.groupby(each, lambda task: task.has_result) for each in groups)
        return [Tasks.of(self, tasks) for part in parts for _, tasks in part]

    def lose(self, key: Key, round_: int) -> None:
        if round_ > (task := self._task(key)).facts.lost_round and not task.facts.is_forgotten:
            if (known := task.outcome) and known.attempt.round > round_:
                self._update(task, lost_round=round_)
            else:
                self.result_files.pop(task.number, None)
                self._update(task, 0, lost_round=round_, failed_round=round_, has_reads=False)

    def mark_running(self, record: r.Running) -> None:
        keys = [key for key in record.keys if self._task(key).status is OPEN]
        self.running |= dict.fromkeys(keys, record.job)
        self.running_since |= dict.fromkeys(keys, record.at)
        if len(self.running_since) > 2 * len(self.running):
            self.running_since = {key: self.running_since[key] for key in self.running}

    def end_job(self, name: str) -> None:
        self.running = {key: job for key, job in self.running.items() if job != name}

    def recount_argument_files(self) -> None:
        """Keep only those that a row still has, which takes reading all arguments."""
        if self.argument_files:
            self.argument_files = argument_files_of(self.named(None, old=True))

    def _update(self, task: Task, ending_id: int | None = None, **changes: Any) -> None:
        self._update_all([task], ending_id, **changes)

    def _update_all(
        self, tasks: Sequence[Task], ending_id: int | None = None, **changes: Any
    ) -> None:
        """Change the facts of tasks that have the same ones and the same status, and perhaps their
        outcome. Their status and the counts follow."""
        numbers = tasks.numbers if isinstance(tasks, Tasks) else [task.number for task in tasks]
        facts = (first := tasks[0]).facts._replace(**changes)
        self._tally(first, numbers, -1)
        has_result = bool(self.ending_ids[first.number] if ending_id is None else ending_id)
        status = facts.status(has_result and facts.failed_round < 0)
        id_, code = self._id_of(facts), CODES[status]
        for number in numbers:
            if ending_id is not None:
                self.ending_ids[number] = ending_id
            self.fact_ids[number], self.statuses[number] = id_, code
        self._tally(first, numbers, 1)
        if status is not Status.UNKNOWN:
            self._note_changes(numbers)
        for key in self.index.keys_of(numbers) if self.running and status is not OPEN else ():
            self.running.pop(key, None)

    def _tally(self, first: Task, numbers: Sequence[int], sign: int) -> None:
        if (status := first.status) is not Status.UNKNOWN:
            self._count(first.submission, status, sign * len(numbers))
        if status is Status.CANCELLED:
            self.cancels[first.submission, first.facts.cancelled_at] += sign * len(numbers)
        for number in numbers if status is Status.FAILED else ():
            (self.failures.add if sign > 0 else self.failures.remove)(number)

    def _count(self, submission: SubmissionId, status: Status, change: int) -> None:
        self.counts[submission, status] += change
        self.totals[status] += change

    def _id_of(self, facts: Facts) -> int:
        if (id_ := self._fact_ids.get(facts)) is None:
            id_ = self._fact_ids[facts] = len(self.facts)
            self.facts.append(facts)
        return id_

    def restore_facts(self, facts: list[Facts]) -> None:
        self.facts, self._fact_ids = facts, {each: id_ for id_, each in enumerate(facts)}

    def _note_changes(self, numbers: Iterable[int]) -> None:
        if self._changed is not None:
            self._changed.extend(numbers)


def argument_files_of(tasks: Tasks) -> set[str]:
    chunks = ([each[1] for each in chunk.additions()] for chunk in tasks.chunks())
    return {name for arguments in chunks for name in _files_in(arguments)}


def _files_in(arguments: list[r.Arguments]) -> set[str]:
    if tuple not in map(type, arguments):
        return set()
    parts = (part for each in arguments for part in r.parts_of(each))
    return {part.name for part in parts if isinstance(part, r.Blob)}


def check_name(name: str | None, known: set[str]) -> None:
    if name is not None and name not in known:
        raise UsageError(f"The run has no tasks named {name!r}. {suggest(name, known)}")
