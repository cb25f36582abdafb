"""A module of the user's, saved with the submission."""

import os
import time

import hpcdispatch as hd


def count_to(last):
    """Until the run is taken up again, it gets half way and waits to be interrupted."""
    counted = hd.restore([])
    while len(counted) < last:
        if "TAKEN_UP" not in os.environ and len(counted) == last // 2:
            print("half way", flush=True)
            time.sleep(600)
        counted.append(os.environ.get("TAKEN_UP", "first"))
        hd.checkpoint(counted)
    return counted


def square(x):
    return x * x
