"""When the user's `on_end` command runs: once each time that the run ends or stops."""

from hpcdispatch.journal.records import EndAnnounced, RunConfig
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Status
from hpcdispatch.manager.core.messages import RunOnEnd
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.nodes import Nodes


def announcement(state: RunState, config: RunConfig, word: str) -> tuple[EndAnnounced, RunOnEnd]:
    """The record to write, and the command to run after that."""
    has_tasks_left = word in ("paused", "stopped")
    record = EndAnnounced(state.config_count, state.table.additions.count, has_tasks_left)
    return record, RunOnEnd(config.settings["on_end"], config.pools[0].directory, word)


class EndAnnouncer:
    """It journals the start before the command runs, so that no later manager repeats it."""

    def __init__(self, recorder: Recorder, nodes: Nodes) -> None:
        self._recorder, self._state, self._nodes = recorder, recorder.state, nodes
        self.is_running = False

    @property
    def is_pending(self) -> bool:
        """Whether the command runs, or has yet to."""
        return self.is_running or self._state.due_on_end is not None

    def step(self, *, is_last: bool = False) -> None:
        """With `is_last` this manager's job is ending, so it does not wait for tasks to save."""
        state = self._state
        if self.is_running or not (config := state.due_on_end):
            return
        is_saving = state.is_paused and not is_last and any(node.held for node in self._nodes)
        if not (state.has_work or state.may_get_work or is_saving):
            self.is_running = True
            record, request = announcement(state, config, self._state_of_run())
            self._recorder.record(record)
            self._recorder.request(request)

    def observe(self, problem: str | None) -> None:
        self.is_running = False
        if problem:
            self._recorder.tell(problem)

    def _state_of_run(self) -> str:
        state, totals = self._state, self._state.table.totals
        if totals[Status.OPEN]:
            return "paused" if state.is_paused else "stopped"
        if state.recently_cancelled():
            return "cancelled"
        return "stopped" if state.unread_inputs() else "failed" if totals[Status.FAILED] else "done"
