"""Prepare, fan out and reduce: the commonest gap between neighbouring primes.

Run it again and nothing is computed. Delete primes.txt, and all that depends on it is.
For a cluster, put hd.SLURM(cores=32) in place of hd.Local().
"""

from collections import Counter
from itertools import pairwise
from pathlib import Path

import hpcdispatch as hd

PARTS = 8


def sieve(limit, path):
    composite = {multiple for n in range(2, limit) for multiple in range(n * n, limit, n)}
    Path(path).write_text("\n".join(str(n) for n in range(2, limit) if n not in composite))


def count_gaps(path, part):
    gaps = [b - a for a, b in pairwise(map(int, Path(path).read_text().split()))]
    return Counter(gaps[part::PARTS])


def merge(counts):
    return sum(counts, Counter())


graph = hd.TaskGraph()
primes = graph.add("primes", sieve, (100_004, "primes.txt"), outputs="{path}", memory="100M")
parts = [
    graph.add(f"part {part}", count_gaps, ("primes.txt", part), after=primes, inputs="{path}")
    for part in range(PARTS)
]
graph.add("total", merge, (parts,))

with hd.Dispatcher("run", hd.Local()) as d:
    total = d.run_graph(graph)["total"].result()
print(f"The commonest of {total.total():,} gaps between primes is {total.most_common(1)[0][0]}.")
