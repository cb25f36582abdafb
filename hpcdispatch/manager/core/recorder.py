"""What all parts of the core share: the run's state, and the output of the current step."""

from collections.abc import Callable

from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.records import ManagerRecord, Notice, Pool, Stopped
from hpcdispatch.journal.state import RunState
from hpcdispatch.manager.core.messages import Decisions, Request
from hpcdispatch.schedulers.queue import PoolLimits


class Recorder:
    """Collects a step's records and requests. Each record changes the state at once."""

    def __init__(self, state: RunState, limits_of: Callable[[Pool], PoolLimits]) -> None:
        self.state, self.limits_of = state, limits_of
        #: It is recorded for people, and decides nothing.
        self.time_of_day = 0.0
        self.records: list[ManagerRecord] = []
        self.requests: list[Request] = []
        self._told: set[tuple[int, str]] = set()

    def end_step(self, is_over: bool) -> Decisions:
        decisions = Decisions(self.records, self.requests, is_over)
        self.records, self.requests = [], []
        return decisions

    def poll_interval(self, pool: str) -> float:
        return self.limits_of(self.state.pools[pool]).poll_interval

    def record(self, record: ManagerRecord) -> None:
        self.state.apply_manager(record)
        self.records.append(record)

    def request(self, request: Request) -> None:
        self.requests.append(request)

    def has_told(self, topic: str) -> bool:
        return (self.state.config_count, topic) in self._told

    def tell(self, message: str, *, topic: str = "", routine: bool = False) -> None:
        """Tell the waiting user: of each topic, once for each configuration of the run."""
        if not (topic and self.has_told(topic)):
            self._told.add((self.state.config_count, topic))
            self.record(Notice(message, routine))

    def stop(self, error: DispatchError) -> None:
        if not self.state.stopped:
            self.record(Stopped.by(error, self.state.config_count))
