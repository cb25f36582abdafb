"""An engine worker: a process that a runner starts, kills and replaces at will."""

import sys

import msgspec

from hpcdispatch.engines import load_engine
from hpcdispatch.engines.base import Attachment
from hpcdispatch.interpreter import block_heavy_imports, collect_rarely

if __name__ == "__main__":
    attachment = msgspec.json.decode(sys.argv[1], type=Attachment)
    if not attachment.for_cluster:
        block_heavy_imports()
        collect_rarely()
    engine = load_engine(attachment.backend, for_cluster=attachment.for_cluster)
    engine.run_worker(attachment)
