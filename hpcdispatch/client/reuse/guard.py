"""Making sure that a stored result is reused only while all that it depends on is unchanged."""

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Mapping

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.reuse.changes import ChangeFinder
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import CodeChangedError
from hpcdispatch.journal.records import Kept, Key, Replaced, Submission, SubmissionId
from hpcdispatch.journal.task import DONE, OPEN, Task, Tasks
from hpcdispatch.tasks.inputs.checker import Change
from hpcdispatch.units import count_of

_MAX_NAMED, _KEYS_AT_ONCE = 8, 10_000
#: For each task, what has changed of that which it rests on.
Stale = Mapping[Task, list[Change]]


class CodeChange(Change):
    """A change in the code. Its digests are those of the whole code."""


class ReuseGuard:
    """Applies the user's `on_code_change` to each stored task that a call would reuse."""

    def __init__(self, connection: Connection, policy: str, changes: ChangeFinder) -> None:
        self._connection = connection
        self._state = connection.state
        self.policy = policy
        self._changes, self._attempts = changes, changes.attempts
        self._checked: set[bytes] = set()
        self._spent: set[int] = set()
        self._told: set[object] = set()

    def check_function(self, new: Submission) -> None:
        """On a function's first submission, compare it with the code of all its stored results.

        Later ones may differ from the first on purpose, as when a script loops over a global, so
        those are compared task by task.
        """
        if new.lineage in self._checked:
            return
        self._connection.refresh(may_lag=True)
        lineage = {each.id: each for each in self._state.lineages[new.lineage]}
        directories = {each.code.directory for each in lineage.values()}
        if "command" in new.traits and directories and new.code.directory not in directories:
            say(
                f"{new.name} was submitted from {min(directories)} before. A command's directory "
                "is part of what it is, so from here these are new tasks."
            )
        if any(self._changes.in_code(old, new) for old in lineage.values()):
            same = {id_ for id_, old in lineage.items() if not self._changes.in_code(old, new)}
            if any(map(self.has_work, self._current(same))):
                # This code has run beside the others before. They stay, unless they were only kept.
                lineage = {id_: old for id_, old in lineage.items() if self._was_kept(old, new)}
            tasks = self._current(lineage)
            if stale := self._stale(tasks, lambda task: self._in_code(task, new)):
                self.resolve(stale, new.name)
                if self.policy == "rerun":
                    self.replace(task.key for task in tasks if not task.is_replaced)
        self._checked.add(new.lineage)

    def _current(self, ids: Container[SubmissionId]) -> Tasks:
        return self._state.table.select(where=lambda f: f.submission in ids and not f.is_replaced)

    def _stale(self, tasks: Tasks, changes_of: Callable[[Task], list[Change]]) -> Stale:
        """Of those that work has gone into. Tasks with the same changes share one list."""
        lists: dict[tuple[Change, ...], list[Change]] = {}
        found = ((task, changes_of(task)) for task in filter(self.has_work, tasks))
        return {task: lists.setdefault(tuple(each), each) for task, each in found if each}

    def has_work(self, task: Task) -> bool:
        """Whether work has gone into it: it is done, runs, or has a checkpoint."""
        attempts = self._attempts
        return task.status is DONE or attempts.has_begun(task) or attempts.has_checkpoint(task)

    def changes_for(self, task: Task, new: Submission, *, is_finished: bool = True) -> list[Change]:
        """The changes that the user has not kept. Unless `is_finished`, work goes on from it."""
        if found := self._changes.in_inputs(task, new):
            if self._keep_applies(task, is_finished):
                found = [each for each in found if (each.old, each.new) not in self._state.kept]
        elif self._state.submissions[task.submission].code_id == new.code_id:
            return found
        return [*self._in_code(task, new, is_finished), *found]

    def _in_code(self, task: Task, new: Submission, is_finished: bool = True) -> list[Change]:
        old = self._state.submissions[task.submission]
        names = self._changes.in_code(old, new)
        if not names or (self._keep_applies(task, is_finished) and self._was_kept(old, new)):
            return []
        return [CodeChange(name, old.code_id, new.code_id) for name in names]

    def _keep_applies(self, task: Task, is_finished: bool) -> bool:
        is_result = is_finished and task.status is DONE
        return self.policy != "rerun" and (self.policy != "keep-results" or is_result)

    def _was_kept(self, old: Submission, new: Submission) -> bool:
        """Whether the user kept the old results for this code, or for one that compares equal."""
        if (old.code_id, new.code_id) in self._state.kept:
            return True
        return bool(self._state.kept) and any(
            (old.code_id, each.code_id) in self._state.kept and not self._changes.in_code(each, new)
            for each in self._state.lineages[old.lineage]
        )

    def check_task(self, task: Task, new: Submission) -> None:
        """Check a stored task. Afterwards it can be reused or joined, or it has been replaced."""
        if task.status is not DONE and not self.has_work(task):
            if task.status is OPEN and self._attempts.is_held(task) and self.changes_for(task, new):
                self.replace([task.key])
        elif changes := self.changes_for(task, new):
            stale = {task: changes}
            counted = self._with_others(stale, new) if self.policy == "error" else stale
            self.resolve(counted, new.name)

    def check_orphan(self, task: Task, new: Submission) -> None:
        """Check a result whose submission is lost, against what the managers noted of that."""
        seen = new.code_seen
        codes = {each.digest for each in self._connection.lost_code if each.lineage == new.lineage}
        changes = self._changes.in_orphan(task, new)
        if codes != {seen.digest}:
            what = "the record of its code is lost, so it cannot be compared"
            changes.append(CodeChange(what, b"".join(sorted(codes)), seen.digest))
        if self.policy != "rerun":
            changes = [each for each in changes if (each.old, each.new) not in self._state.kept]
        if changes:
            self.resolve({task: changes}, new.name)

    def _with_others(self, stale: Stale, new: Submission) -> Stale:
        """Add all tasks that depend on the same changes, for the count in the error message."""
        whats = {change.what for changes in stale.values() for change in changes}
        ids = {each.id for each in self._state.lineages[new.lineage]}

        def alike(task: Task) -> list[Change]:
            return [each for each in self.changes_for(task, new) if each.what in whats]

        return {**self._stale(self._current(ids), alike), **stale}

    def resolve(self, stale: Stale, name: str, files: Collection[Task] = ()) -> None:
        """Stop, or do as the user has chosen. The tasks in `files` count as learners' files."""
        changes = list(dict.fromkeys(each for found in stale.values() for each in found))
        finished = [task for task in stale if task.has_result and task not in files]
        saved = [t for t in stale if not t.has_result and self._attempts.has_checkpoint(t)]
        saved = [task for task in saved if task not in files]
        counts = {
            "finished task": len(finished),
            "checkpoint": len(saved),
            "learner's file": len(files),
            "running task": len(stale) - len(finished) - len(saved) - len(files),
        }
        account = _describe(name, changes, counts)
        if self.policy == "error":
            raise CodeChangedError(f"{account} {_choices(len(stale) > len(finished))}")
        if self.policy == "rerun":
            self.replace(task.key for task in stale)
            consequence = (
                "Those tasks run again; `hpcdispatch results --all` shows the old results."
            )
        else:
            is_all_kept = self.policy == "keep"
            kept = {(c.old, c.new) for t in (stale if is_all_kept else finished) for c in stale[t]}
            self._connection.append(*(Kept(*pair) for pair in sorted(kept)))
            if not is_all_kept:
                self.replace(task.key for task in stale if not task.has_result)
            consequence = _what_is_kept(is_all_kept, has_unfinished=len(stale) > len(finished))
        if (topic := (name, frozenset(each.what for each in changes))) not in self._told:
            self._told.add(topic)
            if len(self._told) <= _MAX_NAMED:
                say(f"{account} {consequence}")

    def replace(self, keys: Iterable[Key]) -> None:
        keys = iter(keys)
        while some := list(itertools.islice(keys, _KEYS_AT_ONCE)):
            outdated = self._state.table.links.with_dependants(some, self._spent)
            self._connection.append(Replaced(sorted(outdated)))


def _describe(name: str, changes: list[Change], counts: Mapping[str, int]) -> str:
    names = list(dict.fromkeys(change.what for change in changes))
    what = ", ".join(names[:_MAX_NAMED])
    if len(names) > _MAX_NAMED:
        what += f" and {len(names) - _MAX_NAMED:,} more"
    subject = "The code" if any(isinstance(c, CodeChange) for c in changes) else "The input"
    affected = " and ".join(count_of(count, noun) for noun, count in counts.items() if count)
    return (
        f"{subject} of {name} has changed since its results were stored: {what}. "
        f"This affects {affected}."
    )


def _choices(has_unfinished: bool) -> str:
    keep = "keep to reuse the stored results."
    if has_unfinished:
        keep = (
            "keep-results to reuse finished results and start the others over, or "
            "--on-code-change keep to continue those too."
        )
    return (
        "Run it again with --on-code-change rerun to compute them again, or --on-code-change "
        f"{keep} In Python, make a new Dispatcher with that as its on_code_change."
    )


def _what_is_kept(is_all_kept: bool, has_unfinished: bool) -> str:
    if not has_unfinished:
        return "Stored results are kept, and the other tasks run on what is there now."
    if not is_all_kept:
        return "Finished results are kept, and the other tasks start over."
    return (
        "Stored results are kept, and unfinished tasks continue from checkpoints made before the "
        'change. To start those over, use "keep-results".'
    )
