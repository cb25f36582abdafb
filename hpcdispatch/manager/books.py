"""The run's state as a manager changes it."""

from hpcdispatch.journal.records import ManagerRecord, Notice
from hpcdispatch.journal.state import RunState


class Books:
    """Decisions take effect here at once. The shell journals them before it acts on any."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self._unwritten: list[ManagerRecord] = []
        self._told: set[str] = set()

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

    def take_unwritten(self) -> list[ManagerRecord]:
        unwritten, self._unwritten = self._unwritten, []
        return unwritten
