"""The state in which a slot starts, from which that of its tasks' children is told apart.

A child's slot starts as its parent's did: the submitter's changes to modules, then the initializer.
The parent's own state follows, except for the globals that each slot has set up for itself.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

from hpcdispatch.journal.records import Submission
from hpcdispatch.tasks.code.fresh_import import Place
from hpcdispatch.tasks.code.marks import marks_of, with_members
from hpcdispatch.tasks.code.modules import is_own
from hpcdispatch.tasks.patches import Deleted, Members, Patch, follow

_CODE = FunctionType, ModuleType, type


class SlotStart:
    def __init__(
        self, submission: Submission, patches: list[tuple[str, Patch]], script: dict[str, Any]
    ) -> None:
        """`patches` and `script` are those of the submission's module state."""
        self.code, self.digests = submission.code, submission.fingerprint
        self._paths = [(module, patch.path) for module, patch in patches]
        #: The script's globals that every function gets as it is loaded.
        self.script = script
        # A cache is sent emptied, and is the one kind of global that is not compared.
        self._caches = {name for name in script if f"__main__.{name}" not in self.digests}
        #: What the initializer has made or changed, each with its members as it left them.
        self._set_up: dict[Place, list[Any]] = {}

    @contextmanager
    def initializing(self, script: Mapping[str, Any]) -> Iterator[None]:
        """Watch the initializer, which has these of the script's globals."""
        before = _data_globals(script)
        yield
        self._set_up = {
            place: members
            for place, members in _data_globals(script).items()
            if marks_of(members) != marks_of(before.get(place, []))
        }

    def is_slots_own(self, namespace: Mapping[str, Any], name: str) -> bool:
        """Whether the global is a cache of the script's, or is as the initializer has set it up."""
        module = namespace.get("__name__", "")
        if module == "__main__" and name in self._caches:
            return True
        members = self._set_up.get((module, name))
        return bool(members and marks_of(members) == marks_of(with_members([namespace.get(name)])))

    def is_given(self, name: str, value: object) -> bool:
        """Whether a script's function need not carry this global, since its slot will have it."""
        is_same = name in self.script and self.script[name] is value
        # Loading a class is what brings its attributes up to date.
        return name in self._caches or (is_same and not isinstance(value, type))

    def is_outdated(self, name: str, value: object) -> bool:
        """Whether another slot may start with something else for this global of the script."""
        is_same_code = self.script.get(name) is value and isinstance(value, _CODE)
        return name in self.script and not (is_same_code or name.startswith("__"))

    def patches(self) -> dict[Place, list[Patch]]:
        """The submitter's patches with today's values, since a task may have undone one."""
        found: dict[Place, list[Patch]] = {}
        for module, (*way, last) in self._paths:
            with suppress(AttributeError, LookupError, TypeError):
                holder = follow(sys.modules[module], way)
                value: object = Deleted
                with suppress(AttributeError, LookupError):
                    value = [*holder] if last is Members else follow(holder, [last])
                path = *way, last
                found.setdefault((module, path[0].name), []).append(Patch(path, value))
        return found


def _data_globals(script: Mapping[str, Any]) -> dict[Place, list[Any]]:
    namespaces = {name: vars(each) for name, each in [*sys.modules.items()] if is_own(name)}
    return {
        (module, name): with_members([value])
        for module, namespace in {**namespaces, "__main__": script}.items()
        for name, value in [*namespace.items()]
        if not (name.startswith("__") or isinstance(value, _CODE))
    }
