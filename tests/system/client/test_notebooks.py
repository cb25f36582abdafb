"""In a real IPython kernel."""

import pytest
from jupyter_client import KernelManager

import work
from helpers import copy_work, squares, wait_for

OPEN = """
import hpcdispatch as hd, work
d = hd.Dispatcher("run", hd.SLURM(poll_interval="2s", max_jobs=1))
"""
SWEEP = "sweep = d.parameter_sweep(work.gated, {'i': range(4), 'first_gated': 2})\n"


class Kernel:
    def __init__(self):
        self.manager = KernelManager(transport="ipc")
        self.manager.start_kernel()
        self.connect()

    def connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, cell):
        """All that the cell shows, as one text."""
        shown = []
        reply = self.client.execute_interactive(cell, output_hook=shown.append, timeout=400)
        assert reply["content"]["status"] == "ok", reply["content"]
        return str([each["content"] for each in shown if each["msg_type"] != "execute_input"])

    def restart(self):
        self.client.stop_channels()
        self.manager.restart_kernel(now=True)
        self.connect()


@pytest.fixture
def kernel(own_slurm, monkeypatch, folder):
    copy_work()
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    kernel = Kernel()
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel()


def test_interrupts_restarts_and_cells_run_again_lose_and_repeat_nothing(kernel):
    kernel.run(OPEN)
    assert "<progress" in kernel.run(f"{SWEEP}sweep[1]")
    assert "2 done, 2 waiting" in kernel.run("sweep")
    assert "<strong>running</strong>" in kernel.run("d")

    # By default the kernel aborts a cell that arrives just after an error.
    kernel.client.execute("work.note('waiting', 0); list(sweep)", stop_on_error=False)
    wait_for(lambda: work.noted("waiting"))
    kernel.manager.interrupt_kernel()
    assert kernel.client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
    kernel.run(SWEEP)

    kernel.restart()
    work.open_gate()
    kernel.run(OPEN)
    for _ in range(2):
        assert str(squares(4)) in kernel.run(f"{SWEEP}list(sweep)")
    assert "4 done" in kernel.run("d.shutdown(); hd.Run('run')")
    assert work.noted("start") == [0, 1, 2, 3]


def test_each_cell_says_what_it_reused_and_a_refusal_shows_unasked(kernel):
    kernel.run(f"{OPEN}d.submit(abs, -1).result()")
    assert "1 finished task reused" in kernel.run("d.submit(abs, -1).result()")
    assert "reused" not in kernel.run("d.shutdown()")
    cell = "d = hd.Dispatcher('other', hd.SLURM(partition='none')); d.submit(abs, 1).exception();"
    assert "invalid partition" in kernel.run(cell)


def test_a_mistake_shows_its_message_without_a_traceback(kernel):
    cell = "import hpcdispatch as hd; hd.SLURM(core=2)"
    [shown] = kernel.client.execute_interactive(cell, output_hook=id)["content"]["traceback"]
    assert "Did you mean 'cores'?" in shown
