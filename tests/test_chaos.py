"""A short run of scripts/chaos.py, which has the checks."""

import random

from chaos import harass


def test_a_sweep_survives_random_faults(own_slurm, folder):
    faults, _, _ = harass(folder, "dask", faults=10, chance=random.Random(1))
    assert faults.total() >= 3
