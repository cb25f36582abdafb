"""Keeping older work from overwriting newer, and later stages from reading too soon."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.submit.run_files import RunFiles
from hpcdispatch.client.submit.task_files import with_folders
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.journal.records import Code, Key, Ordered, Submission, SubmissionId, Withdrawn
from hpcdispatch.journal.task import OPEN, Task
from hpcdispatch.tasks.keys import Encoder
from hpcdispatch.tasks.site import Input
from hpcdispatch.units import count_of

Earlier = list[tuple[Key, int]]


def is_command(submission: Submission) -> bool:
    function = submission.code.function
    is_plain = isinstance(function, bytes) and b"run_as_it_is" in function
    return "command" in submission.traits or is_plain


class TaskOrder:
    """Orders tasks that share files.

    A batch is one `submit`, `map`, sweep or graph. Its tasks are all equally new.
    """

    def __init__(self, connection: Connection, ancestors: Container[Key] = ()) -> None:
        self._connection, self._state, self._ancestors = connection, connection.state, ancestors
        self._site = connection.site
        #: Submissions that were there before this script or cell began.
        self._before = set(self._state.submissions)
        self._commands: dict[str, defaultdict[bytes, list[Task]]] = {}
        #: By its `id()`, the code of each submission whose earlier commands are indexed.
        self._indexed: dict[int, Code] = {}
        self._indexed_as_earlier: set[SubmissionId] = set()
        self._records: list[Ordered] = []
        self._withdrawals: Earlier = []
        self._told_of_waiting: set[str] = set()
        self._reset()

    def _reset(self) -> None:
        #: The keys of the batch, as far as they are known.
        self.batch: set[Key] = set()
        self.files = RunFiles(self._site, self._state, self._ancestors)
        self._outputs: dict[str, Key] = {}
        self._writers: dict[tuple[str, int | None], Earlier] = {}
        self._withdrawn: dict[Key, str] = {}
        self._waiting: Counter[str] = Counter()
        self._of_plain_commands: dict[str, Earlier] = {}

    def end_batch(self) -> None:
        if not (self.batch or self.files.is_used or self._waiting):
            return
        if self._withdrawn:
            example = self._site.relative(next(iter(self._withdrawn.values())))
            say(
                f"Cancelled {count_of(len(self._withdrawn), 'older task')} that had not finished, "
                f"since newer ones have the same outputs, such as {example}."
            )
        for name in self._waiting.keys() - self._told_of_waiting:
            self._told_of_waiting.add(name)
            say(
                f"{count_of(self._waiting[name], 'task')} of {name} will wait for unfinished ones "
                "with the same parameters and another command, which may write the same files. If "
                f"those were a mistake, run `hpcdispatch cancel {self._connection} --name "
                f"{shlex.quote(name)}` and then submit these again. If they are unrelated, give "
                "each command a name of its own."
            )
        self._reset()

    def take_records(self) -> list[Ordered | Withdrawn]:
        """The new records, to be journalled before the tasks that they are about."""
        records: list[Ordered | Withdrawn] = [*self._records]
        if self._withdrawals:
            records.append(Withdrawn(self._withdrawals, submissions=0))
        self._records, self._withdrawals = [], []
        return records

    def wait_for(self, key: Key, earlier: Earlier) -> None:
        if self._records and self._records[-1].earlier is earlier:
            self._records[-1].keys.append(key)
        else:
            self._records.append(Ordered([key], earlier))

    # Inputs

    def inputs_for(self, task: Task | None, inputs: list[Input], outputs: list[str]) -> list[str]:
        """A call's inputs. Wildcards leave out its own outputs, and those of its dependants."""
        later = {*outputs}
        if task and any(each.pattern for each in inputs):
            table = self._state.table
            for dependant in table.with_keys(table.links.with_dependants([task.key])):
                later.update(dependant.details.outputs if dependant.details else ())
        return self.files.resolve(inputs, later.__contains__)

    def makers_for(self, key: Key, inputs: Iterable[str]) -> list[Key]:
        """The tasks that make these inputs, except the task itself and its dependants."""
        found: list[Key] = []
        for path in inputs:
            in_batch = [self._outputs[p] for p in with_folders(path) if p in self._outputs]
            found += in_batch[:1] or (task.key for task in self.files.makers(path))
        own = self._state.table.get(key)
        is_known = {*found} <= {*(own.details.makers if own and own.details else ())}
        later = () if is_known else self._state.table.links.with_dependants([key])
        return [each for each in dict.fromkeys(found) if each not in later]

    # Outputs

    def add(self, key: Key, outputs: list[str]) -> None:
        """Note a task of the batch, reused or not."""
        self.batch.add(key)
        self._outputs |= dict.fromkeys(outputs, key)

    def withdraw_older(self, key: Key, outputs: list[str], needs: list[Key]) -> None:
        own = self._state.table.get(key)
        # Tasks that were submitted side by side stay so when they are joined.
        peer = own.submission[0] if own and own.status is OPEN else None
        for path in outputs:
            older = self._older_writers(path, peer)
            if older and (needs or own):
                later = self._state.table.links.with_dependants([key])
                older = [e for e in older if e[0] not in later and not self._feeds(e[0], needs)]
            if older:
                self._withdraw(older, path)
                self.wait_for(key, older)

    def _older_writers(self, path: str, peer: int | None) -> Earlier:
        """The older open tasks with this output, in one list that the whole batch shares."""
        if (path, peer) not in self._writers:
            self._writers[path, peer] = [
                (task.key, task.round)
                for task in self._state.table.makers_of(path)
                if task.status is OPEN and task.key not in self.batch
                if task.submission[0] != peer and task.key not in self._ancestors
                if task.submission in self._before or not self._site.is_dir(path)
            ]
        return self._writers[path, peer]

    def _feeds(self, older: Key, needs: list[Key]) -> bool:
        return bool(needs) and not self._state.table.links.with_dependants([older]).isdisjoint(
            needs
        )

    def _withdraw(self, older: Earlier, path: str) -> None:
        if self._records and self._records[-1].earlier is older:
            return
        for key, round_ in older:
            if key not in self._withdrawn:
                self._withdrawn[key] = path
                self._withdrawals.append((key, round_))

    # Commands

    def follow_older_command(
        self, key: Key, submission: Submission, keywords: Mapping[str, Any], has_outputs: bool
    ) -> None:
        """Wait for older commands of this name and these parameters, which this may correct."""
        index = self._index(submission)
        if not (alike := index.get(_parameters_of(submission, keywords)) if index else None):
            return
        is_plain = "command" not in submission.traits
        if not is_plain or (earlier := self._of_plain_commands.get(submission.name)) is None:
            earlier = [
                (task.key, task.round)
                for task in alike
                if task.status is OPEN
                and task.key != key
                and task.key not in self.batch
                and not (has_outputs and task.details and task.details.outputs)
                and self._has_other_text(task, submission, keywords)
            ]
            if is_plain and earlier:
                self._of_plain_commands[submission.name] = earlier
        if earlier:
            self._waiting[submission.name] += 1
            self.wait_for(key, earlier)

    def _has_other_text(self, task: Task, new: Submission, keywords: Mapping[str, Any]) -> bool:
        old = self._state.submissions[task.submission]
        if "command" in new.traits:
            return old.traits.get("command") != new.traits["command"]
        return self._keywords(task) != keywords

    def _index(self, new: Submission) -> Mapping[bytes, list[Task]]:
        """The unfinished commands of its name, by their parameters."""
        index = self._commands.setdefault(new.name, defaultdict(list))
        if id(new.code) not in self._indexed:
            ids = {each.id for each in self._earlier_commands(new)} - self._indexed_as_earlier
            self._indexed[id(new.code)] = new.code
            self._indexed_as_earlier |= ids
            for task in self._state.table.of_submissions(ids, OPEN) if ids else ():
                old = self._state.submissions[task.submission]
                index[_parameters_of(old, self._keywords(task))].append(task)
        return index

    def _earlier_commands(self, new: Submission) -> Iterator[Submission]:
        """Earlier submissions of commands by this name, except this script's parameterless ones."""
        for old in self._state.submissions.values():
            is_earlier = old.id != new.id and ("command" in old.traits or old.id in self._before)
            is_unfinished = old.name == new.name and self._state.table.counts[old.id, OPEN]
            if is_earlier and is_unfinished and is_command(old):
                yield old

    def _keywords(self, task: Task) -> Mapping[str, Any]:
        with suppress(Exception):  # Then it is like no other.
            return Outcomes(self._connection).params(task)
        return {"": task.key}


def _parameters_of(submission: Submission, keywords: Mapping[str, Any]) -> bytes:
    """The encoded parameters of a command. One that has only its text has none."""
    return Encoder(lenient=True).encode(dict(keywords) if "command" in submission.traits else {})
