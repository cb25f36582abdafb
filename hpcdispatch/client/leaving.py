"""The ways in which a client leaves a run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hpcdispatch.client.session import Session
from hpcdispatch.client.views.console import say
from hpcdispatch.schedulers import scheduler_of
from hpcdispatch.units import count_of


def finish(session: Session) -> None:
    """Wait for the awaited tasks and then, if that ends the run, for its jobs to go."""
    with leaving_on_interrupt(session):
        session.close()
        with session.lock:
            session.lock.wait_for(lambda: not session.awaited)
        session.catch_up()
        session.tidy()
        session.depart()


def detach(session: Session) -> None:
    """Leave as soon as the run can go on alone."""
    with leaving_on_interrupt(session):
        session.close()
        session.wait_until_queued()
        if session.awaited:
            _say_goodbye(session)
        else:
            session.tidy()
        session.depart()


@contextmanager
def leaving_on_interrupt(session: Session) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        interrupt(session)
        raise


def interrupt(session: Session) -> None:
    """Ctrl-C only stops the waiting, except that it frees the machine from a local run."""
    asked = session.state.asked
    if session.has_departed:
        return
    session.close()
    if session.awaited and asked and all(scheduler_of(pool)._is_loopback for pool in asked.pools):
        advice = f"Run the same command again, or `hpcdispatch resume {session.directory}`."
        session.stop_run(f"The run was stopped with Ctrl-C. {advice}")
        say(f"Stopping the local run. Finished results are kept. {advice}")
        session.tidy(patience=20)
    elif session.awaited:
        _say_goodbye(session)
    session.depart()


def _say_goodbye(session: Session) -> None:
    say(
        f"The run goes on, with {count_of(len(session.awaited), 'task')} to do. See it with "
        f"`hpcdispatch status {session.directory}`; "
        f"end it with `hpcdispatch cancel {session.directory}`."
    )
