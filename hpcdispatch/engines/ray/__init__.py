"""Ray in each of its roles: see `engines.load`."""
