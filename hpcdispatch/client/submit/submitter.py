"""Turning calls into journal records, and recognising the calls of an earlier run."""

import logging
import time
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from msgspec.structs import replace

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.reuse.changes import ChangeFinder
from hpcdispatch.client.reuse.guard import ReuseGuard
from hpcdispatch.client.run_config import check_live_jobs
from hpcdispatch.client.submit.buffer import TaskBuffer
from hpcdispatch.client.submit.checks import (
    Points,
    check_fit,
    check_packages,
    check_programs,
    fits,
    variables_in_commands,
)
from hpcdispatch.client.submit.origin import current_origin, storable_argv
from hpcdispatch.client.submit.repeats import CallCounts
from hpcdispatch.client.submit.row_options import filled, rounded_up, with_values
from hpcdispatch.client.submit.stages import check_stages, stage_of
from hpcdispatch.client.submit.task_files import (
    inputs_of,
    is_outdated,
    outputs_of,
    stamp_inputs,
)
from hpcdispatch.client.submit.task_order import TaskOrder
from hpcdispatch.client.submit.templates import CallOptions, Prepared, TaskTemplate
from hpcdispatch.client.views import notebook
from hpcdispatch.client.views.console import say
from hpcdispatch.client.watcher import Watcher
from hpcdispatch.errors import UsageError
from hpcdispatch.interrupts import deferred_interrupt
from hpcdispatch.journal.records import Added, Details, Key, Pool, RunConfig, Submission
from hpcdispatch.journal.task import DONE, OPEN, Status, Task, Tasks
from hpcdispatch.options import restored, stored
from hpcdispatch.schedulers import merge_pools
from hpcdispatch.settings import RunSettings, TaskOptions
from hpcdispatch.tasks.code.module_state import ModuleStates
from hpcdispatch.tasks.code.modules import OwnModules
from hpcdispatch.tasks.code.packages import forget_packages
from hpcdispatch.tasks.code.snapshot import Snapshot, variant_of
from hpcdispatch.tasks.function import (
    AnyCallable,
    Args,
    Call,
    Function,
    SlotSetup,
    name_arguments,
    pickle_function,
)
from hpcdispatch.tasks.inputs.checker import Change
from hpcdispatch.tasks.keys import Encoder, digest, next_generation, repeat_key
from hpcdispatch.tasks.process_settings import current_settings
from hpcdispatch.tasks.reads import variable_value
from hpcdispatch.tasks.values import Promise, promised_by, run_of
from hpcdispatch.tasks.variables import Environment, quick_state
from hpcdispatch.units import count_of

_PER_CALL = ("key", "inputs", "outputs", "force", "unfilled")
_UNWRITTEN = 0, 0
#: A manager has a queue for each size of task, so the sizes of further rows are rounded up.
_EXACT_VARIANTS = 100
#: For the templates that are kept. Each counts as its pickle's size plus an overhead.
_MAX_TEMPLATE_BYTES, _TEMPLATE_BYTES = 2**23, 10_000


def _with_pools(config: RunConfig, pools: list[Pool]) -> RunConfig:
    return replace(config, pools=merge_pools([*config.pools, *pools]))


class Submitter:
    """Gives each call its key, finds the stored task that it may reuse, or journals a new one."""

    #: How many tasks lie above those that it submits.
    _depth = 0

    def __init__(
        self, connection: Connection, watcher: Watcher, config: RunConfig, setup: SlotSetup
    ) -> None:
        if connection.state.scaled:
            raise UsageError(f"{connection} is a Cluster's folder. Give tasks another.")
        self._connection, self._watcher, self._state = connection, watcher, connection.state
        self.config, self._setup, self._site = config, setup, connection.site
        self.settings = restored(RunSettings, config.settings)
        self._reset()
        self._states: ModuleStates | None = None
        #: That of its first call, under which slots start and import.
        self._base_environment: Environment | None = None
        self._process_state: object = None
        self._has_format_1 = not all(each.versions for each in self._state.submissions.values())
        self._templates: dict[Hashable, TaskTemplate] = {}
        self._template_bytes = 0
        self._last: tuple[object, Snapshot, TaskTemplate] | None = None
        self._unwritten = TaskBuffer()
        #: Those of the unwritten tasks that the run does not have yet.
        self._new_keys: dict[Key, None] = {}
        self._is_rerun = bool(self._state.table)
        self._tally: Counter[Status] = Counter()
        self._tallied, self._tallied_at = 0, 0.0
        self._cell = 0
        self._told_of_gpus = False

    def _reset(self) -> None:
        forget_packages()
        self._changes = ChangeFinder(self._connection, lambda: self.config.pools)
        self.guard = ReuseGuard(self._connection, self.settings.on_code_change, self._changes)
        self.order, self._calls_made = TaskOrder(self._connection), CallCounts()

    def check_open(self) -> None:
        if self._connection.is_closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add_pools(self, pools: list[Pool]) -> None:
        with self._connection.lock:
            self.config = _with_pools(self.config, pools)
            if self._watcher.has_configured or self._watcher.awaited:
                # Another client may have asked for other jobs since. With our setup, those stay.
                current = self._connection.refresh().config or self.config
                setups = {pool.setup_id for pool in self.config.pools}
                has_own_tasks = self._watcher.has_configured
                if has_own_tasks and any(pool.setup_id not in setups for pool in current.pools):
                    self._watcher.configure(self.config)
                else:
                    self._watcher.configure(_with_pools(current, pools))

    def _notice_new_cell(self) -> None:
        """Start over in each notebook cell, which counts as another run of a script."""
        if (cell := notebook.cell_number()) != self._cell:
            notebook.after_cell(self._end_cell)
            self._cell, self._is_rerun = cell, bool(self._state.table)
            self._reset()
            self._templates.clear()
            self._last = None

    def _end_cell(self) -> None:
        self.flush()
        self.report()

    def template(
        self, fn: AnyCallable, options: TaskOptions, *, renew: bool = False, halt_group: str = ""
    ) -> TaskTemplate:
        """The template for these calls. There is a new one once the script's globals, variables or
        settings have changed, or the globals of its modules."""
        self._notice_new_cell()
        process_state = quick_state(), current_settings(), logging.root.level
        if process_state != self._process_state:
            self._process_state, self._last = process_state, None
            self._templates.clear()
        place = options, halt_group, self._site.cwd
        if self._last and not renew:
            last_place, snapshot, template = self._last
            if place == last_place and snapshot.matches(fn) and template.function.is_current():
                return template
        pickled = pickle_function(fn, self._states.start if self._states else None)
        shared = {name: value for name, value in stored(options).items() if name not in _PER_CALL}
        like = digest(pickled), getattr(fn, "__code__", None), repr(shared), place[1:]
        if renew or like not in self._templates or not self._templates[like].function.is_current():
            unfilled = options.unfilled
            options = restored(TaskOptions, {"max_retries": self.settings.max_retries, **shared})
            function = Function(fn, pickled, options.version, self._setup, self._site.cwd)
            check_fit(options.name or function.name, options, self.config.pools)
            if "gpus" not in unfilled:
                self._warn_of_unused_gpus(options)
            self._forget_templates(len(pickled))
            self._templates[like] = TaskTemplate(function, options, self._environment(), halt_group)
        self._last = place, Snapshot(fn), self._templates[like]
        return self._templates[like]

    def _forget_templates(self, size: int) -> None:
        """Make room for another. Each holds its callable, with all that is bound to it."""
        self._template_bytes += size + _TEMPLATE_BYTES
        if self._template_bytes > _MAX_TEMPLATE_BYTES:
            self._templates.clear()
            self._template_bytes = size

    def _warn_of_unused_gpus(self, options: TaskOptions) -> None:
        if all(pool.options.get("gpus", "0") != "0" for pool in self.config.pools):
            if not (self._told_of_gpus or options.whole_job or "gpus" in stored(options)):
                advice = "gpus=1, or --task-gpus 1"
                say(f"Jobs have GPUs, but a task sees only those it asks for: {advice}.")
            self._told_of_gpus = True

    def check_programs(self, fn: AnyCallable, points: Points, options: TaskOptions) -> None:
        """Refuse a missing program, unless an unfinished task may yet build it."""
        self._note_variables(variables_in_commands(fn, points), options)
        if not (self._state.table.totals[Status.OPEN] or self._new_keys):
            check_programs(self._site, fn, points, options, self.config.pools)

    def _note_variables(self, names: Iterable[str], options: TaskOptions) -> None:
        given = {*options.env, *(n for p in self.config.pools for n in p.options.get("env", ()))}
        self._site.note_variables(name for name in names if name not in given)

    def keys_of(self, promises: Iterable[Promise]) -> list[Key]:
        keys: list[Key] = []
        for promise in promises:
            if run_of(promise) not in (None, self._connection.location.id):
                raise UsageError(
                    f"A future of the run {run_of(promise)} cannot be a dependency in "
                    f"{self._connection}. Pass its .result(), or submit both to one run."
                )
            promised = promised_by(promise)
            keys += promised if isinstance(promised, list) else [promised]
        if not all(keys):
            raise UsageError("A node of a TaskGraph is for run_graph. Pass its future instead.")
        return list(dict.fromkeys(keys))

    def tasks_named(self, name: str) -> list[Key]:
        """The tasks for which `after` waits, when it is given their name."""
        with self._connection.lock:
            self.flush()
            return stage_of(self._connection.refresh(), name, self.tasks(name), self._depth)

    def tasks(self, name: str | None, *statuses: Status) -> Tasks:
        """Those that its user may wait for."""
        return self._state.table.named(name, *statuses)

    def prepare(
        self, template: TaskTemplate, call_options: CallOptions, args: Args, kwargs: dict[str, Any]
    ) -> Prepared:
        """Pickle and check a call, apart from changed code. Nothing is submitted yet."""
        function, label = template.function, call_options.label
        call = self._call(function, call_options, args, kwargs)
        if function.is_command:
            call.keywords = kwargs
        if not (call_options.is_special or call.promises or function.has_stdout):
            return template, call_options, call
        params = name_arguments(function.parameters, args, kwargs)
        check_stages(template.name, call_options.stages)
        if call_options.has_placeholders:
            template = self._variant(template, call_options.options, params)
        outputs = outputs_of(self._site, function.callable, call_options.options, params)
        if call_options.has_details or call.promises or outputs:
            details = call.details = Details(label, call_options.node, self.keys_of(call.promises))
            details.outputs = outputs
            if inputs := inputs_of(self._site, call_options.options, params):
                with self._connection.lock:
                    details.inputs = self.order.inputs_for(self.task_for(call), inputs, outputs)
                    given = [path for path in details.inputs if not self.order.files.is_made(path)]
                details.stamp = stamp_inputs(self._site, call_options.node or template.name, given)
            self.order.files.plan(outputs)
        return template, call_options, call

    def _call(
        self, function: Function, call_options: CallOptions, args: Args, kwargs: dict[str, Any]
    ) -> Call:
        label, salt = call_options.label, call_options.salt
        call = function.call(self._connection.blobs, args, kwargs, label, salt)
        if self._has_format_1 and label is None:
            self._use_format_1_key(function, call, function.format_1_key(call, args, kwargs, salt))
        return call

    def _variant(
        self, template: TaskTemplate, given: TaskOptions, params: dict[str, Any]
    ) -> TaskTemplate:
        """The template whose options these parameters have filled."""
        variants, pools = template.variants, self.config.pools
        if (typed := repr(values := filled(given, params))) not in variants:
            options = with_values(template.options, values, params)
            check_fit(template.name, options, pools)
            self._warn_of_unused_gpus(options)
            if len(variants) > _EXACT_VARIANTS and fits(rounded := rounded_up(options), pools):
                options = rounded
            if (like := repr(options)) not in variants:
                variants[like] = TaskTemplate(
                    template.function, options, template.environment, base=template
                )
            variants[typed] = variants[like]
        return variants[typed]

    def _use_format_1_key(self, function: Function, call: Call, key: Key) -> None:
        """Use format 1's key if the task there is this very call. Other code may share that key."""
        if key != call.key and (task := self._state.table.get(key)) and any(task.submission):
            old = self._state.submissions[task.submission].code.function
            is_same_function = self._connection.blobs.fetch(old) == function.pickled
            if is_same_function and task.arguments == call.arguments:
                call.key = key

    def begin_batch(self, *, is_single: bool = False, is_lazy: bool = False) -> None:
        """Prepare for the calls of one `submit`, `map`, sweep or graph. If it `is_lazy`, the user's
        code runs between them, and may change files."""
        self.order.end_batch()
        self._site.clear_cache()
        self._changes.clear_cache(looks_ahead=self._site.is_remote and not (is_single or is_lazy))
        if not is_single:
            with self._connection.lock:
                self._connection.refresh()
            self._changes.attempts.clear_cache()

    def check_batch(self, calls: Iterable[Prepared]) -> None:
        """Compare all the stored tasks that these calls would reuse, before any is submitted."""
        table, repeats, stale, name = self._state.table, CallCounts(), {}, ""
        has_tasks, lists = bool(table), dict[object, list[Change]]()
        for template, call_options, call in calls:
            if not has_tasks:
                continue
            with self._connection.mutex:
                draft, name = self.draft(template, call, call_options), template.name
                if not (first := table.get(call.key)):
                    continue
                task = self._task_at(call.key, first, repeats.count(call.key, first))
                if task and task.status is DONE and self._changes.is_none_for(task.facts, draft):
                    continue
                if task and (task.status is OPEN and (call.details or call.keywords)):
                    self.order.batch.add(task.key)
                if task and task.status is not Status.UNKNOWN and self.guard.has_work(task):
                    changes = self.guard.changes_for(task, draft)
                    if changes and not self._is_redone(task, call_options, call.details):
                        stale[task] = lists.setdefault(tuple(changes), changes)
        if stale:
            with self._connection.mutex:
                self.guard.resolve(stale, name)

    def task_for(self, call: Call) -> Task | None:
        """The task that this call would join or reuse."""
        return (first := self._state.table.get(call.key)) and self._task_at(call.key, first, 0)

    def _task_at(self, key: Key, first: Task, calls_ahead: int) -> Task | None:
        task: Task | None = first
        if earlier := self._calls_made.get(key, first) + calls_ahead:
            task = self._state.table.get(key := repeat_key(key, earlier))
        while task and task.is_replaced:
            task = self._state.table.get(key := next_generation(key))
        return task

    def add(self, template: TaskTemplate, call_options: CallOptions, call: Call) -> Key:
        """Submit a call. It reaches the journal at the next `flush`, which comes by itself."""
        with self._connection.mutex:
            if call.own_code or (submission := template.drafts.get(())) is None:
                submission = self.draft(template, call, call_options)
            key, round_, task, details = call.key, 0, None, call.details
            first = self._state.table.get(key)
            if first and not details and self._is_reused(first, key, submission, call_options):
                self._tally[DONE] += 1
                return key
            if first or key in self._new_keys:
                key, task = self._current(
                    *self._counted(key, first, call_options), submission, call_options, call
                )
                details = call.details
            elif details and details.inputs:
                details.makers = self.order.makers_for(key, details.inputs)
            if details and details.outputs:
                self.order.add(key, details.outputs)
            if submission.id is _UNWRITTEN:
                self._write(submission, template)
            if task:
                self._tally[task.status] += 1
                if self._is_final(task, submission.name):
                    return key
                round_ = task.round_to_run
            else:
                self._new_keys[key] = None
            if details or call.keywords:
                self._order_task(key, task, submission, call_options, call)
            after = call_options.after
            if self._unwritten.add(submission.id, round_, after, key, call.arguments, details):
                self.flush()
            return key

    def _is_reused(self, task: Task, key: Key, new: Submission, call_options: CallOptions) -> bool:
        """Whether this is the first such call, and has a result on which nothing has changed. That
        holds for most calls of a rerun, and takes no record to tell. It counts the call if so."""
        if task.status is not DONE or call_options.may_redo or new.id is _UNWRITTEN:
            return False
        facts = task.facts
        return (
            self._changes.is_none_for(facts, new)
            and self._state.submissions[facts.submission].name == new.name
            and key not in self._new_keys
            and self._calls_made.count_if_first(key, task)
        )

    def _order_task(
        self,
        key: Key,
        task: Task | None,
        submission: Submission,
        call_options: CallOptions,
        call: Call,
    ) -> None:
        if task and task.status is DONE:
            return
        details = call.details or Details()
        if details.outputs:
            needs = [*details.needs, *details.makers, *(call_options.after or ())]
            self.order.withdraw_older(key, details.outputs, needs)
        if call.keywords and not (task and task.status is OPEN):
            self.order.follow_older_command(key, submission, call.keywords, bool(details.outputs))

    def _counted(
        self, key: Key, first: Task | None, call_options: CallOptions
    ) -> tuple[Key, Task | None]:
        """The key of this repetition of a call. Equal calls are different tasks, unless named."""
        if call_options.label is not None or call_options.node is not None:
            self.flush()
        elif earlier := self._calls_made.count(key, None if key in self._new_keys else first):
            key = repeat_key(key, earlier)
        else:
            return key, first
        return key, self._state.table.get(key)

    def _current(
        self,
        key: Key,
        task: Task | None,
        submission: Submission,
        call_options: CallOptions,
        call: Call,
    ) -> tuple[Key, Task | None]:
        """The generation of the key under which this call belongs, now that its code and its files
        are what they are."""
        remaking: dict[str, Key] = {}
        replaced = None
        while task:
            if not task.is_replaced and (call.details or call_options.may_redo):
                self._check_wiring(task, call_options, call.details)
                if self._is_redone(task, call_options, call.details):
                    self.guard.replace([key])
            if not task.is_replaced and task.status is not Status.UNKNOWN:
                self.guard.check_task(task, submission)
            elif not task.is_replaced and task.has_result:
                self.guard.check_orphan(task, submission)
            if not task.is_replaced:
                return key, task
            remaking, replaced = self._changes.being_remade(task), task
            task = self._state.table.get(key := next_generation(key))
        if replaced and replaced.facts.is_forgotten:  # What was made from it is now outdated.
            self.guard.replace(self._state.table.links.direct_dependants([replaced.key]))
        if call.details or remaking:
            details = call.details = call.details or Details()
            details.makers = [*self.order.makers_for(key, details.inputs), *remaking.values()]
            if replaced:
                details.makers = [k for k in details.makers if not self._is_replaced(k)]
        if replaced and not replaced.outcome and self._changes.attempts.is_held(replaced):
            self.order.wait_for(key, [(replaced.key, replaced.round)])
        return key, None

    def _is_replaced(self, key: Key) -> bool:
        return key in self._state.table and self._state.table[key].is_replaced

    def _check_wiring(self, task: Task, call_options: CallOptions, details: Details | None) -> None:
        needs = [*(details.needs if details else ()), *(call_options.after or ())]
        is_rewired = call_options.label is not None and {*needs} != {*task.dependencies}
        if is_rewired and not self._state.table.links.with_dependants([task.key]).isdisjoint(needs):
            raise UsageError(
                f"The task with key={call_options.label!r} would depend on itself. Give it another."
            )

    def _is_redone(self, task: Task, call_options: CallOptions, details: Details | None) -> bool:
        """Whether the task runs again without asking: for `force`, its stages or its files."""
        if details and details.inputs:
            details.makers = self.order.makers_for(task.key, details.inputs)
        is_forced = call_options.options.force and task.status is not OPEN
        if is_forced or call_options.has_other_stages(task):
            return True
        return bool(details and is_outdated(self._site, self._state, task, details))

    def draft(self, template: TaskTemplate, call: Call, call_options: CallOptions) -> Submission:
        """The submission that the call belongs to. Making one compares its code."""
        is_named = call_options.label is not None
        variants = call.own_code and (is_named, *map(variant_of, call.own_code))
        if variants not in template.drafts:
            if base := template.base:  # Its code is the same, and is saved once.
                shared = self.draft(base, call, call_options)
                draft = replace(shared, id=_UNWRITTEN, options=stored(template.options))
                template.private[id(draft)] = base.private[id(shared)]
            else:
                compared, uncompared = ((), call.own_code) if is_named else (call.own_code, ())
                draft = self._make_draft(template, compared, uncompared)
            template.drafts[variants] = draft
        return template.drafts[variants]

    def _make_draft(
        self, template: TaskTemplate, compared: tuple[Any, ...], uncompared: tuple[Any, ...]
    ) -> Submission:
        connection, function = self._connection, template.function
        if not self._states:  # Slots import under the same variables as its fresh import does.
            self._states = ModuleStates(OwnModules(), say, self._site)
            self._base_environment = self._base_environment or template.environment
        blobs = connection.blobs
        code, fingerprint, private = function.save(blobs, self._states, compared, uncompared)
        digests, versions = fingerprint.digests(), fingerprint.installation.versions
        if not self._setup.uploads:
            missing = fingerprint.installation.missing
            check_packages(template.name, missing, template.options, self.config.pools)
        self._note_variables(code.named_variables, template.options)
        variables = template.environment.variables
        draft = Submission(
            id=_UNWRITTEN,
            name=template.name,
            code=code,
            options=stored(template.options),
            parameters=function.parameters,
            lineage=function.lineage(compared),
            fingerprint=digests,
            traits=function.traits(),
            code_id=digest(Encoder().encode((digests, versions))),
            halt_group=template.halt_group,
            versions=versions,
            variables={name: variable_value(variables.get(name)) for name in code.named_variables},
        )
        self._place(draft)
        self._changes.add_fingerprint(draft, fingerprint)
        self.guard.check_function(draft)
        template.private[id(draft)] = private
        return draft

    def _environment(self) -> Environment:
        return self._site.environment()

    def _place(self, draft: Submission) -> None:
        """Fit a new submission into the run."""
        check_live_jobs(str(self._connection), self._state, self.config)

    def _note_origin(self, submission: Submission) -> None:
        submission.origin = number = submission.id[0]
        if not self._state.clients[number].origin:
            self._connection.append(current_origin())

    def _write(self, submission: Submission, template: TaskTemplate) -> None:
        code, store = submission.code, self._connection.store_private
        base = self._base_environment or template.environment
        code.environment = code.environment or store(base.dump())
        if template.environment != base:
            code.environment_changes = store(template.environment.dump(base))
        for field, data in template.private[id(submission)].items():
            setattr(code, field, store(data))
        submission.id = self._connection.next_submission_id()
        code.argv = [] if template.function.is_command else storable_argv(base.argv)
        self._note_origin(submission)
        if submission.name in self._state.stopped_names:
            known = self._state.submissions.values()
            if not any(each.code_id == submission.code_id for each in known):
                self._watcher.configure(self.config)  # The stop was for other code.
        self._connection.append(submission)

    def flush(self) -> None:
        with self._connection.mutex:
            if self._unwritten:
                self._connection.wait_for_room()
                with deferred_interrupt():
                    self._write_tasks(self._unwritten.take())

    def _write_tasks(self, records: list[Added]) -> None:
        new_keys, self._new_keys = self._new_keys, {}
        self._tally[Status.UNKNOWN] += len(new_keys)
        is_configured = self._watcher.has_configured and not self._watcher.failure
        if not is_configured and self._tally.total() > self._tally[DONE]:
            self._watcher.configure(self.config)
        self._connection.append(*self.order.take_records(), *records)
        keys = [key for added in records for key in added.keys]
        tasks = self._state.table.with_keys(keys)
        is_all_new = len(new_keys) == len(keys)
        self._calls_made.count_new(tasks if is_all_new else tasks.table.with_keys(new_keys))
        self._watcher.follow(tasks)

    def _is_final(self, task: Task, name: str) -> bool:
        """Whether a stored task is left as it is."""
        return task.status is DONE and self._state.submissions[task.submission].name == name

    def tick(self) -> None:
        """Flush and report. It is called regularly, so that no call waits long in the buffer."""
        self.flush()
        # Reused tasks pass through no flush, so the count tells whether calls still come.
        if self._tally.total() != self._tallied:
            self._tallied, self._tallied_at = self._tally.total(), time.monotonic()
        elif time.monotonic() - self._tallied_at > 0.5:
            self.report()

    def report(self) -> None:
        """Say what became of the calls since the last report, if the run had a past."""
        with self._connection.lock:
            tally, self._tally = self._tally, Counter()
            if not (self._is_rerun and tally):
                return
            # A later stage of the script is worth another report only if this one met old tasks.
            self._is_rerun = tally.total() > tally[Status.UNKNOWN]
            others = self._state.table.totals[Status.OPEN] - len(self._watcher.awaited)
            say(_describe_rerun(tally, others))


def _describe_rerun(tally: Counter[Status], others: int) -> str:
    counts = {
        "already submitted": tally[OPEN],
        "failed or cancelled retried": tally[Status.FAILED] + tally[Status.CANCELLED],
        "new": tally[Status.UNKNOWN],
    }
    parts = [f"{count_of(tally[DONE], 'finished task')} reused"]
    parts += (f"{count:,} {what}" for what, count in counts.items() if count)
    also = f" The run also has {count_of(others, 'unfinished task')} from before." * (others > 0)
    return f"{', '.join(parts)}.{also}"
