"""What a manager journals about clients, in case they or their journals vanish."""

import itertools

from hpcdispatch.journal.records import Idle
from hpcdispatch.journal.task import OPEN
from hpcdispatch.manager.core.recorder import Recorder

_CHECK_PERIOD = 1.0


class ClientMonitor:
    """A client that was killed on another host never closes, and only its silence tells."""

    def __init__(self, recorder: Recorder, now: float) -> None:
        self._recorder, self._state = recorder, recorder.state
        self._submissions_seen, self._checked_at = 0, now - _CHECK_PERIOD
        #: For each client, its count of records and when it was last active.
        self._active: dict[int, tuple[int, float]] = {}
        if not (self._state.live_jobs() or self._state.scaled):  # No job was being kept for them.
            earlier = sorted(self._state.clients.items())[:-1]
            self._active = {n: (client.records, -float("inf")) for n, client in earlier}

    def step(self, now: float) -> None:
        state = self._state
        if self._submissions_seen < len(state.submissions):
            new = itertools.islice(state.submissions.values(), self._submissions_seen, None)
            for seen in (submission.code_seen for submission in new):
                if seen not in state.code_seen:
                    self._recorder.record(seen)
            self._submissions_seen = len(state.submissions)
        if now - self._checked_at >= _CHECK_PERIOD and state.may_get_work and not state.scaled:
            self._checked_at = now
            self._find_idle(now)

    def _find_idle(self, now: float) -> None:
        state = self._state
        with_work = {id_[0] for id_ in state.submissions if state.table.counts[id_, OPEN]}
        for number, client in state.clients.items():
            records, active_at = self._active.get(number, (-1, now))
            if number in with_work or records != client.records:
                self._active[number] = client.records, now
            elif client.may_add_tasks and now - active_at > state.settings.idle_timeout:
                self._recorder.record(Idle(number, client.records))
