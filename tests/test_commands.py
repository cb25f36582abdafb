"""Programs as tasks: filling them, their output, and going on across jobs."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcdispatch as hd

from helpers import (
    cli,
    cli_argv,
    finished,
    here,
    job_ids,
    refusal,
    results,
    start_cli,
    status,
    wait_for,
    warn_jobs,
)

AWKWARD = [
    "007",
    "a b",
    "$(touch hacked)",
    "it's",
    '"',
    "`touch hacked`",
    "*",
    "\\",
    "",
    "-n\n",
    "{x}",
]
LINES = [
    "printf %s {x}",
    "printf %s '{x}'",
    'printf %s "{x}"',
    "printf %s $'{x}'",
    "# it's {x}\nprintf %s {x}",
    'y="$(printf %s. "{x}")"; printf %s "${y%.}"',
    'printf %s "$(case a in a) printf %s {x}.;; esac)" | head -c -1',
    "f() { printf %s {x}; }; (f)",
    "cat <<'END' >/dev/null\nit's \"\nEND\nprintf %s {x}",
    'y={x}; [[ $y == {x} && 1 -lt 2 ]]; printf %s "$y"',
]


@pytest.mark.parametrize("cmd", [*LINES, ["printf", "%s", "{x}"]])
def test_a_value_arrives_as_it_is_and_is_never_code(cmd):
    assert [hd.Command(cmd)(x=value).stdout for value in AWKWARD] == AWKWARD
    assert not Path("hacked").exists()


@settings(max_examples=60)
@given(st.sampled_from(LINES), st.text("ab '\"\\$`(){}[]*;#!\né"))
def test_any_value_arrives_as_it_is(line, value):
    assert hd.Command(line)(x=value).stdout == value


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("echo {{x}} ${x-unset} x{1,2} {x}", "{x} unset x1 x2 7\n"),
        ("echo a b | awk '{print $2, {x}}'", "b 7\n"),
        ('echo "a\\{x}" $# {x}{x}', "a\\7 0 77\n"),
        ("cat <<< {x}; echo $((1 << 2)) `echo {{x}}`", "7\n4 {x}\n"),
    ],
)
def test_other_braces_survive(line, printed):
    assert hd.Command(line)(x=7).stdout == printed


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("echo `echo {x}`", "backticks"),
        ('echo "$(( (1 + 2) * {x} ))"', "arithmetic"),
        ("(( {x} > 1 ))", "arithmetic"),
        ("[[ {x} -gt 1 ]]", "arithmetic"),
        ("[[ -n a && 1 -eq 1 && 2 -lt {x} ]]", "arithmetic"),
        ("let y={x}", "arithmetic"),
        ("for i in 1; do let y={x}; done", "arithmetic"),
        ("a[{x}]=1", "arithmetic"),
        ("echo ${y:{x}}", "${...}"),
        ("cat <<END\n{x}\nEND", "here-document"),
    ],
)
def test_a_placeholder_is_refused_where_bash_would_evaluate_it(line, place):
    with pytest.raises(ValueError, match="stands in") as refused:
        hd.Command(line)(x="a[$(touch hacked)]")
    assert place in str(refused.value)


@pytest.mark.parametrize(
    "line",
    ["y={x}; echo $((y + 1))", '[[ 1 -lt "1 + {x}" ]]', "read {x}", "printf -v {x} 1", "ls >& {x}"],
)
def test_a_value_does_not_run_by_a_detour(line):
    with pytest.raises(ValueError, match=r"as code|twice"):
        hd.Command(line)(x="a[$(touch hacked)]")


def test_a_command_without_keywords_is_left_as_it_is():
    assert hd.Command("echo a | awk '{print}'; echo {{x}}")().stdout == "a\n{{x}}\n"


def test_a_failure_keeps_its_output_and_leaves_no_half_file():
    with pytest.raises(hd.CommandError, match=r"exit code 3\.\nwhy") as failure:
        hd.Command("echo half; (echo why >&2; exit 3) | cat", stdout="out/{id}")(id=1)
    assert (failure.value.returncode, failure.value.stderr) == (3, "why\n")
    assert list(Path("out").iterdir()) == []
    whole = hd.Command("echo $A; exit 3", cwd="out", env={"A": "{id}"}, stdout="{id}", ok_codes=[3])
    assert whole(id=1) == {"returncode": 3, "stdout": "", "stderr": ""}
    assert Path("out/1").read_text() == "1\n"


def test_output_of_any_bytes_and_length_is_kept_by_its_end():
    assert hd.Command(r"printf 'a\377\0b'")().stdout == "a\\xff\0b"
    printed = hd.Command("seq 1000000; sleep 1000 &")().stdout
    assert printed.endswith("999999\n1000000\n")
    assert "6,888,896 bytes" in printed[:100]
    assert len(printed) < 31_000


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--grid sample=1 -- echo {smaple}", "Did you mean 'sample'?"),
        ("--grid a=1 --shell 'echo {a}' --until 'test -e {b}'", "Nothing fills {b}"),
        ("--grid a=1 --shell 'echo `cat {a}`'", "backticks"),
        ("--params spaced -- echo '{sample id}'", "Rename the parameter"),
        ("--params '' -- echo {a}", "cannot be read"),
        ("--grid a=001:003 -- echo {a}", "not a range"),
        ("-- no-such-program", "no program 'no-such-program'"),
        ("--grid p=true,no-such-program -- {p}", "no program 'no-such-program'"),
        ("--shell './plain x | sort'", "chmod +x"),
        ("--commands plain", "no program 'ehco'"),
        ("--commands missing", "cannot be read"),
        ("--commands plain --grid a=1", "takes no parameters"),
        ("--shell true -- true", "exactly one way"),
        ("", "exactly one way"),
        ("echo hello", "-- PROGRAM"),
        ("--signal NOPE -- true", "must name a signal"),
    ],
)
def test_bad_commands_are_refused(line, complaint):
    Path("spaced").write_text("sample id\nA1\nA2")
    Path("plain").write_text("cd /\nehco")
    assert complaint in refusal(f"submit run --scheduler local {line}")


def test_a_program_that_setup_may_supply_is_not_refused():
    said = here("submit run --scheduler slurm --setup 'module load x' --dry-run -- no-such-program")
    assert "1 task" in said.stderr


def test_ten_thousand_commands_make_few_files_and_keep_their_output():
    lines = "".join(f"echo {i}\r\n" for i in range(10_000)) + "\n# a note\nfalse | true\n"
    argv = cli_argv("submit run --scheduler local --commands -")
    assert subprocess.run(argv, input=lines.encode(), capture_output=True).returncode == 1
    assert [result.stdout for result in results()[:-1]] == [f"{i}\n" for i in range(10_000)]
    assert status()["tasks"]["failed"] == 1
    assert sum(path.is_file() for path in Path("run").rglob("*")) < 30
    assert here("logs run --task 'command=echo 9999'").stdout.endswith("\n9999\n")


def test_python_and_the_command_line_make_the_same_tasks():
    Path("cells.csv").write_text('x\n007\n"a, b"\n')
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        sweep = d.parameter_sweep(hd.Command(["echo", "{x}"]), {"x": ["007", "a, b"], "y": 1})
        assert [result.stdout for result in sweep] == ["007\n", "a, b\n"]
        hog = [sys.executable, "-c", "import time; b = b'x' * 2**28; time.sleep(0.2)"]
        assert d.submit(hd.Command("echo $PWD")).result().stdout == f"{Path.cwd()}\n"
        assert d.submit(hd.Command(hog)).result().returncode == 0
        assert d.submit(hd.Command("echo no >&2; exit 4")).exception().returncode == 4
    assert hd.Run("run").results()[3]["peak_memory"] > 2**28
    rerun = "submit run --scheduler local"
    assert "2 finished" in here(f"{rerun} --params cells.csv --grid y=1 -- echo {{x}}").stderr
    assert "1 finished" in here(f"{rerun} --shell 'echo $PWD'").stderr


COUNTER = """#!/bin/bash
trap 'echo "warned $HPCDISPATCH_JOB_ID" >> log; exit 0' USR2
for earlier in $(cat jobs); do
    squeue -h -j $earlier 2>/dev/null | grep . && echo overlap >> log
done
echo $HPCDISPATCH_JOB_ID >> jobs
count=$(cat count)
while (( count < $1 )); do
    count=$((count + 1))
    echo $count | tee count
    while (( count % 2 == 0 && count < $1 )); do sleep 0.1; done
done
"""


def write_counter():
    """It counts, and after each second number waits for its warning."""
    Path("counter").write_text(COUNTER)
    Path("counter").chmod(0o755)
    Path("count").write_text("0")
    Path("jobs").touch()


def warn_at(count, slurm):
    wait_for(lambda: Path("count").read_text() == f"{count}\n")
    slurm.command("scancel", "--batch", "--signal=USR1", Path("jobs").read_text().split()[-1])


def test_a_resumable_command_is_warned_once_and_goes_on_when_its_job_has_gone(own_slurm):
    write_counter()
    with hd.Dispatcher("run", own_slurm.scheduler(max_jobs=2)) as d:
        command = hd.Command(
            "trap 'echo >> tidied' EXIT; ./counter 5 | cat && echo whole", stdout="counted"
        )
        future = d.options(resumable=True, signal="USR2").submit(command)
        warn_at(2, own_slurm)
        warn_at(4, own_slurm)
        assert future.result().returncode == 0
    first, second, _ = job_ids()
    assert Path("log").read_text() == f"warned {first}\nwarned {second}\n"
    assert Path("counted").read_text().split() == ["1", "2", "3", "4", "5", "whole"]
    assert Path("tidied").read_text() == "\n" * 3


def test_continuations_are_bounded_at_the_walltime():
    write_counter()
    flags = "--scheduler local --walltime 50s --warn-before 10s --resumable --signal USR2"
    said = cli(f"submit run {flags} --max-continuations 0 -- ./counter 100", expect=1).stderr
    assert "max_continuations=0" in said
    assert Path("log").read_text().count("warned") == 1


def test_until_runs_a_command_again_until_its_test_passes():
    line = "--shell 'echo x >> {n}' --until '[ $(wc -l < {n}) = {n} ]' --max-continuations 3"
    cli(f"submit run --scheduler local --grid n=3,9 {line}", expect=1)
    reached, beyond = hd.Run("run").results()
    assert (reached["status"], Path("3").read_text()) == ("done", "x\n" * 3)
    assert "does not pass" in beyond["error"]
    assert Path("9").read_text() == "x\n" * 4


def test_a_command_that_exits_well_on_a_cancel_is_not_done(batch):
    # The longer that a command has run, the longer its slot waits for a signal of its own.
    line = "[ -e ready ] && echo whole && exit; sleep 30"
    line += "; trap 'exit 0' TERM; touch ready; sleep 1000 & wait"
    with hd.Dispatcher("run", batch.scheduler(max_jobs=1)) as d:
        future = d.submit(hd.Command(line))
        wait_for(lambda: Path("ready").exists())
        batch.cancel(*job_ids())
        assert future.result().stdout == "whole\n"


@pytest.mark.parametrize(
    ("line", "remark"),
    [
        ("--grid a='x y' --shell 'echo {a}'", "The first would run: echo 'x y'"),
        ("--shell 'echo {a}'", "no --params or --grid, so {a} stays"),
        ("--grid a=1,2 --shell 'echo $a'", "uses no parameter"),
        ("-- echo --walltime 5m", "--walltime comes after --"),
    ],
)
def test_a_dry_run_shows_the_command_and_likely_slips(line, remark):
    assert remark in here(f"submit run --scheduler local --dry-run {line}").stderr


def test_a_command_that_is_killed_while_it_saves_is_told_of():
    flags = "--scheduler local --walltime 1h --warn-before 20s --resumable --max-continuations 0"
    client = start_cli(f"submit run {flags} --shell \"trap '' TERM; touch ready; sleep 1000\"")
    wait_for(Path("ready").exists)
    warn_jobs()
    finished(client, expect=1)
    assert "killed 1 task yet to save: raise warn_before" in status()["jobs"][0]["reason"]
    assert "raise warn_before" in here("logs run").stdout
