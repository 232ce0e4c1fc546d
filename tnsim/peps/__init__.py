"""Projected entangled pair states: the state, its updates and its environments."""
