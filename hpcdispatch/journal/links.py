"""Which tasks make which files, and which depend on which. Both are indexed only when asked for."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from hpcdispatch.journal.pages import Addition, Pager
from hpcdispatch.journal.records import Added, Key, Submission, SubmissionId


class Links:
    """The links between the tasks of a table. A child counts as a dependant of its parent."""

    def __init__(
        self,
        additions: Pager[Addition],
        submissions: Mapping[SubmissionId, Submission],
        is_replaced: Callable[[Key], bool],
    ) -> None:
        #: The ids of the additions that have outputs, and of those that have dependencies.
        self.with_outputs, self.with_dependencies = array("I"), array("I")
        self._additions, self._submissions, self._is_replaced = additions, submissions, is_replaced
        self._makers: dict[str, dict[Key, SubmissionId]] = {}
        #: For each task, the groups of tasks that depend on it.
        self._dependants: defaultdict[Key, list[list[Key]]] = defaultdict(list)
        self._makers_indexed = self._dependants_indexed = 0

    def add(self, record: Added, first_id: int) -> None:
        if needed_by_all := self._needed_by_all(record):
            self.with_dependencies.append(first_id)
        for id_, details in enumerate(record.details or (), first_id):
            if details and details.outputs:
                self.with_outputs.append(id_)
            is_listed = needed_by_all and id_ == first_id
            if details and (details.needs or details.makers) and not is_listed:
                self.with_dependencies.append(id_)

    def _needed_by_all(self, record: Added) -> list[Key]:
        parent, after = self._submissions[record.submission].parent, record.after or []
        return [parent.key, *after] if parent else after

    @property
    def makers(self) -> Mapping[str, dict[Key, SubmissionId]]:
        """For each file, the tasks that list it as an output, in the order of submission."""
        for id_ in self.with_outputs[self._makers_indexed :]:
            key, _, details, record = self._additions.get(id_)
            for path in details.outputs if details else ():
                self._add_maker(path, key, record.submission)
            self._makers_indexed += 1
        return self._makers

    def _add_maker(self, path: str, key: Key, submission: SubmissionId) -> None:
        makers = self._makers.setdefault(path, {})
        newest = next(reversed(makers.values()), submission)
        makers[key] = max(submission, makers.pop(key, submission))
        if makers[key] < newest:  # Another client's journal was read first.
            self._makers[path] = dict(sorted(makers.items(), key=lambda item: item[1]))

    def with_dependants(self, keys: Iterable[Key], groups_seen: set[int] | None = None) -> set[Key]:
        """These, and all that need them directly or not, except those that were replaced.

        A caller who replaces what it finds may keep `groups_seen`, to skip those groups next time.
        """
        self._index_dependants()
        found = set(keys)
        todo, groups_seen = list(found), set() if groups_seen is None else groups_seen
        while todo:
            for group in self._dependants.get(todo.pop(), ()):
                if id(group) not in groups_seen:
                    groups_seen.add(id(group))
                    new = [k for k in group if k not in found and not self._is_replaced(k)]
                    todo += new
                    found.update(new)
        return found

    def direct_dependants(self, keys: Iterable[Key]) -> set[Key]:
        self._index_dependants()
        groups = {id(group): group for key in keys for group in self._dependants.get(key, ())}
        return {key for group in groups.values() for key in group}

    def _index_dependants(self) -> None:
        for id_ in self.with_dependencies[self._dependants_indexed :]:
            key, _, details, record = self._additions.get(id_)
            for needed in self._needed_by_all(record) if key == record.keys[0] else ():
                self._dependants[needed].append(record.keys)
            for needed in (*details.needs, *details.makers) if details else ():
                self._dependants[needed].append([key])
            self._dependants_indexed += 1
