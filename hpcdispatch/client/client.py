"""A client: where its parts are put together, and the ways in which it leaves a run."""

from collections.abc import Iterator
from contextlib import contextmanager

from hpcdispatch.client.futures import Results
from hpcdispatch.client.location import Location
from hpcdispatch.client.submit.calls import Calls
from hpcdispatch.client.submit.submitter import Submitter
from hpcdispatch.client.submit.templates import CallOptions
from hpcdispatch.client.views.console import Console, say
from hpcdispatch.client.watcher import Watcher
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.records import JobState, RunConfig, Stopped
from hpcdispatch.schedulers import limits_of
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.function import SlotSetup
from hpcdispatch.units import count_of

_QUEUED = (JobState.PENDING, JobState.RUNNING)


class Client:
    """What a Dispatcher, a Cluster, a Run and each verb use to act on a run. It makes the run."""

    is_in_task = False

    def __init__(
        self, location: Location, *, progress: bool | None = None, starts_managers: bool = True
    ) -> None:
        self._console = Console(progress)
        self.connection = location.create()
        self.watcher = Watcher(self.connection, self._console, starts_managers)
        self.state = self.connection.state

    def calls(
        self, config: RunConfig, options: TaskOptions, setup: SlotSetup | None = None
    ) -> Calls:
        """Assemble the parts that submit tasks."""
        submitter = Submitter(self.connection, self.watcher, config, setup or SlotSetup())
        results = Results(self.connection, self.watcher, submitter.settings.file_latency)
        self.watcher.subscribe(submitter.tick, results.resolve)
        return Calls(submitter, results, CallOptions(options, self.state.first_keys))

    def close(self) -> None:
        self.connection.close()

    def finish(self) -> None:
        """Wait for the awaited tasks and then, if that ends the run, for its jobs to go."""
        with self.leave_on_interrupt():
            self.connection.close()
            with self.connection.lock:
                self.connection.lock.wait_for(lambda: not self.watcher.awaited)
            self.watcher.catch_up()
            self.watcher.wait_for_shutdown()
            self.disconnect()

    def detach(self) -> None:
        """Leave as soon as the run can go on alone."""
        watcher = self.watcher
        with self.leave_on_interrupt():
            self.connection.close()
            watcher.wait_until(
                lambda: self._is_queued() if watcher.awaited else not watcher.failure
            )
            if watcher.awaited:
                self._say_goodbye()
            else:
                watcher.wait_for_shutdown()
            self.disconnect()

    def _is_queued(self) -> bool:
        has_job = any(job.state in _QUEUED for job in self.state.jobs.values())
        return self.state.is_paused or (has_job and self.connection.is_read_by_manager())

    @contextmanager
    def leave_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def interrupt(self) -> None:
        """Handle Ctrl-C: stop waiting, and also stop the run if it is a local one."""
        connection, pools = self.connection, self.state.current_pools
        if connection.is_disconnected:
            return
        connection.hurry()
        try:
            connection.close()
        except DispatchError as error:
            say(str(error))
            self.watcher.forget()
        is_busy = self.watcher.awaited and not self.state.is_paused
        is_local = pools and all(limits_of(pool).is_loopback for pool in pools)
        if is_busy and is_local and not connection.location.is_remote:
            advice = f"Run the same command again, or `hpcdispatch resume {connection}`."
            stop = DispatchError(f"The run was stopped with Ctrl-C. {advice}")
            with connection.lock:
                connection.append(Stopped.by(stop, connection.refresh().config_count))
                connection.sync()
            say(f"Stopping the local run. Finished results are kept. {advice}")
            self.watcher.wait_for_shutdown(timeout=20)
        elif self.watcher.awaited:
            self._say_goodbye()
        self.disconnect()

    def disconnect(self) -> None:
        with self.connection.lock:
            self._console.close()
            self.connection.disconnect()

    def _say_goodbye(self) -> None:
        if self.state.is_paused:
            return
        say(
            f"The run goes on, with {count_of(len(self.watcher.awaited), 'task')} to do. See it "
            f"with `hpcdispatch status {self.connection}`; "
            f"end it with `hpcdispatch cancel {self.connection}`."
        )


@contextmanager
def open_client(location: Location) -> Iterator[Client]:
    """A client of a run that exists. It ends with the block, and awaits nothing beyond that."""
    location.check().check_private()
    client = Client(location)
    try:
        yield client
    except BaseException:
        client.connection.hurry()
        raise
    finally:
        client.watcher.forget()
        client.disconnect()
