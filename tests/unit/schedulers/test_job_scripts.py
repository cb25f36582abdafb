"""Headers, templates and quoting."""

import base64
import os
import pickle
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hpcdispatch as hd

from helpers import TESTS, shadow

CENTRES = runpy.run_path(TESTS.parent / "examples" / "centres.py")["CENTRES"]

awkward = st.lists(
    st.sampled_from(
        [
            *"'\"\\ $`;&|#%*(){}\n\r\t~é",
            "$(touch pwned)",
            "\n#SBATCH -N 9",
            "\n#PBS -q x",
            "{{ 7 }}",
            "a",
            " -N 9",
        ]
    ),
    min_size=1,
    max_size=6,
).map("".join)


def header(scheduler):
    lines = scheduler.job_script().splitlines()
    return [line.split(" ", 1)[1] for line in lines if line.startswith(("#SBATCH", "#PBS"))]


@pytest.mark.parametrize("centre", CENTRES)
def test_a_centres_script_is_as_stored(centre, monkeypatch):
    monkeypatch.chdir("/")
    monkeypatch.setattr("hpcdispatch.schedulers.script.shell_tools", lambda *_: {})
    monkeypatch.setattr("hpcdispatch.schedulers.base.current_umask", lambda: 0o022)
    script = CENTRES[centre].job_script({"run_dir": "/scratch/run"})
    script = re.sub(r"exec .* (-m hpcdispatch.runner \S+) \S+", r"exec python \1 KWARGS", script)
    stored = TESTS / "scripts" / f"{centre}.sh"
    if os.environ.get("RENEW_STORED_SCRIPTS"):
        stored.write_text(script)
    assert script == stored.read_text()
    subprocess.run(["bash", "-n", stored], check=True)


@pytest.mark.parametrize(
    ("options", "memory"),
    [
        ({}, []),
        ({"memory": "2G"}, ["--mem=2048M"]),
        ({"memory_per_core": "1G"}, ["--mem-per-cpu=1024M"]),
        ({"memory": "2G", "skip_directives": ["--mem"]}, []),
        ({"memory_per_core": "1G", "skip_directives": ["--mem"]}, ["--mem-per-cpu=1024M"]),
        (
            {"memory": "2G", "skip_directives": "--mem", "directives": "#SBATCH --mem=0"},
            ["--mem=0"],
        ),
    ],
)
def test_each_sites_form_of_memory(options, memory):
    assert [line for line in header(hd.SLURM(**options)) if line.startswith("--mem")] == memory


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, ["-l select=2:ncpus=4:ngpus=1:mem=1024mb", "-l place=scatter"]),
        ({"resources": "ncpus"}, ["-l ncpus=8", "-l ngpus=2", "-l mem=2048mb"]),
        ({"resources": "nodes"}, ["-l nodes=2:ppn=4:gpus=1", "-l mem=2048mb"]),
        ({"dialect": "torque"}, ["-l nodes=2:ppn=4:gpus=1", "-l mem=2048mb"]),
    ],
)
def test_each_pbs_sites_form_of_size(options, size):
    lines = header(hd.PBS(nodes=2, cores=4, gpus=1, memory="1G", walltime="1d2h", **options))
    assert [line for line in lines if line.startswith("-l")] == [*size, "-l walltime=26:00:00"]


def test_torque_is_told_apart_by_its_version():
    shadow("qstat", "echo 'Version: 6.1.3' >&2")
    assert "-l nodes=1:ppn=1" in header(hd.PBS())


def test_a_directive_replaces_a_default():
    assert [line for line in header(hd.SLURM(directives=["-t 5"])) if "-t" in line[:3]] == ["-t 5"]
    lines = header(hd.PBS(directives=["-l select=1:bigmem=true"]))
    assert [line for line in lines if "select" in line] == ["-l select=1:bigmem=true"]


@pytest.mark.parametrize(
    ("scheduler", "nodes", "cores", "walltime"),
    [
        (hd.SLURM(directives=["--nodes=2", "-t 90"]), 2, 1, 5400),
        (hd.SLURM(directives=["-N2-4 -c 8", "--time=1-2"]), 2, 8, 93600),
        (hd.SLURM(directives=["--ntasks 6 # one for each", "--time=UNLIMITED"]), 1, 6, None),
        (
            hd.SLURM(nodes=2, cores=8, ranks_per_node=4, skip_directives="--ntasks-per-node"),
            2,
            8,
            3600,
        ),
        (hd.PBS(directives=["-l select=2:ncpus=4+ncpus=2,walltime=90"]), 3, 4, 90),
    ],
)
def test_the_size_of_a_job_is_what_its_header_asks_for(scheduler, nodes, cores, walltime):
    size = scheduler.size()
    assert (size.nodes, size.cores, size.walltime) == (nodes, cores, walltime)


@pytest.mark.parametrize(
    ("theirs", "placed"), [("excl", "scatter:excl"), ("excl:pack", "excl:pack"), ("free", "free")]
)
def test_chunks_are_scattered_unless_the_user_arranges_them(theirs, placed):
    lines = header(hd.PBS(nodes=2, directives=[f"-l place={theirs}"]))
    assert [line for line in lines if "place" in line] == [f"-l place={placed}"]


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        (hd.SLURM, {"memory": "1G", "memory_per_core": "1G"}, "memory_per_core"),
        (hd.SLURM, {"memory": "1G", "directives": ["--mem-per-cpu=1G"]}, "option memory"),
        (hd.SLURM, {"walltime": "1h", "directives": ["-t 5"]}, "option walltime"),
        (hd.SLURM, {"queue": "a", "partition": "b"}, "partition"),
        (hd.SLURM, {"directives": ["--array=0-9"]}, "--array"),
        (hd.SLURM, {"directives": ["qos=long"]}, "dash"),
        (hd.SLURM, {"cores": 3, "ranks_per_node": 2}, "ranks_per_node"),
        (hd.SLURM, {"walltime": "1m", "warn_before": "1m"}, "warn_before"),
        (hd.PBS, {"qos": "long"}, "qos"),
        (hd.PBS, {"gpus": "a100:2"}, "gpus"),
        (hd.PBS, {"cores": 2, "directives": ["-l ncpus=4"]}, "option cores"),
        (hd.PBS, {"dialect": "torque", "project": "p"}, "project"),
        (hd.PBS, {"dialect": "torque", "resources": "select"}, "select"),
        (hd.PBS, {"resources": "ncpus", "chunk": "a=b"}, "chunk"),
        (hd.Local, {"account": "a"}, "account"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(kind, options, named):
    with pytest.raises(hd.DispatchError, match=named):
        kind(**options)


@pytest.mark.parametrize("size", [1, 100_000])
def test_the_script_carries_the_runners_kwargs(size):
    script = hd.Local(python="./show").job_script({"extra": "x" * size})
    Path("show").write_text(
        '#!/bin/bash\n[[ $4 == @* ]] && cat "${4#@}" > seen || echo "$4" > seen'
    )
    Path("show").chmod(0o755)
    Path("job.sh").write_text(script)
    subprocess.run(["bash", "job.sh"], check=True)
    assert pickle.loads(base64.b64decode(Path("seen").read_text()))["extra"] == "x" * size


@given(awkward)
@example("a\n#SBATCH --nodes=9")
def test_no_value_adds_a_directive(value):
    for kind in (hd.SLURM, hd.PBS):
        expected = len(header(kind(account="a")))
        assert (
            len(header(kind(account="a", env={"X": value}, python=["python", value]))) == expected
        )
        try:
            lines = header(kind(account=value))
        except hd.DispatchError:
            continue
        assert len(lines) == expected
        [account] = [line for line in lines if line.startswith(("--account=", "-A "))]
        assert shlex.split(account) in ([f"--account={value.strip()}"], ["-A", value.strip()])


@given(awkward)
@settings(max_examples=40)
def test_no_value_adds_a_shell_command(value):
    show = ["bash", "-c", 'printf "%s|%s" "$X" "$0" > seen', value]
    Path("job.sh").write_text(hd.Local(env={"X": value}, python=show).job_script())
    subprocess.run(["bash", "job.sh"], check=True)
    assert Path("seen").read_bytes().decode() == f"{value}|{value}"
    assert not Path("pwned").exists()
