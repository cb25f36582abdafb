"""A launcher for Hydra, which finds it through `hydra_plugins/`."""
