"""Commands, called directly: placeholders, quoting, output and refusals."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcdispatch as hd

from helpers import (
    here,
    refusal,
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


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("{i:03d} {i:03} {T:.2f} {T:.1e} {i:x>3}", "007 007 0.50 5.0e-01 xx7"),
        ("{Sample Name}|{sample-id}|{model.depth:02d}", "a $(b)|s;|03"),
        ("{{i:03d}} {{Sample Name}} {{cores}} {cores}", "{i:03d} {Sample Name} {cores} 1"),
        ("{j:03d} {i: 1} {i:1} {i:0.5} {a-b} {{j:03d}} {} ${i:03d}",) * 2,
    ],
)
def test_formats_and_any_name_are_filled_and_other_braces_are_not(text, filled):
    params = {"i": "7", "T": "0.5", "Sample Name": "a $(b)", "sample-id": "s;", "model.depth": 3}
    assert hd.Command(["printf", "%s", text])(**params).stdout == filled
    assert hd.Command(f"printf %s '{text}'")(**params).stdout == filled


def test_cores_need_no_keywords_and_may_stand_in_arithmetic():
    assert hd.Command("echo $(({cores} + 1)) {x}")().stdout == "2 {x}\n"
    assert hd.Command("echo {cores}")(cores="many").stdout == "many\n"


def test_a_command_has_a_temporary_folder_that_goes_with_it():
    with pytest.raises(hd.CommandError) as failure:
        hd.Command("stat -c '%a %n' $TMPDIR; mkdir -m 500 $TMPDIR/x; false")()
    mode, folder = failure.value.stdout.split()
    assert (mode, Path(folder).exists()) == ("700", False)
    assert hd.Command("echo $TMPDIR", env={"TMPDIR": "/mine"})().stdout == "/mine\n"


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
        ("--grid a=1.5 -- echo {a:03d}", "{a:03d} cannot be filled with 1.5"),
        ("--grid a=1,x -- echo {a:.2f}", "takes a number"),
        ("--params spaced --shell 'echo `cat {sample id}`'", "backticks"),
        ("--grid a=1,2 --stdout out -- echo {a}", "2 tasks would overwrite out"),
        ("--grid a=1 --cwd case{a} -- true", "no folder case1"),
        ("--ok-codes 0,x -- true", "from 0 to 255"),
        ("WORK:square --grid i=1 --stdout out", "is for a command"),
        (
            "--grid m=1G,lots --task-memory {m} -- true",
            "{'m': 'lots'}: memory='lots' is not a size",
        ),
        ("--grid n=1,999 --task-cores {n} -- true", "it needs 999 cores"),
        ("--grid n=1 --task-cores {m} -- true", "Nothing fills {m}"),
        ("--after align -- true", "no tasks named 'align'"),
        ("--after true -- true", "cannot wait for that name"),
        ("--inputs '*.bam' -- true", "No file matches the input '*.bam'"),
        ("--files '{id}.fq' -- true", "No file matches '{id}.fq'"),
        ("--files '*.fq' -- true", "needs a plain name in braces"),
        ("--files {a} --grid a=1 -- true", "give 'a'"),
        ("--array 1-3 -- true", "is for --batch-script"),
        ("--params '' -- echo {a}", "cannot be read"),
        ("--grid a=003:001 -- echo {a}", "not a range"),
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


@pytest.mark.parametrize(
    ("line", "remark"),
    [
        ("--grid a='x y' --shell 'echo {a}'", "The first would run: echo 'x y'"),
        ("--shell 'echo {a}'", "no --params or --grid, so {a} stays"),
        ("--grid a=1,2 --shell 'echo $a'", "uses no parameter"),
        ("--grid i=1:9 --limit 2 -- echo {i}", "script for 2 tasks"),
        ("--grid n=2 --cores 4 --task-cores {n} -- echo {cores}", "would run: echo 2"),
        ("--grid 'f=*.fq' -- echo {f}", "--files '{name}.fq'"),
        ("--grid i=1-100 -- echo {i}", "write 1:100"),
        ("--grid sample-id=1 -- echo {sample-idd}", "Did you mean {sample-id}"),
        ("--grid i=1 -- echo {i} {I:03d}", "Did you mean {i:03d}"),
        ("--grid n=2.0 --cores 4 --task-cores {n} -- echo {cores}", "would run: echo 2"),
        ("-- bash job.sh", "use --batch-script job.sh"),
        ("-- echo --walltime 5m", "--walltime comes after --"),
    ],
)
def test_a_dry_run_shows_the_command_and_likely_slips(line, remark):
    Path("job.sh").write_text("#SBATCH --array=1-3\n")
    assert remark in here(f"submit run --scheduler local --dry-run {line}").stderr
