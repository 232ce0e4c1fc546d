"""Runs: the configuration, the driver, checkpoints and reports."""
