"""A user's own script: what its header makes of the jobs, and what is said or refused."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdispatch.schedulers.user_script import JobArray

from helpers import here, refusal, shadow


def dry_run(header, flags=""):
    """The jobs' directives, and what is said. `header` has its lines between semicolons."""
    kind, prefix = ("pbs", "#PBS") if header.startswith("pbs") else ("slurm", "#SBATCH")
    lines = [f"{prefix} {line}" for line in header.removeprefix("pbs ").split("; ")]
    Path("job.sh").write_text("\n".join(["#!/bin/bash", *lines, "true\n"]))
    shadow("sinfo", "[[ $* == *=debug* ]] && echo 30:00 || echo infinite")
    shadow("qstat", "echo pbs_version = 23")
    done = here(f"submit run --scheduler {kind} --dry-run --batch-script job.sh {flags}")
    return re.findall(r"(?m)^#(?:SBATCH|PBS) (.*)", done.stdout), done.stderr


@pytest.mark.parametrize(
    ("header", "flags", "wanted", "unwanted"),
    [
        (
            "-c4 --mem 2G -t 2-0; --acc=ab -p big --gres=gpu:a100:1; --exclude n1  # old",
            "",
            "--cpus-per-task=4; --mem=2048M; --time=2-00:00:00; --account=ab; --partition=big; "
            "--gres=gpu:a100:1; --exclude=n1",
            "",
        ),
        ("-c 4 --mem=1000 -G 1", "--cores 16", "--mem=4000M; --gres=gpu:4", ""),
        ("-n 2 -c 3 --mem-per-cpu=1G", "", "--cpus-per-task=6; --mem-per-cpu=1024M", "--mem=6144M"),
        ("-c 4 --mem=1G", "--task-cores 2 --task-memory 3G", "--cpus-per-task=2; --mem=3072M", ""),
        (
            "-A ab -p big -t 600",
            "--account cd --queue q --walltime 2h",
            "--account=cd; --partition=q; --time=0-02:00:00",
            "",
        ),
        ("--exclude=n1", "--directive=--exclude=n2", "--exclude=n2", "--exclude=n1"),
        ("--gpus=2 --gres=gpumem:20g", "", "--gres=gpu:2", "--gres=gpumem:20g"),
        ("-t 5", "", "--time=0-01:00:00", ""),
        ("-t 5 -p debug", "", "--time=0-00:30:00", ""),
        ("-t 5 -q test", "", "--time=0-00:05:00", ""),
        (
            "-N 2 -n 7 --mem=0",
            "",
            "--nodes=2; --ntasks=7; --mem=0",
            "--nodes=1; --ntasks-per-node=1",
        ),
        ("-n 128", "", "--ntasks=128", "--nodes=1; --cpus-per-task=1"),
        (
            "pbs -l select=1:ncpus=4:mem=2gb:system=x,walltime=10:00:00; "
            "-q long -A ab; -l storage=s",
            "--cores 8",
            "-l select=1:ncpus=8:mem=4096mb:system=x; -l walltime=10:00:00; -q long; -A ab; "
            "-l storage=s",
            "",
        ),
        ("pbs -l nodes=1:ppn=2; -l pmem=1gb", "", "-l nodes=1:ppn=2; -l mem=2048mb", ""),
        (
            "pbs -l select=2:ncpus=4:mpiprocs=4",
            "",
            "-l select=2:ncpus=4:mpiprocs=4",
            "-l select=1:ncpus=1",
        ),
    ],
)
def test_jobs_are_sized_to_hold_the_tasks_and_flags_come_first(header, flags, wanted, unwanted):
    directives, _ = dry_run(header, flags)
    assert {*wanted.split("; ")} - {*directives} == set()
    assert {*unwanted.split("; ")} & {*directives} == set()


def test_the_header_outranks_a_profile():
    Path("hpcdispatch.toml").write_text('[default]\naccount = "mine"\ncores = 8\nwalltime = "2h"')
    directives, _ = dry_run("-A ab -c 2 -t 3:00:00")
    assert {"--account=ab", "--cpus-per-task=8", "--time=0-03:00:00"} <= {*directives}


@pytest.mark.parametrize(
    ("header", "flags", "said"),
    [
        (
            "--mail-type=END --signal=USR1@60",
            "",
            "not carried over: --mail-type=END, --signal=USR1@60.",
        ),
        ("-c 1\ndate\n#SBATCH -c 2", "", "-c 2 (after the first command)"),
        ("pbs -m abe -J 1-9:2", "", "not carried over: -m abe."),
        ("-A ab --exclude=n1", "--scheduler pbs", "not carried over: account=ab, --exclude=n1."),
        ("--gpus=2 --gres=gpumem:20g", "", "not carried over: --gres=gpumem:20g"),
        ("-a 1-99 -c 2", "--cores 8 a b", "up to 10 jobs, each with 4 tasks at a time"),
        ("-a 1-9", "--array 2,4", "script for 2 tasks"),
        ("-d afterok:7", "--skip-directive=--dependency", "script for 1 task"),
    ],
)
def test_what_is_not_carried_over_is_named(header, flags, said):
    assert said in dry_run(header, flags)[1]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("#SBATCH --array=5-1", "line 1, '--array=5-1': indices are written like"),
        ("#SBATCH --array=0-999999999", "the highest index is"),
        ("\n#SBATCH --time=4h", "line 2, '--time=4h': a time is written like"),
        ("#SBATCH -c $N", "must be a whole number"),
        ("#SBATCH --mem=lots", "not a size"),
        ("#SBATCH -c 2 two cores", "'two' is not a flag"),
        ("#SBATCH -J 'a", "No closing quotation"),
        ("#SBATCH -d afterok:7", "use --after"),
        ("#PBS -l walltime=4h", "a walltime is written like"),
        ("#PBS -l select=2\n#PBS -J 1-2\nmkdir $PBS_JOBID", "would share"),
        ("#SBATCH -D nope", "no folder nope"),
        ("\0", "is not a script"),
    ],
)
def test_a_bad_script_is_refused_by_line(content, complaint):
    Path("job.sh").write_text(content)
    assert complaint in refusal(
        "submit run --scheduler pbs --dialect openpbs --batch-script job.sh"
    )


@given(st.lists(st.tuples(*[st.integers(0, 40)] * 2, st.integers(1, 5)), min_size=1, max_size=4))
def test_each_index_of_a_list_comes_once_and_in_order(spans):
    text = ",".join(f"{first}-{first + length}:{step}" for first, length, step in spans)
    wanted = [i for i in range(99) if any(0 <= i - a <= n and not (i - a) % s for a, n, s in spans)]
    assert [*JobArray.read(f"{text}%3").indices] == wanted
