#!/usr/bin/env python3
"""Write a random genome with its index, and 100 pairs of reads for each of four samples."""

import gzip
import random
import subprocess
from pathlib import Path

COMPLEMENT = str.maketrans("ACGT", "TGCA")

rng = random.Random(1)
genome = "".join(rng.choices("ACGT", k=20_000))
Path("genome.fa").write_text(f">chr1\n{genome}\n")
subprocess.run(["bwa", "index", "genome.fa"], check=True, capture_output=True)

Path("reads").mkdir(exist_ok=True)
for sample in ("S1", "S2", "S3", "S4"):
    starts = [rng.randrange(len(genome) - 300) for _ in range(100)]
    first = [genome[start : start + 75] for start in starts]
    second = [genome[start + 225 : start + 300].translate(COMPLEMENT)[::-1] for start in starts]
    for end, reads in (("R1", first), ("R2", second)):
        records = (f"@{sample}.{n}\n{read}\n+\n{'I' * 75}\n" for n, read in enumerate(reads))
        Path(f"reads/{sample}_{end}.fq.gz").write_bytes(gzip.compress("".join(records).encode()))
