"""A node on which everything fails, on real Slurm. The simulation has the finer points."""

from pathlib import Path

from helpers import calls, cli, here, results, shadow, status

TASK = """
import os, time
def f(i):
    if os.environ["SLURMD_NODENAME"] == "n1":
        raise OSError(5, "Input/output error: /local/scratch")
    time.sleep(0.5)
    return i
"""


def whole_nodes(slurm, **options):
    return slurm.flags(cores=32, task_cores=16, **options)


def test_tasks_that_fail_on_one_node_run_again_elsewhere_at_no_cost(own_slurm):
    Path("task.py").write_text(TASK)
    said = cli(f"submit run task.py:f --grid i=0:59 {whole_nodes(own_slurm, max_jobs=3)}").stderr
    assert results() == list(range(60))
    assert "n1 is excluded" in said
    [host] = status()["bad_hosts"]
    assert (host["host"], host["state"]) == ("n1", "excluded")
    assert "/local/scratch" in host["reason"]
    assert "Host n1 is excluded" in here("status run").stdout


def test_so_do_those_that_one_node_kills(own_slurm):
    line = "--shell 'test $SLURMD_NODENAME != n1 || kill -9 $$; sleep 1' --grid i=0:39"
    cli(f"submit run {line} {own_slurm.flags(cores=32, task_cores=8, max_jobs=3)}")
    assert status()["tasks"]["done"] == 40


def test_a_name_that_has_failed_on_one_node_alone_names_it(own_slurm):
    Path("task.py").write_text(TASK)
    flags = whole_nodes(own_slurm, max_jobs=1)
    assert "all on n1" in cli(f"submit run task.py:f --grid i=0:99 {flags}", expect=1).stderr


def test_jobs_stay_off_a_node_on_which_one_has_failed(own_slurm):
    shadow("sbatch", 'real "$@"')
    flags = whole_nodes(own_slurm, max_jobs=1, setup='test "$SLURMD_NODENAME" != n1')
    cli(f"submit run WORK:square --grid i=0:3 {flags}")
    assert results() == [0, 1, 4, 9]
    assert ["--exclude=n1" in call for call in calls("sbatch")] == [False, True]
    assert [host["host"] for host in status()["bad_hosts"]] == ["n1"]


def test_a_task_that_fails_everywhere_is_retried_on_another_node_and_then_fails(own_slurm):
    Path("task.py").write_text(
        "import os, time, pathlib\n"
        "def f(i):\n"
        "    pathlib.Path('on-' + os.environ['SLURMD_NODENAME']).touch()\n"
        "    while len(list(pathlib.Path().glob('on-*'))) < 2: time.sleep(0.05)\n"
        "    if i == 0: raise OSError('bad input')"
    )
    flags = whole_nodes(own_slurm, max_jobs=2, max_retries=1)
    cli(f"submit run task.py:f --grid i=0:3 {flags}", expect=1)
    assert (status()["tasks"]["failed"], status()["bad_hosts"]) == (1, [])
    logs = here("logs run --failed").stdout
    assert (logs.count(" on n1"), logs.count(" on n2")) == (1, 1)


PICKY = "import os\nif 'HPCDISPATCH_JOB' in os.environ: import not_on_the_nodes\ndef f(i): pass"


def test_an_import_that_fails_on_every_node_is_quoted_when_the_run_stops(own_slurm):
    Path("picky.py").write_text(PICKY)
    flags = whole_nodes(own_slurm, max_jobs=4, max_failed_jobs=1)
    cli(f"submit run picky.py:f --grid i=0:99 {flags}", expect=1)
    assert "No module named 'not_on_the_nodes'" in status()["reason"]


def test_an_import_that_fails_on_every_node_stops_only_its_own_tasks(own_slurm):
    Path("picky.py").write_text(PICKY)
    flags = whole_nodes(own_slurm, max_jobs=1)
    here(f"script run WORK:square --grid i=0:3 {flags}")
    said = cli(f"submit run picky.py:f --grid i=0:9 {flags}", expect=1).stderr
    assert results()[:4] == [0, 1, 4, 9]
    assert "No module named 'not_on_the_nodes'" in said
    assert (status()["tasks"]["waiting"], status()["bad_hosts"]) == (10, [])
