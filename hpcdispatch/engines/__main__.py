"""An engine worker: a process that a runner starts, kills and replaces at will."""

import sys

import msgspec

from hpcdispatch.engines import load_engine
from hpcdispatch.engines.base import Attachment
from hpcdispatch.processes import collect_rarely, travel_light

if __name__ == "__main__":
    attachment = msgspec.json.decode(sys.argv[1], type=Attachment)
    if attachment.processes is None:
        travel_light()
        collect_rarely()
    engine = load_engine(attachment.backend, for_cluster=attachment.processes is not None)
    engine.run_worker(attachment)
