"""Example runs."""
