"""The state in which a slot starts, from which that of its tasks' children is told apart.

A child's slot starts as its parent's did: the submitter's changes to modules, then the initializer.
The parent's own state follows. Of what the initializer has set up, only its changes travel.
"""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

from hpcdispatch.journal.records import Submission
from hpcdispatch.tasks.code.fresh_import import Place
from hpcdispatch.tasks.code.modules import is_own
from hpcdispatch.tasks.patches import Deleted, Members, Outline, Outliner, Patch, follow

_CODE = FunctionType, ModuleType, type


class SlotStart:
    def __init__(
        self, submission: Submission, patches: list[tuple[str, Patch]], caches: Collection[str]
    ) -> None:
        """`patches` and `caches` are those of the submission's module state."""
        #: That of the running task.
        self.submission = submission
        self._paths = [(module, patch.path) for module, patch in patches]
        self.caches = caches
        #: The script's globals that functions get as they are loaded: after the initializer, and
        #: after the changes of the parent whose child has started this slot.
        self.initial_script: Mapping[str, Any] = {}
        self.script: Mapping[str, Any] = {}
        #: The globals that the initializer has made or changed, as it left them.
        self.set_up: dict[Place, Outline] = {}

    @contextmanager
    def initializing(self, script: Mapping[str, Any]) -> Iterator[None]:
        """Watch the initializer, which has these of the script's globals. That hashes all data, so
        it is only for code that may submit. Else a child gets all that its parent has."""
        if not self.submission.code.may_submit:
            yield
            return
        old, outliner = _globals(script), Outliner()
        before = {
            place: outliner.outline(v) for place, v in old.items() if not isinstance(v, _CODE)
        }
        yield
        outliner = Outliner()
        for place, value in _globals(script).items():
            if isinstance(value, _CODE) and old.get(place, value) is value:
                continue
            if (outline := outliner.outline(value)) != before.get(place):
                self.set_up[place] = outline

    def is_given(self, name: str, value: object) -> bool:
        """Whether a script's function need not carry this global, since its slot will have it."""
        if name in self.caches or ("__main__", name) in self.set_up:
            return True
        # Loading a class is what brings its attributes up to date.
        return name in self.script and self.script[name] is value and not isinstance(value, type)

    def is_outdated(self, name: str, value: object) -> bool:
        """Whether another slot may start with something else for this global of the script."""
        is_same_code = self.initial_script.get(name) is value and isinstance(value, _CODE)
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


def _globals(script: Mapping[str, Any]) -> dict[Place, Any]:
    namespaces = {name: vars(each) for name, each in [*sys.modules.items()] if is_own(name)}
    return {
        (module, name): value
        for module, namespace in {**namespaces, "__main__": script}.items()
        for name, value in [*namespace.items()]
        if not name.startswith("__")
    }
