"""The JobManager. Its policies do no I/O and read no clock; `job_manager` is their shell."""
