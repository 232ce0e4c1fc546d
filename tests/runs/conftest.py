import copy

import pytest


@pytest.fixture
def config():
    return copy.deepcopy(
        {
            "parameters": {"g": 0.2, "unused": 1},
            "lattice": {"kind": "hexagonal", "size": [3, 2]},
            "model": {"kind": "heisenberg", "J": {"uniform": [0.8, 1.2]}, "hx": "g"},
            "state": {"start": "neel"},
            "stages": [
                {"method": "imaginary_time", "bond_dim": [2, 3], "dt": 0.2, "tolerance": 0.03},
                {"method": "real_time", "time": 0.15, "dt": 0.05, "bond_dim": 3, "model": {"hx": 1}},
            ],
            "measure": {"observables": ["Sz"], "every": 2, "history": ["log_norm"], "contraction": "boundary"},
        }
    )
