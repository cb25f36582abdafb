"""A module of the user's, saved with the submission. The script changes its SCALE."""

import os
import time

import hpcdispatch as hd

SCALE = 1


def count_to(last):
    """Its first attempt gets half way, and waits there to be paused."""
    counted = hd.restore([])
    word = "later" if counted else "first"
    while len(counted) < last:
        counted.append(word)
        hd.current_task().report(step=len(counted))
        while word == "first" and len(counted) == last // 2:
            hd.checkpoint(counted)
            time.sleep(0.1)
    return counted


def square(x):
    return SCALE * x * x + int(os.environ.get("CAMPAIGN_OFFSET", 0))


def total(count):
    return sum(hd.current_task().dispatcher.map(square, range(count)))
