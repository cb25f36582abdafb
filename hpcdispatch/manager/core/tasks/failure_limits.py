"""Stopping a name whose tasks fail: by `max_failures`, or for a typo or an import that fails."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from hpcdispatch.errors import TooManyFailuresError
from hpcdispatch.journal.records import NameStopped, Outcome, Submission, SubmissionId
from hpcdispatch.journal.stats import gist_of
from hpcdispatch.journal.task import DONE, OPEN, Status, Task
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.manager.core.tasks.ready import ReadyQueues
from hpcdispatch.units import count_of

#: Of the first failures, so many must be alike. Then a sample of the rest is tried.
_FIRST, _ALIKE = 12, 9
#: Code is at fault, and not a node, once it has failed to load on so many hosts or in so many jobs.
_LOAD_HOSTS, _LOAD_JOBS = 2, 3


@dataclass(eq=False)
class Trial:
    """A name whose code has yet to bring a result."""

    name: str
    submissions: list[SubmissionId] = field(default_factory=list)
    given: int = 0
    errors: list[str] = field(default_factory=list)
    hosts: set[str] = field(default_factory=set)
    #: The jobs in which its code could not be loaded, and their hosts.
    failed_loads: dict[str, str] = field(default_factory=dict)
    samples: list[Task] = field(default_factory=list)
    #: How many tasks the samples were drawn from.
    population: int = 0

    def allow(self, is_node_full: bool) -> bool:
        """Count a task that goes to a node. A failing one would get through thousands a second,
        so it may have no more than it has cores."""
        self.given += 1
        return self.given <= _FIRST or not is_node_full


class FailureLimits:
    """Follows each name's first tasks, and its count of failures."""

    def __init__(self, recorder: Recorder, ready: ReadyQueues) -> None:
        self.trials: dict[SubmissionId, Trial] = {}
        self._recorder, self._state, self._ready = recorder, recorder.state, ready
        self._by_name: dict[str, Trial] = {}
        self._submissions: defaultdict[str, list[Submission]] = defaultdict(list)
        self._seen, self._config_count = 0, self._state.config_count
        self._failing: set[str] = set()
        #: The latest failure of each submission with a `max_failures`, since the last step.
        self._to_count: dict[SubmissionId, Outcome] = {}

    def note_successes(self, successes: list[Outcome]) -> None:
        for outcome in successes if self.trials else ():
            task = self._state.table.get(outcome.attempt.key)
            if task and (trial := self.trials.get(task.submission)):
                self._end(trial)
                if (
                    trial.samples or trial.failed_loads
                ) and trial.name in self._state.stopped_names:
                    self._recorder.record(NameStopped(self._state.config_count, trial.name, ""))

    def note_failure(self, task: Task, outcome: Outcome) -> None:
        if "max_failures" in self._state.submissions[task.submission].options:
            self._to_count[task.submission] = outcome
        elif trial := self.trials.get(task.submission):
            trial.hosts.add(outcome.host)
            if len(trial.errors) < _FIRST:
                trial.errors.append(outcome.error or "")
                self._failing.add(trial.name)

    def blames_code(self, node: Node) -> bool:
        """Whether the node has left for a fault of the code that it loaded, whose name then stops.

        With no other work to protect, it stays a failed job, and so is the breaker's matter.
        """
        if not (node.load_failure and (trial := self.trials.get(node.load_failure[0]))):
            return False
        if trial.name in self._state.stopped_names:
            return True
        trial.failed_loads[node.job] = node.host
        hosts = sorted({*trial.failed_loads.values()})
        is_proven = len(hosts) >= _LOAD_HOSTS or len(trial.failed_loads) >= _LOAD_JOBS
        others = self._submissions.keys() - {trial.name} - self._state.stopped_names.keys()
        if is_blamed := is_proven and any(self._total(name, OPEN) for name in others):
            self._stop(
                trial.name, f"its code does not load on {', '.join(hosts)}", node.load_failure[1]
            )
        return is_blamed

    def step(self) -> None:
        if self._config_count != self._state.config_count:
            self._config_count, self._failing = self._state.config_count, set()
            for trial in self._by_name.values():
                trial.errors, trial.samples, trial.hosts, trial.failed_loads = [], [], set(), {}
        if self._seen < len(self._state.submissions):
            for submission in itertools.islice(self._state.submissions.values(), self._seen, None):
                self._add(submission)
            self._seen = len(self._state.submissions)
        for name in sorted(self._failing):
            if len((trial := self._by_name[name]).errors) >= _FIRST:
                self._judge(trial)
        while self._to_count:
            id_, outcome = self._to_count.popitem()
            self._count(self._state.submissions[id_], outcome)

    def stop_run(self) -> None:
        """To be called when nothing runs and nothing can start."""
        stopped = self._state.stopped_names
        if messages := [stopped[name] for name in stopped if self._total(name, OPEN)]:
            self._recorder.stop(TooManyFailuresError("\n".join(messages)))

    def _add(self, submission: Submission) -> None:
        earlier, counts = self._submissions[submission.name], self._state.table.counts
        earlier.append(submission)
        if submission.options.get("max_failures") == "never":
            return
        if not (trial := self._by_name.get(submission.name)):
            code = submission.lineage, submission.code_id
            if any(counts[s.id, DONE] and (s.lineage, s.code_id) == code for s in earlier[-100:]):
                return
            trial = self._by_name[submission.name] = Trial(submission.name)
        trial.submissions.append(submission.id)
        self.trials[submission.id] = trial
        if counts[submission.id, DONE]:
            self._end(trial)

    def _end(self, trial: Trial) -> None:
        del self._by_name[trial.name]
        self._failing.discard(trial.name)
        for id_ in trial.submissions:
            del self.trials[id_]

    def _judge(self, trial: Trial) -> None:
        [(gist, count)] = Counter(map(gist_of, trial.errors)).most_common(1)
        if count < _ALIKE:
            self._end(trial)
        elif not any(task.status is OPEN for task in trial.samples):
            rest = self._ready.named({trial.name})
            if not trial.samples or len(rest) > 2 * trial.population:  # More have come since.
                trial.samples, trial.population = self._ready.promote_sample(rest), len(rest)
            elif rest:
                self._failing.discard(trial.name)
                why = "its first tasks all failed with one error, as did a sample of the others"
                is_remote = not all(pool.is_loopback for pool in self._state.current_pools)
                if is_remote and len(trial.hosts) == 1:
                    why += f", all on {min(trial.hosts)}"
                error = next(each for each in trial.errors if gist_of(each) == gist)
                self._stop(trial.name, why, error, "give max_failures=never")

    def _count(self, submission: Submission, outcome: Outcome) -> None:
        name, limit = submission.name, submission.options["max_failures"]
        if limit == "never" or name in self._state.stopped_names or not self._total(name, OPEN):
            return
        allowed = float(limit.rstrip("%"))
        if limit.endswith("%"):
            allowed *= sum(self._total(name, each) for each in (OPEN, DONE, Status.FAILED)) / 100
        # Failures that this client has not retried are no reason to hold up its tasks.
        own = (each.id for each in self._submissions[name] if each.id[0] == submission.id[0])
        if (failed := sum(self._state.table.counts[id_, Status.FAILED] for id_ in own)) > allowed:
            why = f"{count_of(failed, 'task')} failed, and max_failures is {limit}"
            self._stop(name, why, outcome.error or "", "raise max_failures")

    def _total(self, name: str, status: Status) -> int:
        return sum(self._state.table.counts[each.id, status] for each in self._submissions[name])

    def _stop(self, name: str, why: str, error: str, override: str = "") -> None:
        otherwise = override and f" To run them anyway, {override}."
        message = (
            f"{name} was stopped, since {why}:\n{error.rstrip()}\nIts other tasks wait. Fix the "
            f"cause and submit again.{otherwise}"
        )
        self._recorder.record(NameStopped(self._state.config_count, name, message))
        first_line = error.partition("\n")[0]  # The whole follows when the run stops.
        self._recorder.tell(f"No more tasks of {name} start, after: {first_line}")
