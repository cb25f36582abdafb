"""A progress bar that leaves the user's process as it was."""

import threading

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg]
    pass


# tqdm's own lock would settle multiprocessing's start method, and may start a helper process.
Bar.set_lock(threading.RLock())
