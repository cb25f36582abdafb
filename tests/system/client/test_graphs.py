"""Dependencies between tasks, and on files."""

import operator
import os
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd

import work
from helpers import TESTS, finished, here, job_ids, manager_pid, results, script, status, wait_for


def dispatcher(**options):
    return hd.Dispatcher("run", hd.Local(cores=2), **options)


def add_unless_broken(i, *terms):
    work.note("start", i)
    if Path(f"broken{i}").exists():
        raise ValueError(f"{i} is broken")
    return i + sum(terms)


def diamond():
    graph = hd.TaskGraph()
    top = graph.add("top", add_unless_broken, (1,))
    sides = [graph.add(name, add_unless_broken, (i, top)) for i, name in ((2, "a.b"), (3, "a-b"))]
    graph.add("bottom", add_unless_broken, (4, *sides))
    graph.add("aside", add_unless_broken, (5,), after="a-b")
    return graph


@pytest.mark.quick
def test_futures_anywhere_among_the_arguments_become_their_results():
    with dispatcher() as d:
        first, sweep = d.submit(work.gated, 3), d.parameter_sweep(work.square, {"i": [1, 2]})
        nested = d.submit(lambda a, b: (a, b), [first, {"k": (first,)}], b=sweep)
        last = d.options(after=[first]).submit(work.noted, "end")
        echoed = d.submit(hd.Command("echo {x}"), x=first)
        assert list(sweep) == [1, 4]
        assert not (nested.done() or last.done())
        work.open_gate()
        assert nested.result() == ([9, {"k": (9,)}], [1, 4])
        assert (3 in last.result(), echoed.result().stdout) == (True, "9\n")

        links = [d.submit(operator.add, 0, 30)]
        for _ in range(1200):  # Deeper than Python recurses. It breaks where it reaches zero.
            links.append(d.submit(lambda n: n // n * (n - 1), links[-1]))
        assert links[30].result() == 0
        with pytest.raises(hd.DependencyError, match="ZeroDivisionError"):
            links[-1].result()
        leaves = [d.submit(abs, -i) for i in range(2000)]
        assert d.submit(sum, leaves).result() == sum(range(2000))


def test_a_failure_spares_other_branches_and_a_rerun_runs_only_what_is_missing():
    Path("broken2").touch()
    with dispatcher() as d:
        assert list(d.run_graph(diamond(), targets="top")) == ["top"]
        futures = d.run_graph(diamond())
        streamed = [name for name, _ in futures.as_completed()]
    assert sorted(streamed) == sorted(futures)
    assert (futures["a-b"].result(), futures["aside"].result()) == (4, 5)
    with pytest.raises(hd.DependencyError, match=r"'a\.b'.*2 is broken"):
        futures["bottom"].result()
    Path("broken2").unlink()
    with dispatcher() as d:
        assert d.run_graph(diamond())["bottom"].result() == 11
    assert sorted(work.noted("start")) == [1, 2, 2, 3, 4, 5]


def test_without_keep_going_nothing_starts_after_a_failure_until_it_is_resumed():
    Path("broken0").touch()
    graph = hd.TaskGraph()
    graph.add("bad", add_unless_broken, (0,))
    slow = graph.add("slow", work.gated, (1,))
    graph.add("unrelated", add_unless_broken, (2, slow))
    with dispatcher() as d:
        futures = d.run_graph(graph, keep_going=False)
        with pytest.raises(hd.DependencyError, match="stopped at 'bad'"):
            futures["unrelated"].result()
        work.open_gate()
    assert 2 not in work.noted("start")
    Path("broken0").unlink()
    hd.Run("run").resume()
    hd.Run("run").wait()
    assert results() == [0, 1, 3]


def test_a_graph_goes_on_without_client_and_manager_which_never_load_its_values():
    client = script("""
import os, hpcdispatch as hd, work
class Parcel:
    def __reduce__(self):
        return work.note, ("loaded", 0)
def make(i):
    work.gated(i)
    return Parcel(), bytes(100_000)
d = hd.Dispatcher("run", hd.Local(cores=1))
d.submit(work.square, d.submit(lambda pair: len(pair[1]), d.submit(make, 1))).result()
""")
    wait_for(lambda: work.noted("start") and status()["tasks"]["total"] == 3)
    client.kill()
    psutil.Process(manager_pid()).kill()
    work.open_gate()
    wait_for(lambda: status()["state"] == "done")
    loaders = {line.split()[2] for line in Path("record").read_text().splitlines()}
    assert (work.noted("loaded"), loaders) == ([0], {str(work.pid_of(1))})
    assert work.noted("end") == [1, 100_000]
    finished(client, expect=-9)


def test_a_changed_input_a_missing_output_or_force_redoes_a_task_and_its_dependants():
    def shout(source, target):
        work.note("start", len(source))
        Path(target).write_text(Path(source).read_text().upper())

    def pipeline(d, force=False):
        files = d.options(inputs="{source}", outputs="{target}")
        first = files.options(force=force).submit(shout, "a", "bb")
        second = files.options(after=first).submit(shout, "bb", "out")
        return d.options(after=second).submit(Path("out").read_text).result()

    def answer_and_starts(**options):
        Path("record").unlink(missing_ok=True)
        with dispatcher() as d:
            return pipeline(d, **options), work.noted("start")

    Path("a").write_text("old")
    assert answer_and_starts() == ("OLD", [1, 2])
    Path("a").write_text("old")
    assert answer_and_starts() == ("OLD", [])
    before = Path("a").stat()
    Path("a").write_text("new")
    os.utime("a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer_and_starts() == ("NEW", [1, 2])
    Path("out").unlink()
    assert answer_and_starts() == ("NEW", [2])
    assert answer_and_starts(force=True) == ("NEW", [1, 2])


def test_an_output_that_another_task_has_overwritten_is_made_again():
    Path("real").mkdir()
    Path("folder").mkdir()
    Path("folder/link").symlink_to("../real")
    for number in "121":
        with dispatcher() as d:
            made = d.options(outputs="data").submit(Path("data").write_text, number)
            assert d.options(after=made).submit(Path("data").read_text).result() == number
            Path("real/file").write_text(number)
            through_link = d.options(inputs="folder").submit(Path("folder/link/file").read_text)
            assert through_link.result() == number


def test_a_bad_graph_is_refused_by_name_and_nothing_is_queued():
    def refusal(*nodes, **options):
        with pytest.raises(ValueError) as caught:
            graph = hd.TaskGraph()
            graph.add("good", abs, (1,))
            for name, keywords in nodes:
                graph.add(name, abs, (2,), **keywords)
            d.run_graph(graph, **options)
        return str(caught.value)

    with hd.Dispatcher("other", hd.Local(cores=1)) as other:
        stranger = other.submit(abs, 1)
    with dispatcher() as d:
        cycle = refusal(("a", {"after": "b"}), ("b", {"after": "a"}))
        assert all(word in cycle for word in ("cycle", "'a'", "'b'"))
        assert "already has a node 'good'" in refusal(("good", {}))
        assert "Did you mean 'good'?" in refusal(("a", {"after": "god"}))
        assert "targets has 'z'" in refusal(targets=["z"])
        assert "/other cannot be a dependency" in refusal(("a", {"after": stranger}))
        assert "nodes have key='k'" in refusal(("a", {"key": "k"}), ("b", {"key": "k"}))
        assert "gone.txt of 'a'" in refusal(
            ("b", {"outputs": "other.txt"}), ("a", {"inputs": "gone.txt"})
        )
        assert "'a': abs does not fit in any job: it needs 3 cores" in refusal(("a", {"cores": 3}))
        with pytest.raises(ValueError, match="cannot be a dependency"):
            d.submit(abs, stranger)
    assert (status()["tasks"]["total"], job_ids()) == (0, [])


def test_the_example_pipeline():
    done = finished(script((TESTS.parent / "examples" / "pipeline.py").read_text()))
    assert done.stdout == "The commonest of 9,592 gaps between primes is 6.\n"
    assert here("results run --name count_gaps --format csv").stdout.count(",done,") == 8
