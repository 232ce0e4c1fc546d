"""The two sides of scripts/benchmark.py, and its rows."""
