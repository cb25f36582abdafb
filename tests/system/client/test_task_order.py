"""The newest word wins, and a later stage waits for its input."""

from pathlib import Path

import hpcdispatch as hd

import work
from helpers import cli, status, wait_for

LOCAL = "submit run --scheduler local --cores 2"
GATE = "touch began; until [ -e gate ]; do sleep 0.1; done"


def outputs():
    return [path.read_text().strip() for path in sorted(Path().glob("out*"))]


def test_a_newer_task_withdraws_an_older_one_with_the_same_output():
    line = f"{LOCAL} --grid i=1:4 --outputs out{{i}}"
    cli(f"{line} --detach --shell '{GATE}; echo wrong > out{{i}}'")
    wait_for(lambda: Path("began").exists())
    assert "Cancelled 4 older tasks" in cli(f"{line} --shell 'echo right > out{{i}}'").stderr
    work.open_gate()
    assert "Nothing is left" in cli("resume run").stderr
    assert (outputs(), status()["state"]) == (["right"] * 4, "done")


def test_tasks_that_share_an_output_folder_do_not_withdraw_each_other():
    line = f"{LOCAL} --detach --outputs parts --shell '{GATE}; touch parts/{{i}}'"
    Path("parts").mkdir()
    cli(f"{line} --grid i=1:3")
    assert "Withdrew" not in cli(f"{line} --grid i=0:3").stderr
    merge = f"{LOCAL} --detach --name merge --inputs parts --shell 'ls parts > out'"
    cli(merge)
    work.open_gate()
    hd.Run("run").wait()
    assert outputs() == ["0\n1\n2\n3"]


def test_with_nothing_declared_a_corrected_command_runs_after_the_older_one():
    line = f"{LOCAL} --detach --name fit"
    cli(f"{line} --grid i=1:3 --shell '{GATE}; echo wrong > out{{i}}; exit {{i}}'")
    said = cli(f"{line} --grid i=2:4 --shell 'echo right > out{{i}}'").stderr
    assert "2 tasks of fit will wait" in said
    assert "`hpcdispatch cancel run --name fit`" in said
    wait_for(lambda: Path("began").exists())
    work.open_gate()
    hd.Run("run").wait()
    assert outputs() == ["wrong", "right", "right", "right"]


def test_so_does_one_without_parameters_but_not_within_a_script():
    cli(f"{LOCAL} --detach --shell '{GATE}; echo wrong > out'")
    wait_for(lambda: Path("began").exists())
    cli(f"{LOCAL} --detach --shell 'touch second; echo right > out'")
    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        d.submit(hd.Command("true; touch gate")).result()
        d.submit(hd.Command("true; until [ -e last ]; do sleep 0.1; done"))
        d.submit(hd.Command("true; touch last"))
    hd.Run("run").wait()
    assert outputs() == ["right"]


def test_a_second_stage_waits_for_the_task_that_makes_its_input():
    def stages():
        Path("gate").unlink(missing_ok=True)
        cli(f"{LOCAL} --detach --name one --inputs in --outputs a --shell '{GATE}; cp in a'")
        cli(f"{LOCAL} --detach --name two --inputs a --outputs out -- cp a out")
        work.open_gate()
        hd.Run("run").wait()
        return outputs()

    for text in ("old", "new"):
        Path("in").write_text(text)
        assert stages() == [text]
    assert (stages(), status()["tasks"]["total"]) == (["new"], 2)


def test_files_link_the_tasks_of_a_sweep_and_the_nodes_of_a_graph():
    def step(source, target):
        Path(target).write_text(Path(source).read_text() + target)

    def run():
        with hd.Dispatcher("run", hd.Local(cores=2)) as d:
            files = d.options(inputs="{source}", outputs="{target}")
            files.map(step, "ab", "bc")
            graph = hd.TaskGraph()
            graph.add("last", step, ("d", "e"))
            graph.add("first", step, ("c", "d"))
            files.run_graph(graph, targets="last")
        return Path("e").read_text()

    for text in "112":
        Path("a").write_text(text)
        assert run() == f"{text}bcde"
    assert len(cli("results run --all --format jsonl").stdout.splitlines()) == 8
