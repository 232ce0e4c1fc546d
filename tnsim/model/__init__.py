"""Lattices, sites and operators, Hamiltonians and gates. No tensor networks."""
