"""The run's state as a manager changes it."""

from collections.abc import Callable

from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.records import ManagerRecord, Notice, Pool, Stopped
from hpcdispatch.journal.state import RunState
from hpcdispatch.manager.core.jobs.breaker import has_tripped
from hpcdispatch.schedulers import scheduler_of


class Books:
    """Decisions take effect here at once. The shell journals them before it acts on any."""

    def __init__(self, state: RunState, calendar: Callable[[], float]) -> None:
        """`calendar` gives the time of day, which is recorded for people and decides nothing."""
        self.state = state
        self.calendar = calendar
        self._unwritten: list[ManagerRecord] = []
        self._told: set[str] = set()

    @property
    def pools(self) -> list[Pool]:
        """What new jobs should be like."""
        return self.state.asked.pools if self.state.asked else []

    @property
    def is_loopback(self) -> bool:
        return all(scheduler_of(pool)._is_loopback for pool in self.pools)

    def poll_interval(self, pool: str) -> float:
        return scheduler_of(self.state.pools[pool]).poll_interval

    def has_given_up_on(self, pool: str) -> bool:
        return has_tripped(self.state.brake(pool), self.state.settings)

    @property
    def file_latency(self) -> float:
        return 0 if self.is_loopback else self.state.settings.file_latency

    def record(self, record: ManagerRecord) -> None:
        self.state.apply_manager(record)
        self._unwritten.append(record)

    def tell(self, message: str, *, topic: str | None = None, routine: bool = False) -> None:
        """Tell whoever waits. Of messages on one topic, only the first since the last ask."""
        if topic:
            if (topic := f"{self.state.asks} {topic}") in self._told:
                return
            self._told.add(topic)
        self.record(Notice(message, routine))

    def stop(self, error: DispatchError) -> None:
        if not self.state.stopped:
            self.record(Stopped.by(error, self.state.asks))

    def take_unwritten(self) -> list[ManagerRecord]:
        unwritten, self._unwritten = self._unwritten, []
        return unwritten
