"""Making sure that results of one code never pass for those of another."""

from __future__ import annotations

from hpcdispatch.client.console import say
from hpcdispatch.client.session import Session
from hpcdispatch.errors import CodeChangedError
from hpcdispatch.journal.records import Kept, Key, Replaced, Submission
from hpcdispatch.journal.state import Status, Task
from hpcdispatch.tasks.fingerprint import differences
from hpcdispatch.tasks.keys import next_generation

_MAX_NAMED = 8


class CodeGuard:
    def __init__(self, session: Session, policy: str) -> None:
        self._session = session
        self._state = session.state
        self._policy = policy
        self._checked: set[bytes] = set()
        self._spent: set[int] = set()
        self._told: set[str] = set()

    def check_function(self, new: Submission) -> None:
        """On a function's first submission, compare it with the code of all its stored results.

        Later ones may differ from the first on purpose, as when a script loops over a global, so
        those are compared task by task.
        """
        if new.lineage in self._checked:
            return
        self._session.replay.refresh()
        lineage = {each.id: each for each in self._state.lineages[new.lineage]}
        for option in ("env", "ranks"):
            if lineage and all(
                e.options.get(option) != new.options.get(option) for e in lineage.values()
            ):
                say(
                    f"{new.name} has another `{option}` than before, yet its finished tasks are "
                    "reused. To redo them, give them a new `version`."
                )
        directories = {each.code.directory for each in lineage.values()}
        if "command" in new.traits and directories and new.code.directory not in directories:
            say(
                f"{new.name} was submitted from {min(directories)} before. A command's directory "
                "is part of what it is, so from here these are new tasks."
            )
        if not all(self._agrees(old, new) for old in lineage.values()):
            tasks = [t for t in self._state.tasks.values() if t.submission in lineage]
            unaccepted = {
                o.attempt.key for each in self._session.replay.unaccepted() for o in each.outcomes
            }
            makers = {t.submission for t in tasks if self._has_result(t) or t.key in unaccepted}
            olds = [lineage[id_] for id_ in sorted(makers)]
            if any(old.code_id == new.code_id for old in olds):
                # This code has run beside the others before. They stay, unless they were only kept.
                olds = [old for old in olds if self._was_kept(old, new)]
                tasks = [t for t in tasks if self._was_kept(lineage[t.submission], new)]
            if not all(self._agrees(old, new) for old in olds):
                self._resolve(olds, new, [t.key for t in tasks if t.status is not Status.REPLACED])
        self._checked.add(new.lineage)

    def current_key(self, key: Key, new: Submission) -> Key:
        """The key under which this call's result belongs, now that its code is that of `new`."""
        while task := self._state.tasks.get(key):
            old = self._state.submissions.get(task.submission)
            if old and not self._agrees(old, new) and self._has_result(task):
                self._resolve([old], new, [key])
            if not task.is_replaced:
                break
            key = next_generation(key)
        return key

    def replace(self, keys: list[Key]) -> None:
        self._session.write(Replaced(sorted(self._state.with_dependants(keys, self._spent))))

    def _agrees(self, old: Submission, new: Submission) -> bool:
        return old.code_id == new.code_id or (self._policy != "rerun" and self._was_kept(old, new))

    def _was_kept(self, old: Submission, new: Submission) -> bool:
        return (old.code_id, new.code_id) in self._state.kept

    def _has_result(self, task: Task) -> bool:
        """Whether work has gone into it: it is done, runs, or has a checkpoint."""
        if task.status is Status.DONE or task.key in self._state.running:
            return True
        folder = self._session.directory.task(task.key)
        return bool(task.job) and not task.is_replaced and any(folder.glob("checkpoint-*"))

    def _resolve(self, olds: list[Submission], new: Submission, keys: list[Key]) -> None:
        change = _describe(olds[-1], new)
        if self._policy == "error":
            raise CodeChangedError(
                f"{change} To reuse the stored results and run only the rest, make the Dispatcher "
                'with on_code_change="keep", or pass --on-code-change keep. To compute all again, '
                'use "rerun".'
            )
        if self._policy == "keep":
            self._session.write(*(Kept(old.code_id, new.code_id) for old in olds))
            consequence = "Stored results are kept, and the other tasks run on the new code."
        else:
            self.replace(keys)
            consequence = "Its tasks run again; `hpcdispatch results --all` shows the old results."
        if change not in self._told:
            self._told.add(change)
            say(f"{change} {consequence}")


def _describe(old: Submission, new: Submission) -> str:
    if old.code.python != new.code.python:
        what = f"Python went from {old.code.python} to {new.code.python}, so it cannot be compared"
    else:
        names = differences(old.fingerprint, new.fingerprint)
        what = ", ".join(names[:_MAX_NAMED]) + (" and more" if len(names) > _MAX_NAMED else "")
    return f"The code of {new.name} has changed since its results were stored: {what}."
