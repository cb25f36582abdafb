"""The tasks. Every tool's workers import this, so it imports little."""

import copy
import os
import time
from pathlib import Path


def identity(x):
    if x == 0:
        Path("began").touch()
    return x


def ordinary(i):
    print("working on", i)
    return {"i": i, "half": i / 2}


def stalls_from(i, first):
    if i >= first:
        Path("stalled").touch()
        time.sleep(3600)
    return ordinary(i)


def add(*numbers):
    return sum(numbers)


def spin(seconds):
    """So much CPU, however fast the machine is just now and however much of a core it gets."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return seconds


def nap(seconds):
    time.sleep(seconds)
    return seconds


def whoami(_):
    time.sleep(0.3)
    return os.getpid()


def witnessed(i):
    """Half a second, in a record that no tool keeps. The file `crash` names a task to die."""
    note("start", i)
    if Path("crash").exists() and Path("crash").read_text() == str(i):
        os._exit(1)
    time.sleep(0.5)
    note("end", i)
    return i


def note(event, i):
    with Path("record").open("a") as record:
        record.write(f"{event} {i}\n")


def copies(count):
    for _ in range(count):
        copy.deepcopy({"grid": [[0.5] * 10 for _ in range(10)]})


def parses(count):
    import numpy

    for i in range(count):
        numpy.loadtxt(f"tables/{i}.txt")


def opens(count):
    for _ in range(count * 10):
        with open("tables/0.txt") as file:  # noqa: PTH123
            file.read()


def looks_up(count):
    for _ in range(count * 100):
        os.environ.get("SCALE")


def cpu_seconds(function, count):
    function(1)
    began = time.thread_time()
    function(count)
    return time.thread_time() - began


def make_array(length):
    import numpy

    return numpy.arange(length)


def pick(array, i):
    return int(array[i])
