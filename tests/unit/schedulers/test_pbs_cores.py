"""The cores that tasks use on each host of a PBS job: what was asked for, if the job has that."""

import pytest

import hpcdispatch as hd


def usable_cores(directives, chunks, place="scatter", by_hand=False):
    """`chunks` are the host and the cores of each that the job was given."""
    listing = (
        f"Job Id: 1.server\n    exec_host = {'+'.join(f'{host}/0' for host, _ in chunks)}\n"
        f"    exec_vnode = {'+'.join(f'({host}:ncpus={cores})' for host, cores in chunks)}\n"
        f"    Resource_List.place = {place}\n"
    )
    script = "".join(f"#PBS {directive}\n" for directive in directives)
    ranks = range(len({host for host, _ in chunks}))
    nodes = [{"HPCDISPATCH_PBS_JOB": listing, "HPCDISPATCH_RANK": str(rank)} for rank in ranks]
    return [hd.PBS.grant(node, script, by_hand=by_hand).usable_cores for node in nodes]


@pytest.mark.parametrize(
    ("directive", "given", "usable"),
    [
        ("-l select=2:ncpus=4", [4, 16], [4, 4]),
        ("-l select=2:ncpus=4", [2, 2], [2, 2]),
        ('-l select="2:ncpus=4"', [4, 8], [4, 4]),
        ("-lselect=2:ncpus=4", [4, 8], [4, 4]),
        ("-q long -l walltime=60,select=ncpus=4", [8], [4]),
        ("-l select=1:ncpus=1:mem=200gb+1:ncpus=8", [32, 8], [1, 8]),
        ("-l select=1:ncpus=4+1:mem=1gb", [4, 32], [4, 32]),
        ("-l nodes=2:ppn=4", [8, 8], [4, 4]),
        ("-l ncpus=4", [8], [4]),
        ("-v ncpus=1", [32], [32]),
        # The site has cut the job into other chunks.
        ("-l select=2:ncpus=4", [8], [8]),
        ("-l ncpus=96", [48, 48], [48, 48]),
    ],
)
def test_each_chunk_is_bounded_by_what_was_asked_for_it(directive, given, usable):
    assert usable_cores([directive], [(f"n{i}", cores) for i, cores in enumerate(given)]) == usable


def test_chunks_on_one_host_add_up():
    assert usable_cores(["-l select=3:ncpus=2"], [("a", 4), ("b", 4), ("a", 4)]) == [4, 2]


@pytest.mark.parametrize(
    ("job", "usable"),
    [
        ({"place": "scatter:excl"}, 8),
        ({"place": "exclhost"}, 8),
        ({"place": "group=excl_switch"}, 2),
        ({"by_hand": True}, 8),
    ],
)
def test_whole_nodes_and_jobs_submitted_by_hand_are_not_bounded(job, usable):
    assert usable_cores(["-l select=1:ncpus=2"], [("a", 8)], **job) == [usable]


@pytest.mark.parametrize("directive", ["-lselect=2:ncpus=4", "-l select='2:ncpus=4'"])
def test_a_select_gives_the_size_however_it_is_spelled(directive):
    size = hd.PBS(directives=[directive]).size()
    assert (size.nodes, size.cores) == (2, 4)
