"""What a job script runs."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the user's folder first on the path, where their `random.py` would shadow Python's.
    if sys.path[0] == os.getcwd():  # noqa: PTH109  Importing pathlib has to wait.
        del sys.path[0]

    from hpcdispatch.interpreter import collect_rarely, without_colours

    collect_rarely()
    with without_colours():
        from hpcdispatch.runner.main import main

    main(prog_name="python -m hpcdispatch.runner")
