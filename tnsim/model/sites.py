"""What sits on a site: its operators and its named states. Basis state 0 is up."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tnsim.errors import InputError
from tnsim.inputs.values import plain_name, shown, suggestion

MAX_SPIN = 20


@dataclass(frozen=True, eq=False)
class Site:
    name: str
    operators: Mapping[str, np.ndarray]
    states: Mapping[str, np.ndarray]

    @property
    def dim(self) -> int:
        return len(self.operators["I"])

    def operator(self, name: str) -> np.ndarray:
        if name in ("X", "Y", "Z") and name not in self.operators:
            raise InputError(
                f"{name} is a Pauli matrix, which a {self.name} site lacks. Write the terms with S{name.lower()}"
            )
        if name not in self.operators:
            raise InputError(f"unknown operator {shown(name)}. {suggestion(name, self.operators)}, with spaces between")
        return self.operators[name]


def site_name(value: Any) -> str:
    match = re.fullmatch(r"spin_?(\d{1,3}(?:[/⁄][12]|\.[05])?)", plain_name(value))
    spin = Fraction(match[1].replace("⁄", "/")) if match else 0
    if not 0 < spin <= MAX_SPIN:
        raise InputError(
            f"unknown site {shown(value)}. Use spin-1/2, spin-1, spin-3/2 and so on, up to spin-{MAX_SPIN}"
        )
    return f"spin-{spin}"


@functools.cache
def find_site(name: str) -> Site:
    spin = float(Fraction(name.removeprefix("spin-")))
    m = np.arange(spin, -spin - 1, -1)
    identity, raising = np.eye(len(m)), np.diag(np.sqrt(spin * (spin + 1) - m[1:] * (m[1:] + 1)), k=1)
    operators = {
        "I": identity,
        "Sx": (raising + raising.T) / 2,
        "Sy": (raising - raising.T) / 2j,
        "Sz": np.diag(m),
        "Sp": raising,
        "Sm": raising.T,
    }
    if spin == 0.5:
        operators |= {axis: 2 * operators["S" + axis.lower()] for axis in "XYZ"}
    plus = np.abs(np.linalg.eigh(operators["Sx"])[1][:, -1])
    states = {"up": identity[0], "down": identity[-1], "plus": plus, "minus": plus * (-1.0) ** np.arange(len(m))}
    return Site(name, operators, states)
