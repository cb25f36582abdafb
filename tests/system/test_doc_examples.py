"""The docs' examples run as they stand."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import TESTS, finished, results, script, shadow, start, status

ROOT = TESTS.parent


def blocks(page, language=r"\w+"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def bash(lines):
    return finished(start("bash", "-ec", lines))


@pytest.fixture
def readers_files():
    shutil.copy(TESTS / "doc_names.py", "doc_names.py")
    Path("reads").mkdir()
    for path in ("a.fq", "reads/a.fq"):
        Path(path).touch()
    Path("job.sh").write_text("#SBATCH -c 2\ntrue\n")
    Path("params.csv").write_text("id,fq,file\na,a.fq,a.fq\n")
    Path("commands.txt").write_text("true\n")
    for program in ("bwa", "gmx", "post", "solver", "app"):
        shadow(program, "echo $0")
        Path(program).symlink_to(f"bin/{program}")


def test_the_readmes_examples(own_slurm):
    program, commands, _ = blocks("README.md")
    Path("sweep.py").write_text(program)
    done = bash(f"python sweep.py\n{commands}python sweep.py")
    assert "sample 20" in done.stdout
    assert done.stdout.count("[1024, 59049, 1048576]") == 2
    assert "3 finished tasks reused" in done.stderr


def test_the_page_for_laptops(slurm_cluster_by_ssh):
    commands, program, *_ = blocks("docs/how-to/laptop.md")
    shutil.copy(TESTS / "doc_names.py", "work.py")
    Path("sweep.py").write_text(program)
    assert "{'energy': -64.0}" in bash(f"{commands}python sweep.py").stdout
    assert "-48.0" in Path("results.csv").read_text()


def test_the_pages_for_looking_at_a_run_and_steering_it(own_slurm):
    shutil.copy(TESTS / "doc_names.py", "work.py")
    pages = "how-to/sweeps how-to/watching how-to/steering how-to/troubleshooting"
    first = (
        blocks(f"docs/{page}.md", "sh")[0] for page in [*pages.split(), "reference/administrators"]
    )
    assert re.search(r"3.0 +32 +-96.0", bash("".join(first)).stdout)
    assert status()["tasks"]["done"] == 42
    assert len(hd.Run("run").results(status="replaced")) == 1


def test_the_first_run(own_slurm):
    _, profile, doctor, function, submit, look, fix = blocks("docs/start/first-run.md")
    Path("hpcdispatch.toml").write_text(profile)
    Path("work.py").write_text(function)
    assert "ZeroDivisionError" in bash(doctor + submit + look).stdout
    Path("work.py").write_text(function.replace("1 / x", "1 / x if x else None"))
    assert "9 finished tasks reused" in bash(fix).stderr
    assert results() == [None, *(1 / x for x in range(1, 10))]


@pytest.mark.parametrize(
    ("page", "then", "runs"),
    [
        ("sweeps", "", {"run": 45}),
        ("long-tasks", "d.submit(train, 500_000)", {"open": 1}),
        ("pipelines", "", {"open": 9}),
        ("resources", "", {}),
        ("commands", "", {"open": 2}),
        ("clusters", "", {}),
    ],
)
def test_the_python_of_a_page(own_slurm, readers_files, page, then, runs):
    examples = "d = own\n".join(["", *blocks(f"docs/how-to/{page}.md", "python"), then])
    opening = "import hpcdispatch as hd\nfrom doc_names import *\n"
    opening += "own = hd.Dispatcher('open', hd.SLURM(cores=16))\n"
    finished(script(f"{opening}{examples}\nown.shutdown()"))
    assert {run: status(run)["tasks"]["done"] for run in runs} == runs


@pytest.mark.parametrize(
    ("index", "printed"), [(0, "{'C': 10}"), (1, " 0.2 "), (2, "5"), (3, "[-16.0, -32.0]\n4950")]
)
def test_the_page_for_existing_code(own_slurm, index, printed):
    Path("app.py").write_text(blocks("docs/how-to/existing-code.md", "python")[index])
    [for_hydra] = blocks("docs/how-to/existing-code.md", "sh")
    assert printed in bash(for_hydra if index == 1 else "python app.py").stdout


def test_the_stages_of_the_pipeline_are_accepted(own_slurm, readers_files):
    # A later stage needs the earlier ones' tasks, which `script` stores without running them.
    [stages] = blocks("docs/how-to/pipelines.md", "sh")
    bash(stages.replace("submit run --detach", "script run --scheduler slurm"))
    assert status()["tasks"]["waiting"] == 3


@pytest.mark.parametrize(
    "page",
    [
        *(f"how-to/{page}" for page in ("sweeps", "long-tasks", "resources", "commands")),
        *("how-to/batch-scripts", "how-to/steering", "reference/parameter-files"),
    ],
)
def test_the_submissions_of_a_page_are_accepted(own_slurm, readers_files, page):
    shutil.copy("doc_names.py", "work.py")
    lines = "".join(blocks(f"docs/{page}.md", "sh")).replace("\\\n", "").splitlines()
    submissions = [line for line in lines if line.startswith("hpcdispatch submit run ")]
    dry_runs = "\n".join(submissions).replace("submit run ", "submit run --dry-run ")
    assert bash(dry_runs).stdout.count("#!/bin/bash") == len(submissions) > 0


@pytest.mark.parametrize(
    ("index", "printed"), [*enumerate(["285", "285", "True", "285", "10", "2"])]
)
def test_our_side_of_the_porting_page(own_slurm, ray, index, printed):
    found = re.findall(
        r"```(\w+)\n(.*?)```", (ROOT / "docs/start/porting.md").read_text(), re.DOTALL
    )
    (_, theirs), (language, ours) = found[2 * index :][:2]
    Path("job.sh").write_text(theirs)
    Path("work.py").write_text("def simulate(x): return x * x")
    Path("ours").write_text(ours)
    argv = ["python", "ours"] if language == "python" else ["bash", "-e", "ours"]
    assert printed in subprocess.check_output(argv, text=True).splitlines()
