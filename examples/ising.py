"""The two-dimensional Ising model, which loses its magnetism near T = 2.27.

hpcdispatch submit run examples/ising.py:simulate --grid T=1.6:3.0:0.1 --grid L=16,32
"""

import math
import random
import time


def simulate(T, L=16, seconds=2):
    """Sample an L by L lattice at temperature T for so many seconds, by Metropolis' method."""
    spins = [[1] * L for _ in range(L)]
    samples, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        for _ in range(L * L):
            x, y = random.randrange(L), random.randrange(L)
            field = (
                spins[x - 1][y] + spins[(x + 1) % L][y] + spins[x][y - 1] + spins[x][(y + 1) % L]
            )
            if random.random() < math.exp(-2 * spins[x][y] * field / T):
                spins[x][y] *= -1
        samples.append(abs(sum(map(sum, spins))) / L**2)
    settled = samples[len(samples) // 4 :]
    return {"magnetisation": round(sum(settled) / len(settled), 3), "sweeps": len(samples)}
