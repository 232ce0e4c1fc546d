"""Unit cells of the built-in lattices."""
