"""An engine worker: a process that a runner starts, kills and replaces at will."""

import sys

import msgspec

from hpcdispatch.engines import load_engine
from hpcdispatch.engines.base import WorkerConfig
from hpcdispatch.interpreter import block_heavy_imports, collect_rarely

if __name__ == "__main__":
    config = msgspec.json.decode(sys.argv[1], type=WorkerConfig)
    if not config.for_cluster:
        block_heavy_imports()
        collect_rarely()
    engine = load_engine(config.backend, for_cluster=config.for_cluster)
    engine.run_worker(config)
