"""Measuring a task's memory. Its slot knows its own, and the runner samples the whole tree."""

import ctypes
import functools
import math
import os
import re
import resource
import struct
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from hpcdispatch.file_io import shared_file
from hpcdispatch.processes import RUSAGE_UNIT

#: From the slot: a count of its readings, what it has leaked, and the peak of its earlier children.
_READING = struct.Struct("qqq")
#: After that, from the runner: the reading that its samples follow, and the highest of them.
_SAMPLE = struct.Struct("qq")
_SAMPLE_PERIOD, _SAMPLING_SHARE = 0.1, 0.02
_TRIMMED_FROM = 2**24


class MemoryGauge:
    """A small file through which a slot and its runner tell each other their figures, in bytes."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = shared_file(_READING.size + _SAMPLE.size) if fd is None else fd

    def reading(self) -> tuple[int, ...]:
        return _READING.unpack(os.pread(self.fd, _READING.size, 0))

    def tree_peak(self, reading: int) -> int:
        sampled, peak = _SAMPLE.unpack(os.pread(self.fd, _SAMPLE.size, _READING.size))
        return int(peak) if sampled == reading else 0

    def add_sample(self, reading: int, size: int) -> None:
        os.pwrite(self.fd, _SAMPLE.pack(reading, max(size, self.tree_peak(reading))), _READING.size)

    def peak(self, own: int, of_a_child: int) -> int:
        """The running task's peak, given those of the slot itself and of its largest child."""
        reading, leaked, _ = self.reading()
        of_a_child = of_a_child if of_a_child > own else 0  # A child begins as a copy of the slot.
        return max(max(own, self.tree_peak(reading)) - leaked, of_a_child, 0)

    def peak_of_dead(self, most: int) -> int:
        """The same from a dead slot's `Child.peak_memory`, which may be an earlier child's."""
        return self.peak(most if most > self.reading()[2] else 0, 0)


class SlotMemory:
    """A slot's own measurements. Where there is no /proc, they are all zero."""

    def __init__(self, gauge: MemoryGauge) -> None:
        self._gauge, self._readings = gauge, 0
        self._held = self._leaked = 0
        #: What it held after its first task, which may have filled a cache for the others.
        self._settled: int | None = None

    def peak(self, of_a_child: int) -> int:
        """The kernel keeps only the peak of the largest child so far, which may be this task's."""
        largest = _largest_child()
        is_ours = largest > self._gauge.reading()[2]
        return self._gauge.peak(_status("VmHWM"), max(of_a_child, largest if is_ours else 0))

    def reset(self, *, after_task: bool) -> None:
        """Begin a new peak. What tasks have left behind until now is no part of it."""
        if (held := _status("RssAnon")) > self._held + _TRIMMED_FROM:
            with suppress(AttributeError):  # What malloc only keeps for later is no leak.
                ctypes.pythonapi.malloc_trim(0)
            held = _status("RssAnon")
        if after_task:
            self._leaked = max(0, self._leaked + held - self._held)
            self._settled = self._settled or held
        self._held, self._readings = held, self._readings + 1
        os.pwrite(self._gauge.fd, _READING.pack(self._readings, self._leaked, _largest_child()), 0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_bytes(b"5")

    def has_outgrown(self, allowed: int) -> bool:
        growth = self._held - (self._settled or self._held)
        return self._held > allowed > 0 and growth > allowed / 2


def _largest_child() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * RUSAGE_UNIT


def _status(field: str) -> int:
    with suppress(OSError):
        if found := re.search(
            rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text("latin1")
        ):
            return int(found[1]) * 1024
    return 0


class NodeMemory:
    """The runner's measurements: the slots' process trees, and the kernel's kills for memory."""

    def __init__(self) -> None:
        self._due, self._kills, self._killed_at = 0.0, _count_kills(), -math.inf

    def has_killed_since(self, when: float, now: float) -> bool:
        if (kills := _count_kills()) > self._kills:
            self._kills, self._killed_at = kills, now
        return self._killed_at >= when

    def sample(self, gauges: Mapping[int, MemoryGauge], now: float) -> None:
        """Sample these slots, by their process ids, as often as a small share of a core allows."""
        if now < self._due:
            return
        began = time.thread_time()
        self.has_killed_since(now, now)
        readings = {pid: gauge.reading()[0] for pid, gauge in gauges.items()}
        children = defaultdict(list)
        for process in psutil.Process().children(recursive=True) if gauges else ():
            with suppress(psutil.Error):
                children[process.ppid()].append(process)
        for tree in ([slot] for slot in children[os.getpid()] if slot.pid in gauges):
            for process in tree:
                tree += children[process.pid]
            if len(tree) > 1:
                gauges[tree[0].pid].add_sample(readings[tree[0].pid], sum(map(_share_of, tree)))
        self._due = now + max(_SAMPLE_PERIOD, (time.thread_time() - began) / _SAMPLING_SHARE)


def _share_of(process: psutil.Process) -> int:
    """Its memory, with the pages that forks have in common counted once among them."""
    with suppress(psutil.Error):
        info = process.memory_full_info()
        return int(getattr(info, "pss", info.rss))
    return 0


def _count_kills() -> int:
    with suppress(OSError):
        if found := re.search(rb"oom_kill (\d+)", _kill_counter().read_bytes()):
            return int(found[1])
    return 0


@functools.cache
def _kill_counter() -> Path:
    """The file that counts the kills in this job's cgroup. The host's has other users' too."""
    groups = re.findall(r"(?m)^\d+:(memory|):(/.+)$", Path("/proc/self/cgroup").read_text())
    for controller, group in groups:
        name = "memory.oom_control" if controller else "memory.events"
        if (path := Path(f"/sys/fs/cgroup/{controller}{group}", name)).exists():
            return path
    return Path("/proc/vmstat")
