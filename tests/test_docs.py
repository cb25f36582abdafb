"""The docs' examples run as they stand, and the reference leaves nothing out."""

import re
import subprocess
from pathlib import Path

import pytest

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


@pytest.mark.parametrize(("index", "printed"), [*enumerate(["285", "285", "True", "285", "10"])])
def test_our_side_of_the_porting_page(own_slurm, ray, index, printed):
    page = (TESTS.parent / "docs" / "porting.md").read_text()
    language, ours = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)[1::2][index]
    Path("work.py").write_text("def simulate(x): return x * x")
    Path("ours").write_text(ours)
    argv = ["python", "ours"] if language == "python" else ["bash", "-e", "ours"]
    assert subprocess.check_output(argv, text=True).splitlines()[-1] == printed


def test_the_reference_has_every_name_and_option():
    reference = (TESTS.parent / "docs" / "reference.md").read_text()
    kinds = hd.SLURM, hd.PBS, hd.Local, hd.SSH, RunSettings, TaskOptions
    names = {*hd.__all__, *(name for kind in kinds for name in declared(kind))}
    assert {name for name in names if not re.search(rf"`{name}[`(]", reference)} == set()
