#!/usr/bin/env python3
"""Make the README's pictures of `status` and of the report, from a real run. It needs Chromium.

scripts/private_slurm.py scripts/pictures.py
"""

import fcntl
import inspect
import io
import os
import pty
import struct
import subprocess
import tempfile
import termios
import time
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

import hpcdispatch as hd

from headless import chromium

DOCS = Path(__file__).resolve().parent.parent / "docs" / "images"
_LIGHT = 230, 237, 243
_COLOURS = [(22, 27, 34), (255, 123, 114), (86, 211, 100), (227, 179, 65), _LIGHT, _LIGHT]
_THEME = TerminalTheme(_COLOURS[0], _LIGHT, [*_COLOURS, (88, 196, 220), _LIGHT])
_PROFILE = """
[default]
scheduler = "slurm"
cores = 4
memory = "3G"
walltime = "1m"
max_jobs = 3
poll_interval = "5s"
"""


def simulate(T, L):
    lattice = b"x" * (L * 2**20)
    for sweep in range(1, 21):
        time.sleep((L / 16 + 2 / (0.5 + abs(T - 2.27))) / 20)
        hd.current_task().report(sweep=50 * sweep, energy=-T * L * (1 - 1 / (sweep + 1)))
    if L == 64 and abs(T - 2.27) < 0.06:
        raise ArithmeticError(f"no convergence after {len(lattice) // 2**12} sweeps at T={T}")
    return {"energy": -T * L}


def run_in_terminal(argv, **popen):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 80, 0, 0))
    output = b""
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, **popen) as process:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert process.returncode == 0, output
    return output.decode()


def terminal_page(text):
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi(text))
    body = console.export_html(theme=_THEME, inline_styles=True, code_format="{code}")
    font = "14px/1.35 'DejaVu Sans Mono',monospace"
    return f'<meta charset="utf-8"><body style="background:#161b22;color:#e6edf3"><pre style="font:{font};margin:14px">{body}'  # noqa: E501


def photograph(page, name, width, height):
    shot = f"--screenshot={DOCS / name}"
    chromium(shot, f"--window-size={width},{height}", Path(page).absolute().as_uri())


def main():
    Path("model.py").write_text(f"import time, hpcdispatch as hd\n{inspect.getsource(simulate)}")
    Path("hpcdispatch.toml").write_text(_PROFILE)
    line = "hpcdispatch submit ising model.py:simulate --grid T=1.5:3.5:0.02 --grid L=8,16,32,64"
    subprocess.run([*line.split(), "--detach"], check=True)
    while hd.Run("ising").status()["tasks"]["done"] < 250:
        time.sleep(1)
    shown = run_in_terminal(["hpcdispatch", "status", "ising"], env={**os.environ, "TERM": "xterm"})
    text = "$ hpcdispatch status ising\n" + shown.replace("\r\n", "\n")
    hd.Run("ising").wait()
    Path("status.html").write_text(terminal_page(text))
    photograph("status.html", "status.png", 760, 19 * text.count("\n") + 120)
    subprocess.run(["hpcdispatch", "report", "ising"], check=True)
    photograph("report.html", "report.png", 1060, 1460)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
