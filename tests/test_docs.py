"""The README's examples run as they stand, and the reference leaves nothing out."""

import re
import subprocess
from pathlib import Path

import hpcdispatch as hd
from hpcdispatch.options import declared
from hpcdispatch.settings import RunSettings, TaskOptions

from helpers import TESTS, status


def test_the_readmes_examples(own_slurm):
    blocks = re.findall(r"```\w+\n(.*?)```", (TESTS.parent / "README.md").read_text(), re.DOTALL)
    _, function, commands, program = blocks
    Path("work.py").write_text(function)
    Path("sweep.py").write_text(program)
    steps = ["bash", "-e", "-c", f"{commands}python sweep.py"]
    done = subprocess.run(steps, capture_output=True, text=True, check=True)
    assert "{'energy': -16.0}" in done.stdout
    assert "42 finished tasks reused" in done.stderr
    assert status()["tasks"]["done"] == 45


def test_the_reference_has_every_name_and_option():
    reference = (TESTS.parent / "docs" / "reference.md").read_text()
    kinds = hd.SLURM, hd.PBS, hd.Local, RunSettings, TaskOptions
    names = {*hd.__all__, *(name for kind in kinds for name in declared(kind))}
    assert {name for name in names if not re.search(rf"`{name}[`(]", reference)} == set()
