"""What a kill for memory teaches about the waiting tasks of the same name."""

from collections import Counter

from hpcdispatch.journal.records import Outcome, Resized
from hpcdispatch.journal.task import DONE
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.resources import Demand
from hpcdispatch.units import format_memory

#: A small task may have been killed for its neighbour's sake, or by hand. So many were not.
_SMALL_KILLS = 3
#: After so many results in a row that would have fitted well into half the room, it is halved.
_SMALL_RESULTS = 20


class MemoryScales:
    """Raises a name's `Demand.scale` after kills, and lowers it if those were exceptions."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._state = recorder, recorder.state
        self._kills: Counter[tuple[str, int]] = Counter()
        self._small_results: Counter[str] = Counter()

    def note_kill(self, node: Node, demand: Demand, outcome: Outcome) -> None:
        """`demand` is what the attempt ran with."""
        name, doubled = self._name(outcome), 2 * demand.scale
        self._kills[name, doubled] += 1
        self._small_results[name] = 0
        is_large = (outcome.peak_memory or 0) > _room(node, demand) / 2
        is_telling = is_large or self._kills[name, doubled] >= _SMALL_KILLS
        if is_telling and doubled > self._state.scales.get(name, 1):
            self._recorder.record(Resized(self._state.config_count, name, doubled))
            room = _room(node, demand._replace(scale=doubled))
            self._recorder.tell(
                f"A task of {name} was killed for memory. It runs again, and such tasks now get "
                f"{format_memory(room)} each. Ask for that with --task-memory next time."
            )

    def note_successes(self, node: Node, successes: list[Outcome]) -> None:
        scales = self._state.scales
        for outcome in successes if scales else ():
            task = self._state.table.get(outcome.attempt.key)
            if (
                task
                and task.status is DONE
                and (scale := scales.get(name := self._name(outcome), 1)) > 1
            ):
                demand = Demand.of(self._state.submissions[task.submission].options)
                half = _room(node, demand._replace(scale=scale // 2))
                is_small = (outcome.peak_memory or 0) < half / 2
                self._small_results[name] = self._small_results[name] + 1 if is_small else 0
                # Each kill makes it more cautious, since kills cost more than room does.
                if self._small_results[name] >= _SMALL_RESULTS * max(self._kills[name, scale], 1):
                    self._small_results[name] = 0
                    self._recorder.record(Resized(self._state.config_count, name, scale // 2))
                    scales = self._state.scales

    def _name(self, outcome: Outcome) -> str:
        return self._state.submissions[self._state.table[outcome.attempt.key].submission].name


def _room(node: Node, demand: Demand) -> int:
    return node.size.memory_for(demand.on(node.size)) * 2**20
