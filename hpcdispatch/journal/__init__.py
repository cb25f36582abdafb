"""The run directory: records, files, leases, and their replay into the state of a run."""
