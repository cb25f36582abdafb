"""An engine worker: a process that a runner starts, kills and replaces at will."""

import sys

import msgspec

from hpcdispatch.engines import load_engine
from hpcdispatch.engines.base import Attachment
from hpcdispatch.processes import travel_light

if __name__ == "__main__":
    travel_light()
    attachment = msgspec.json.decode(sys.argv[1], type=Attachment)
    load_engine(attachment.backend).run_worker(attachment)
