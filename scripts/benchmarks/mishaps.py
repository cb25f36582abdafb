"""Each tool meets the same mishaps. Its tasks sleep, so the tools can meet one side by side."""

import time
from collections import Counter
from pathlib import Path

from benchmarks import work
from benchmarks.tools import TOOLS
from benchmarks.trial import Trial

MISHAPS = ("every job cancelled", "driver killed, and run again", "one task crashes")


def sweep(tool, count, crashes):
    if crashes:
        Path("crash").write_text(str(count // 3))
    with TOOLS[tool](wary=True) as map_:
        answers = map_(work.witnessed, range(count))
        work.note("right", sum(answer == i for i, answer in enumerate(answers)))


class _Ordeal:
    def __init__(self, tool, mishap, count):
        self._mishap, self._count, self._began = mishap, count, time.monotonic()
        self._trial = Trial(sweep, tool, count, mishap == MISHAPS[2])
        self._is_due = mishap != MISHAPS[2]
        self.verdict = None

    def _noted(self, event):
        record = self._trial.folder / "record"
        lines = record.read_text().splitlines() if record.exists() else []
        return [int(line.split()[1]) for line in lines if line.startswith(event)]

    def step(self, timeout):
        seconds, ended = time.monotonic() - self._began, self._noted("end")
        if self._is_due and len(ended) >= self._count // 3:
            self._is_due = False
            if self._mishap == MISHAPS[1]:
                self._trial.driver.kill()
                self._trial.driver.wait()
                self._trial.start()
            elif not self._trial.cancel_jobs():
                self.verdict = "has no jobs"
        is_gone, right = self._trial.has_ended, self._noted("right")
        if right or is_gone or seconds > timeout:
            redone = sum(times > 1 for times in Counter(ended).values())
            end = f"{right[0]} results" if right else "an error" if is_gone else "no end"
            undelivered = len({*ended}) - sum(right)
            self.verdict = f"{end} in {seconds:.0f} s; {redone} redone, {undelivered} undelivered"
        if self.verdict:
            self.end()

    def end(self):
        self._trial.end()


def meet(mishap, tools, count, timeout):
    """The mishap comes a third of the way. Returns a verdict for each tool.

    Where each task is a job, there are a third as many.
    """
    ordeals = []
    try:
        for tool in tools:
            due = time.monotonic() + 4  # So that they do not all import at once.
            while ordeals and time.monotonic() < due:
                _step(ordeals, timeout)
            ordeals.append(_Ordeal(tool, mishap, count // 3 if tool == "submitit" else count))
        while not all(ordeal.verdict for ordeal in ordeals):
            _step(ordeals, timeout)
    finally:
        for ordeal in ordeals:
            ordeal.end()
    return [ordeal.verdict for ordeal in ordeals]


def _step(ordeals, timeout):
    time.sleep(0.1)
    for ordeal in ordeals:
        if not ordeal.verdict:
            ordeal.step(timeout)
