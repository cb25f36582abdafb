"""A short run of scripts/chaos.py, which has the checks."""

import random
import tempfile
from collections import Counter
from pathlib import Path

from chaos import run_with_faults


def test_a_sweep_survives_random_faults(can_make_hosts, folder):
    faults, chance = Counter(), random.Random(1)
    while faults.total() < 10:  # A sweep may end before it has had them all.
        sweep = Path(tempfile.mkdtemp(dir=folder))
        faults += run_with_faults(sweep, "dask", "here", 10 - faults.total(), chance)[0]
    assert faults.total() == 10
    assert len(faults) >= 4, "the faults were nearly all of one kind"
