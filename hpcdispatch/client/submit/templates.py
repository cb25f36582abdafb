"""What the calls of a batch share: their function with its options, and what they wait for."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from hpcdispatch.client.submit.row_options import has_placeholders
from hpcdispatch.journal.records import Key, Submission
from hpcdispatch.journal.task import Task
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.function import Call, Function
from hpcdispatch.tasks.keys import Encoder, digest
from hpcdispatch.tasks.variables import Environment


class TaskTemplate:
    """The calls of one function with one set of options."""

    def __init__(
        self,
        function: Function,
        options: TaskOptions,
        environment: Environment,
        halt_group: str = "",
        base: TaskTemplate | None = None,
    ) -> None:
        """It differs from its `base` only in the options that a call's parameters have filled."""
        self.function, self.options, self.halt_group, self.base = (
            function,
            options,
            halt_group,
            base,
        )
        self.name = options.name or function.name
        #: By the user's code that a call has among its arguments, which is mostly none. Each gets
        #: its id as it is journalled, so that a refused call leaves no trace.
        self.drafts: dict[tuple[Any, ...], Submission] = {}
        #: By a draft's `id()`, what is to go into the client's private file.
        self.private: dict[int, dict[str, bytes]] = {}
        self.environment = environment
        #: Those whose base it is.
        self.variants: dict[str, TaskTemplate] = {}


class CallOptions:
    """What may differ between calls that share a submission."""

    def __init__(
        self,
        options: TaskOptions,
        first_keys: Mapping[Key, Key],
        futures: Iterable[Key] = (),
        stages: Mapping[str, list[Key]] = {},
        node: str | None = None,
    ) -> None:
        """Its calls wait for `futures`, and for `stages`: all the tasks of some names."""
        self.options, self._futures, self.stages, self.node = options, [*futures], stages, node
        self._first_keys = first_keys
        self.label, self.may_redo = options.key, options.force or bool(stages)
        self.after = [*itertools.chain(self._futures, *stages.values())] or None
        self.has_placeholders = has_placeholders(options)
        self.has_details = bool(self.label is not None or node or options.inputs or options.outputs)
        self.is_special = self.has_details or self.has_placeholders or bool(stages)
        # A stage counts by its name, so that a task is redone and not doubled when that grows.
        waits = ({first_keys.get(key, key) for key in self._futures}, node, *sorted(stages))
        #: What these add to a key.
        self.salt = digest(Encoder().encode(waits)) if any(waits) else b""
        self._compared: tuple[list[Key] | None, bool] = self.after, False

    def extended(
        self,
        options: TaskOptions,
        futures: Iterable[Key] = (),
        stages: Mapping[str, list[Key]] = {},
        node: str | None = None,
    ) -> CallOptions:
        futures, stages = [*self._futures, *futures], {**self.stages, **stages}
        return CallOptions(options, self._first_keys, futures, stages, node)

    def has_other_stages(self, task: Task) -> bool:
        """Whether the stages have other tasks now than those for which this one has waited."""
        if self.stages and (after := task.after) is not self._compared[0]:
            self._compared = after, {*(after or ())} != {*(self.after or ())}
        return self._compared[1]


Prepared = tuple[TaskTemplate, CallOptions, Call]
