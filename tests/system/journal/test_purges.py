"""A scratch file system has deleted some of a run's files."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

import hpcdispatch as hd
from hpcdispatch.journal.directory import RunDirectory

import work
from helpers import cli, here, results, squares, status


def sweep(last, flags=""):
    return cli(f"submit run WORK:square --grid i=0:{last} --scheduler local --cores 1 {flags}")


def purge(*patterns):
    for pattern in patterns:
        [first, *_] = sorted(Path("run").glob(pattern))
        shutil.rmtree(first) if first.is_dir() else first.unlink()


def done_tasks():
    """As both `status` and `results` have them."""
    rows = hd.Run("run").results()
    counts = {state: count for state, count in status()["tasks"].items() if count}
    assert counts == {"total": len(rows), **Counter(row["status"] for row in rows)}
    return counts.get("done", 0)


@pytest.mark.parametrize(
    ("gone", "named"),
    [
        ("leases/000001", "leases/000001/journal"),
        ("leases/000001/journal", "leases/000001/journal"),
        ("leases/000002", "leases/000002"),
        ("leases/000002/journal", "leases/000002/journal"),
        ("hpcdispatch-format", "hpcdispatch-format"),
        ("clients/000001", "clients/000001/journal"),
        ("clients/000001/journal", "clients/000001/journal"),
    ],
)
def test_what_is_gone_is_named_and_another_copy_is_used(gone, named):
    sweep(4)
    sweep(9)
    purge(gone)
    assert done_tasks() == (5 if gone.startswith("clients") else 10)
    assert f"purged: {Path('run', named).resolve()}" in here("status run").stdout
    assert named in here("results run").stderr
    sweep(10)
    assert (done_tasks(), sorted(results())) == (11, squares(11))
    assert sorted(work.noted("start")) == list(range(11))


@pytest.mark.parametrize("kind", ["clients", "leases"])
def test_a_process_that_died_as_it_took_its_number_is_no_purge(kind):
    sweep(1, "--file-latency 1")
    getattr(RunDirectory("run"), kind).claim_next()
    sweep(2, "--file-latency 1")
    assert (done_tasks(), status()["damage"]) == (3, [])
    assert "purged" not in here("results run").stderr


def test_when_both_copies_are_gone_only_their_tasks_run_again():
    sweep(4)
    [first_job] = Path("run/jobs").iterdir()
    sweep(9)
    purge("leases/000001", f"jobs/{first_job.name}")
    assert done_tasks() == 5
    sweep(9)
    assert results() == squares(10)
    assert sorted(work.noted("start")[10:]) == list(range(5))


def test_when_the_only_lease_is_gone_its_number_hides_nothing():
    sweep(2)
    purge("leases/000001")
    sweep(3)
    assert (done_tasks(), work.noted("start")) == (4, [0, 1, 2, 3])


@pytest.mark.parametrize("later", [[], ["clients/000002/journal"]])
def test_newer_code_does_not_vouch_for_results_whose_own_is_lost(later):
    line = "submit run task.py:f --scheduler local --grid i="
    Path("task.py").write_text("def f(i): return i")
    cli(f"{line}1:3")
    purge("clients/000001/journal", "leases/000001/journal")
    Path("task.py").write_text("def f(i): return -i")
    cli(f"{line}4:5")
    purge(*later)
    assert "the record of its code is lost" in cli(f"{line}1:5", expect=2).stderr


def test_a_result_whose_file_is_gone_has_failed_and_is_redone():
    Path("task.py").write_text(
        "def f(i): print(i, file=open('ran', 'a')); return bytes(100_000 * i)"
    )
    cli(line := "submit run task.py:f --grid i=0:2 --scheduler local")
    [largest] = (path for path in Path("run/blobs").iterdir() if path.stat().st_size > 200_000)
    largest.unlink()
    assert (done_tasks(), status()["state"]) == (2, "failed")
    assert largest.name in status()["damage"][0]
    assert "is gone" in hd.Run("run").results()[2]["error"]
    assert "Submit the same work again" in cli("resume run", expect=2).stderr
    cli(line)
    assert (list(map(len, results())), status()["damage"]) == ([0, 100_000, 200_000], [])
    assert sorted(Path("ran").read_text().split()) == ["0", "1", "2", "2"]


def test_a_purge_while_the_client_is_open_is_named_once_the_run_ends():
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        zeros = d.submit(bytes, 300_000).result()
        [value] = (path for path in Path("run/blobs").iterdir() if zeros in path.read_bytes())
        value.unlink()
    assert done_tasks() == 0
    assert value.name in status()["damage"][0]


def test_a_result_whose_client_journal_is_gone_is_not_reused_for_other_code():
    Path("task.py").write_text("def f(i): return i")
    cli(line := "submit run task.py:f --grid i=0:2 --scheduler local")
    purge("clients/000001/journal")
    Path("task.py").write_text("def f(i): return -i")
    assert "the record of its code is lost" in cli(line, expect=2).stderr
    cli(f"{line} --on-code-change rerun")
    assert results() == [0, -1, -2]
