#!/usr/bin/env python3
"""Make the README's pictures of `status` and of the report, from a real run. It needs Chromium.

scripts/private_slurm.py scripts/pictures.py
"""

import html
import os
import pty
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import hpcdispatch as hd

from headless import chromium

DOCS = Path(__file__).resolve().parent.parent / "docs"
_STYLES = {"1": "font-weight:bold", "2": "opacity:.4", "31": "color:#ff7b72"}
_STYLES |= {"32": "color:#56d364", "36": "color:#58c4dc"}


def simulate(T, L):
    lattice = b"x" * (L * 2**20)
    time.sleep(L / 16 + 2 / (0.5 + abs(T - 2.27)))
    if L == 64 and abs(T - 2.27) < 0.06:
        raise ArithmeticError(f"no convergence after {len(lattice) // 2**12} sweeps at T={T}")
    return {"energy": -T * L}


def on_a_terminal(*argv):
    ours, theirs = pty.openpty()
    subprocess.run(argv, stdout=theirs, check=True)
    os.close(theirs)
    output = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            output += chunk
    return output.decode()


def terminal_page(text):
    def span(found):
        return "</span></span>" if found[1] == "0" else f'<span style="{_STYLES[found[1]]}">'

    body = re.sub(r"\x1b\[(\d+)m", span, html.escape(text))
    font = "14px/1.35 'DejaVu Sans Mono',monospace"
    return f'<meta charset="utf-8"><body style="background:#161b22;color:#e6edf3"><pre style="font:{font};margin:14px">{body}'  # noqa: E501


def photograph(page, name, width, height):
    shot = f"--screenshot={DOCS / name}"
    chromium(shot, f"--window-size={width},{height}", Path(page).absolute().as_uri())


def main():
    slurm = hd.SLURM(cores=4, memory="1G", walltime="1m", max_jobs=3, poll_interval="5s")
    with hd.Dispatcher("ising", slurm) as d:
        d.parameter_sweep(simulate, {"T": hd.steps(1.5, 3.5, 0.02), "L": [8, 16, 32, 64]})
        while hd.Run("ising").status()["tasks"]["done"] < 250:
            time.sleep(1)
        text = "$ hpcdispatch status ising\n" + on_a_terminal("hpcdispatch", "status", "ising")
    Path("status.html").write_text(terminal_page(text))
    photograph("status.html", "status.png", 760, 19 * text.count("\n") + 120)
    subprocess.run(["hpcdispatch", "report", "ising"], check=True)
    photograph("report.html", "report.png", 1060, 1400)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
