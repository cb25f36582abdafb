"""The lid closes, and the network comes and goes."""

import concurrent.futures as cf
import gc
import random
import signal
import subprocess
from collections import Counter
from pathlib import Path

import psutil
import pytest

import hpcdispatch as hd
from hpcdispatch.client.location import locate
from hpcdispatch.client.remote.link import Link
from hpcdispatch.client.remote.session import Session
from hpcdispatch.journal import records as r
from hpcdispatch.journal.log import JournalReader

import work
from helpers import cli, finished, hear, script, squares, start_cli, wait_for, wait_to_hear
from laptop import RUN


def records_of_clients(cluster):
    journals = sorted((cluster.files / "project/run/clients").glob("*/journal"))
    readers = [JournalReader(path, r.ClientRecord) for path in journals]
    records = [[*reader.read()] for reader in readers]
    assert not any(reader.gaps or reader.tail for reader in readers)
    return records


@pytest.mark.parametrize("seed", range(3))
def test_cuts_at_random_moments_lose_and_double_nothing(cluster, seed):
    """The first cuts fall among the opening calls and logins, and the later ones in the values."""
    chance = random.Random(seed)
    cuts = [chance.randrange(8_000, 16_000) for _ in range(3)]
    cuts += [chance.randrange(1_000, 7_000), *(chance.randrange(20_000, 200_000) for _ in range(3))]
    cuts += [chance.randrange(2**20, 7 * 2**20) for _ in range(3)]
    cluster.network.order(cuts=cuts)
    large = chance.randbytes(9 * 2**20)
    Path("table.bin").write_bytes(table := chance.randbytes(100_000))

    def uploaded():
        import os

        return Path(os.environ["HPCDISPATCH_UPLOADS"], "table.bin").read_bytes()

    with hd.Dispatcher(RUN, hd.Local(cores=2), upload_files=["table.bin"]) as d:
        singles = [d.submit(abs, -i) for i in range(50)]
        values = d.map(work.square, range(2000))
        echoed = d.submit(bytes.swapcase, large)
        assert list(values) == squares(2000)
        assert [future.result() for future in singles] == list(range(50))
        assert echoed.result() == large.swapcase()
        assert d.submit(uploaded).result() == table
    assert cluster.network.connections > len(cuts) - 3
    assert sorted(work.noted("start")) == list(range(2000))
    [records] = records_of_clients(cluster)
    keys = Counter(key for each in records if isinstance(each, r.Added) for key in each.keys)
    assert (len(keys), max(keys.values())) == (2052, 1)
    assert isinstance(records[-1], r.Disconnected)
    assert hd.Run(RUN).status()["tasks"]["done"] == 2052


def test_a_waiting_client_goes_on_through_another_login_node(slurm_cluster_by_ssh):
    cluster = slurm_cluster_by_ssh
    network, hosts = cluster.network, cluster.hosts
    flags = "--grid i=0:19 --cores 2 --max-jobs 1 --poll-interval 2s --file-latency 10s"
    client = start_cli(f"submit {RUN} WORK:gated --grid first_gated=10 {flags}")
    hear(client, "Using SLURM")
    wait_for(lambda: len(work.noted("end")) >= 2)
    with network.down():
        hear(client, "Lost the connection to hpc")
        work.open_gate()
        wait_for(lambda: len(work.noted("end")) == 20)
        network.lead_to(hosts.login2)
    hear(client, "Connected to hpc again")
    assert "20 tasks done" in finished(client).stderr
    assert sorted(work.noted("start")) == list(range(20))
    assert [row["result"] for row in hd.Run(RUN).results()] == squares(20)


def test_a_submission_goes_on_through_another_login_node_while_the_old_one_lingers(
    slurm_cluster_by_ssh, capsys
):
    cluster = slurm_cluster_by_ssh
    network = cluster.network

    def inputs():
        yield from range(100)
        wait_for(lambda: len(work.noted("end")) == 100)
        network.freeze()
        network.lead_to(cluster.hosts.login2)
        yield from range(100, 200)

    slurm = hd.SLURM(cores=2, max_jobs=1, poll_interval="2s")
    with hd.Dispatcher(RUN, slurm, file_latency="10s") as d:
        values = d.map(work.square, inputs())
        with pytest.raises(cf.TimeoutError):
            d.submit(work.square, 200).result(timeout=0.1)
        wait_to_hear(capsys, "Connected to hpc again")
        network.thaw()  # What was under way now reaches the first login node.
        assert list(values) == squares(200)
        d.detach()
    wait_for(lambda: len(work.noted("end")) == 201)
    assert sorted(work.noted("start")) == list(range(201))
    assert len(records_of_clients(cluster)) == 1


def servers(cluster):
    children = psutil.Process(cluster.hosts.pid).parent().parent().children(recursive=True)
    ours = (each for each in children if each.status() != psutil.STATUS_ZOMBIE)
    return [each for each in ours if each.cmdline()[-1:] == ["serve"]]


def test_the_login_node_may_kill_the_far_end_and_the_manager(cluster):
    with hd.Dispatcher(RUN, hd.Local(cores=1)) as d:
        values = d.map(work.gated, range(3))
        wait_for(lambda: work.noted("start"))
        [server] = wait_for(lambda: servers(cluster))
        for process in [*server.children(), server]:
            process.kill()
        work.open_gate()
        assert list(values) == squares(3)


def test_a_far_end_that_always_dies_is_given_up(cluster):
    client = start_cli(f"submit {RUN} WORK:gated --grid i=1 --scheduler local")
    wait_for(lambda: work.noted("start"))
    (cluster.files / ".profile").write_text("echo This account is on hold; exit 1")
    cluster.network.cut()
    said = finished(client, expect=1).stderr
    assert "is not tried again" in said and "This account is on hold" in said
    assert cluster.network.connections <= 6


def test_an_idle_client_connects_again_only_when_it_needs_to(cluster, capsys):
    with hd.Dispatcher(RUN, hd.Local()) as d:
        assert d.submit(abs, -1).result() == 1
        hd.Run(RUN).status()
        cluster.network.cut()
        wait_for(lambda: not servers(cluster))
        assert d.submit(abs, -2).result() == 2
    assert cluster.network.connections == 2


def test_a_full_disk_there_is_named_and_leaves_no_task_without_its_values(cluster):
    cluster.hosts.run(
        f"mkdir {cluster.home}/small; mount -t tmpfs -o size=2m none {cluster.home}/small"
    )
    with (
        pytest.raises(hd.DispatchError, match="cannot be written: No space left"),
        hd.Dispatcher("hpc:small/run", hd.Local()) as d,
    ):
        d.submit(len, random.Random(0).randbytes(3 * 2**20)).result()
    assert hd.Run("hpc:small/run").status()["tasks"]["total"] == 0


def test_every_write_bears_repeating(cluster, monkeypatch):
    """As after a cut that loses only the reply."""
    send = Link.send

    def twice(link, folder, function, *args, **kwargs):
        if Session.news not in args:  # Its reply is lost only with its session.
            send(link, folder, function, *args, **kwargs)
        return send(link, folder, function, *args, **kwargs)

    monkeypatch.setattr(Link, "send", twice)
    Path("tool.py").write_text("K = 'c'")
    large = random.Random(0).randbytes(7 * 2**20)
    with hd.Dispatcher(RUN, hd.Local(), upload_files=["tool.py"]) as d:
        assert d.submit(bytes.swapcase, large).result() == large.swapcase()
        assert d.submit(eval, "__import__('tool').K").result() == "c"
    assert len(records_of_clients(cluster)) == 1


def test_time_outs_and_ctrl_c_hold_while_the_network_is_down(cluster):
    source = """
import concurrent.futures as cf, sys, hpcdispatch as hd, work
with hd.Dispatcher("hpc:project/run", hd.Local()) as d:
    d.submit(work.gated, 1)
    while not work.Path("down").exists():
        work.time.sleep(0.05)
    try:
        d.wait(timeout=1)
    except cf.TimeoutError:
        print("timed out", file=sys.stderr, flush=True)
    while True:
        d.submit(work.gated, 1, bytes(60_000))
"""
    client = script(source)
    wait_for(lambda: work.noted("start"))
    waiter = start_cli(f"wait {RUN} --timeout 10s")
    journal = cluster.files / "project/run/clients/000002/journal"
    wait_for(lambda: journal.exists() and b"Closed" in journal.read_bytes())
    with cluster.network.down():
        Path("down").touch()
        hear(client, "timed out")
        finished(waiter, expect=124)
        wait_for(lambda: psutil.Process(client.pid).cpu_percent(0.5) < 20)  # Its queue is full.
        client.send_signal(signal.SIGINT)
        assert "Leaving without an answer" in finished(client, expect=-signal.SIGINT).stderr
    work.open_gate()


def test_a_wait_has_its_time_out_also_if_it_is_cut_off_as_it_begins(cluster):
    hd.Dispatcher(RUN, hd.Local()).shutdown()
    before = cluster.network.bytes_moved
    cli(f"status {RUN}")
    cut = cluster.network.bytes_moved - before - 500  # Among its first calls.
    cluster.network.order(cuts=[0, 0, cut, *[0] * 100])
    assert "Lost the connection" in cli(f"wait {RUN} --timeout 1s", expect=124).stderr


def test_a_runs_wait_has_its_time_out_while_the_network_is_down(cluster, monkeypatch):
    monkeypatch.setattr("hpcdispatch.client.location._GRACE", 0)
    hd.Dispatcher(RUN, hd.Local()).shutdown()
    run = hd.Run(RUN)
    with cluster.network.down(), pytest.raises(cf.TimeoutError):
        run.wait(timeout=1)


def test_a_loop_of_the_users_own_does_not_repeat_a_refused_login(cluster):
    (cluster.network.folder / "key.pub").write_text("")
    for _ in range(5):
        with pytest.raises(ValueError, match="has not let ssh log in"):
            hd.Run(RUN)
    assert cluster.network.connections <= 1


def test_reading_again_and_again_leaves_few_sessions_there(cluster):
    hd.Dispatcher(RUN, hd.Local()).shutdown()
    run, before = hd.Run(RUN), psutil.Process().num_fds()
    gc.disable()
    try:
        for _ in range(20):
            run.results()
        assert psutil.Process().num_fds() < before + 5
    finally:
        gc.enable()
    count = "len(__import__('hpcdispatch.client.remote.session', fromlist=['_'])._sessions)"
    assert locate(RUN).call(eval, count) < 5


def test_a_shared_connection_that_has_gone_silent_is_bypassed(cluster):
    config = cluster.network.client_config
    config.write_text(f"ControlPath {config.parent}/shared\n{config.read_text()}")
    with subprocess.Popen(["ssh", "-M", "-N", "hpc"]) as master:
        try:
            wait_for((config.parent / "shared").exists)
            with hd.Dispatcher(RUN, hd.Local()) as d:
                future = d.submit(work.gated, 3)
                wait_for(lambda: work.noted("start"))
                assert cluster.network.connections == 1
                cluster.network.freeze()
                work.open_gate()
                assert future.result(timeout=110) == 9
        finally:
            master.kill()
