"""Pipelines of a few lines, and options that each row fills."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import TESTS, cli, here, job_ids, needs, refusal, results, status, wait_for


def ran():
    """The commands that have run since the last call."""
    lines = Path("ran").read_text().split()
    Path("ran").write_text("")
    return sorted(lines)


def test_the_example_pipeline_outlives_its_jobs_and_redoes_only_what_has_changed(own_slurm):
    needs("bwa")
    needs("samtools")
    example = TESTS.parent / "examples" / "reads"
    subprocess.run([example / "make_reads.py"], check=True)
    Path("ran").touch()
    for program in ("bwa", "samtools"):
        # The last sample outlasts the first job.
        Path(f"bin/{program}").write_text(
            f"#!/bin/bash\necho $1:$(grep -o 'S[0-9]' <<<$* | head -1) >>{Path.cwd()}/ran\n"
            "[[ $* == *S4_R1* ]] && mkdir slept 2>/dev/null && sleep 1000\n"
            f'exec {shutil.which(program)} "$@"\n'
        )
        Path(f"bin/{program}").chmod(0o755)

    def run_pipeline():
        flags = "--scheduler slurm --cores 4 --walltime 1m --max-jobs 1 --poll-interval 2s"
        subprocess.run([example / "pipeline.sh", *flags.split()], check=True)
        assert hd.Run("run").wait()["state"] == "done"

    def count_reads():
        return int(subprocess.check_output(["/usr/bin/samtools", "view", "-c", "-F4", "all.bam"]))

    run_pipeline()
    order = Path("ran").read_text().split()
    assert order.index("sort:S1") < len(order) - 1 - order[::-1].index("mem:S4")
    assert (ran().count("mem:S4"), count_reads(), len(job_ids())) == (2, 800, 2)
    for path in Path("reads").glob("S2_*"):
        subprocess.run(f"zcat {path} | head -40 | gzip >new; mv new {path}", shell=True, check=True)
    run_pipeline()
    assert (ran(), count_reads()) == (["mem:S2", "merge:S1", "sort:S2"], 620)
    assert status()["tasks"]["total"] == 9


def test_later_stages_follow_files_that_are_yet_to_be_made_and_new_ones():
    def run_pipeline(limit=""):
        Path("go").unlink(missing_ok=True)
        lines = [
            f"--name a --cores 2 --files in/{{s}} --stdout a/{{s}} {limit} --shell "
            "'until [ -e go ]; do sleep 0.1; done; echo a{s} >>ran; cat in/{s}'",
            "--name b --files a/{s} --outputs b/{s} --shell 'echo b{s} >>ran; rev a/{s} >b/{s}'",
            "--name c --inputs 'b/*' --stdout b/all --shell 'echo c >>ran; cat b/?'",
            "--name d --after c --after a --shell 'echo d >>ran; wc -l <b/all'",
        ]
        said = [cli(f"submit run --scheduler local --detach {line}").stderr for line in lines]
        Path("go").touch()
        assert hd.Run("run").wait()["state"] == "done"
        return "".join(said)

    Path("in").mkdir()
    for name in "123":
        Path("in", name).write_text(f"{name}x\n")
    assert run_pipeline("--limit 2").count("using the jobs of") == 3
    assert (ran(), len(job_ids())) == (["a1", "a2", "b1", "b2", "c", "d"], 1)
    run_pipeline()
    assert (ran(), Path("b/all").read_text()) == (["a3", "b3", "c", "d"], "x1\nx2\nx3\n")
    assert [row["result"].stdout for row in hd.Run("run").results("d")] == ["3\n"]
    run_pipeline()
    assert ran() == []


@pytest.mark.quick
def test_wildcards_and_names_order_the_tasks_of_a_script_and_a_graph():
    def make(path):
        Path(path).write_text("x")

    def count():
        return len(list(Path().glob("out/*/*")))

    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        graph = hd.TaskGraph()
        graph.add("count", count, inputs="out/**/*.txt")
        for name in ("a", "[b]"):
            graph.add(name, make, (f"out/{name}/1.txt",), outputs="{path}")
        assert d.run_graph(graph)["count"].result() == 2
        folder = hd.Command("sleep 0.5; mkdir out/c; touch out/c/1.txt")
        d.options(name="folder", outputs="out/c").submit(folder)
        by_file = d.options(inputs="out/*/1.txt").submit(count)
        by_name = d.options(after="folder").submit(count)
        literal = d.options(inputs="{path}").submit(lambda path: 1, "out/[b]/1.txt")
        assert (by_file.result(), by_name.result(), literal.result()) == (3, 3, 1)


def test_each_row_fills_its_own_resources_and_variables():
    def show(x):
        return x, hd.current_task().cores, os.environ["TAG"]

    rows = [{"x": 1, "n": 2, "t": "1h"}, {"x": 2, "n": "", "t": ""}]
    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        view = d.options(cores="{n}", time_limit="{t}", env={"TAG": "{x:02d}/{cores} {time}"})
        assert [*view.parameter_sweep(show, rows)] == [(1, 2, "01/2 {time}"), (2, 1, "02/1 {time}")]
        line = 'echo {cores} "$TAG" $TMPDIR >&2; echo $TMPDIR >tmp{x}; [ {x} != 3 ] || sleep 1000'
        view.parameter_sweep(hd.Command(line), [rows[0], {"x": 3, "n": 1, "t": "3s"}])
        wait_for(lambda: status()["tasks"]["failed"])
        wait_for(lambda: not Path(Path("tmp3").read_text().strip()).exists(), timeout=30)
    first, _, command, killed = hd.Run("run").results()
    assert first["n"] == 2
    assert command["result"].stderr.startswith("2 01/2 {time} /")
    assert "time_limit of 3s" in killed["error"]


@pytest.mark.quick
def test_a_commands_files_and_codes_as_flags():
    flags = "--scheduler local --cwd d{i} --stdout out --stderr err --ok-codes 0,3 --grid i=1:2"
    line = f"submit run {flags} --shell 'echo {{i}} | tee -a ../ran; echo e >&2; exit 3'"
    cli(line)
    assert [Path(path).read_text() for path in ("d2/out", "d2/err")] == ["2\n", "e\n"]
    Path("d1/out").unlink()
    cli(line)
    assert (ran(), [result.returncode for result in results()]) == (["1", "1", "2"], [3, 3])
    assert "fills no placeholders" in here("resume run --task-cores {i}", expect=2).stderr


@pytest.mark.quick
def test_files_within_a_folder_that_is_yet_to_be_made_are_not_guessed():
    here("script other --scheduler slurm --outputs reads -- mkdir reads")
    assert "not known yet" in refusal("submit other --files reads/{s}.fq -- true")


@pytest.mark.quick
def test_files_that_an_unfinished_stage_writes_without_saying_so_are_not_matched():
    Path("out").mkdir()
    Path("out/a.txt").touch()
    here("script other --scheduler slurm --name up --grid s=a,b --shell 'echo > out/{s}.txt'")
    for later in ("--files out/{s}.txt", "--inputs out/*.txt"):
        assert "up writes out/{s}.txt" in refusal(f"submit other {later} -- true")


@pytest.mark.quick
def test_a_renamed_folder_is_another_match_and_a_lines_own_outputs_are_none():
    Path("d/b").mkdir(parents=True)
    for path in ("d/b/x", "a.txt", "k.cfg"):
        Path(path).touch()
    line = "submit run --scheduler local --files {s}.txt --files {c}.cfg --stdout {s}.{c}.txt"
    cli(line := f"{line} --inputs d/*/x --shell 'ls d'")
    Path("d/b").rename("d/c")
    cli(line)
    assert (status()["tasks"]["total"], Path("a.k.txt").read_text()) == (1, "c\n")


@pytest.mark.quick
def test_a_function_that_has_run_may_then_have_options_with_placeholders():
    def cores(n):
        return hd.current_task().cores

    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        assert d.submit(cores, 3).result() == 1
        assert d.options(cores="{n}").submit(cores, 2).result() == 2


@pytest.mark.parametrize("option", ["--env V={}", "--setup 'export V={}'"])
@pytest.mark.parametrize(
    ("then", "printed"), [("wait run", "1122"), ("resume run --max-jobs 2", "1122"), (None, "3322")]
)
def test_waiting_tasks_keep_the_setup_of_their_own_line(option, then, printed):
    line = "run --grid i=1:2 --shell 'test -e {0}.go; echo $V' --name {0} {1} --scheduler"
    Path("b.go").touch()
    if then == "wait run":
        here(f"script {line.format('a', option.format(1))} slurm")
    else:
        cli(f"submit {line.format('a', option.format(1))} local", expect=1)
    Path("a.go").touch()
    cli(f"submit {line.format('b', option.format(2))} local")
    cli(then or f"resume run {option.format(3)}")
    assert "".join(result["stdout"].strip() for result in results()) == printed


CHAIN = ("in", "mid"), ("mid", "out")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--shell 'sort in > mid'", "-- head mid"),
        ("--grid i=1,2 --shell 'cat in > mid; : {i}'", "--grid i=1 --shell 'cat mid; : {i}'"),
        tuple(f"--grid a={a} --grid b={b} --shell 'cat {{a}} | tee {{b}}'" for a, b in CHAIN),
    ],
)
def test_a_file_that_an_earlier_stage_has_written_undeclared_is_compared(first, second):
    for text in ("one\n", "two\n"):
        Path("in").write_text(text)
        for name, stage in (("a", first), ("b", second)):
            cli(f"submit run --scheduler local --on-code-change rerun --name {name} {stage}")
        assert hd.Run("run").results("b")[0]["result"]["stdout"] == text


def test_a_setup_from_resume_outlasts_a_later_line():
    line = "submit run --scheduler local --name {0} --shell 'test -e {0}.go; echo {0}$V'"
    cli(line.format("a"), expect=1)
    cli("resume run --env V=1", expect=1)
    Path("a.go").touch()
    Path("b.go").touch()
    cli(line.format("b"))
    cli("resume run")
    assert [result["stdout"] for result in results()] == ["a1\n", "b\n"]


def test_each_of_several_pools_keeps_its_setup_through_a_later_line():
    pools = [hd.Local(cores=n, env={"V": f"pool{n}"}) for n in (1, 2)]
    with hd.Dispatcher("run", pools) as d:
        assert d.options(cores=2).submit(hd.Command("test -e go; echo $V")).exception()
    cli("submit run --scheduler local --cores 2 --name later --env V=later --shell 'echo $V'")
    Path("go").touch()
    cli("resume run")
    assert [result["stdout"] for result in results()] == ["pool2\n", "later\n"]


def test_add_pool_gives_its_setup_to_no_other_lines_tasks():
    later = "submit run --scheduler local --name b --env V=b --shell 'test -e go; echo $V'"
    with hd.Dispatcher("run", hd.Local(cores=1, env={"V": "a"})) as d:
        assert d.submit(os.getenv, "V", 1).result() == "a"
        cli(later, expect=1)
        d.add_pool(hd.Local(cores=2, env={"V": "a"}))
        assert d.options(cores=2).submit(os.getenv, "V", 2).result() == "a"
    Path("go").touch()
    cli("resume run")
    assert results()[1]["stdout"] == "b\n"


def test_the_setups_of_several_lines_share_max_jobs():
    alone = "--shell 'mkdir busy; sleep 2; rmdir busy; echo ${V}'"
    for name in "ab":
        here(f"script run --scheduler slurm --name {name} --env V={name} {alone}{name}")
    cli("resume run --scheduler local --cores 1")
    assert [result["stdout"] for result in results()] == ["aa\n", "bb\n"]


def test_a_declared_input_does_not_hide_the_other_files_of_a_named_folder():
    Path("data").mkdir()
    Path("data/meta").touch()
    for text in ("one\n", "two\n"):
        Path("data/x").write_text(text)
        flags = "--scheduler local --on-code-change rerun --inputs data/meta"
        cli(f"submit run {flags} -- grep -rh . data")
        assert results()[0]["stdout"] == text


def test_a_stage_with_no_job_options_has_the_setup_of_the_one_before_it():
    first = "submit run --scheduler local --name a --env V=a --stdout mid -- echo"
    later = "submit run --name b --inputs mid --shell 'echo $V'"
    cli(first)
    cli(later)
    cli("submit run --scheduler local --name other --env V=other -- true")
    assert "1 finished task reused" in cli(later).stderr
    assert results()[1]["stdout"] == "a\n"
