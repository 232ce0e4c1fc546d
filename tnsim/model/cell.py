"""Unit cells, in the one format that the built-in lattices and users' files share."""

import functools
import itertools
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from tnsim.errors import InputError
from tnsim.inputs.spec import Index, Integer, ListOf, Real, Spec
from tnsim.inputs.yaml_text import parse_yaml, read_yaml

BUILT_IN = ("chain", "square", "hexagonal", "triangular", "kagome", "heavy_hex")
MAX_CELL_SITES = 256
MAX_REACH = 1000  # cells

Link = tuple[int, int, int, int]  # from site a of a cell to site b of the cell that is (dx, dy) away
Point = Annotated[ListOf[Real], Field(min_length=1, max_length=3)]


class CellBond(Spec):
    sites: tuple[Index, Index]
    cell: ListOf[Annotated[Integer, Field(ge=-MAX_REACH, le=MAX_REACH)]] = Field([], max_length=2)
    label: str = ""

    @property
    def link(self) -> Link:
        dx, dy = (*self.cell, 0, 0)[:2]
        return (*self.sites, dx, dy)


class UnitCell(Spec):
    vectors: list[Point] = Field(min_length=1, max_length=2)
    sites: list[Point] = Field(min_length=1, max_length=MAX_CELL_SITES)
    bonds: ListOf[CellBond] = Field(max_length=16 * MAX_CELL_SITES)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if np.linalg.matrix_rank(self.geometry()[0]) < len(self.vectors):
            raise InputError("the vectors are zero or parallel. Give one for a chain, or two that span the plane")
        seen: set[Link] = set()
        for number, bond in enumerate(self.bonds):
            a, b, dx, dy = bond.link
            if max(a, b) >= len(self.sites):
                raise InputError(
                    f"bonds.{number} names site {max(a, b)}, but the cell has sites 0 to {len(self.sites) - 1}"
                )
            if any(bond.cell[len(self.vectors) :]) or 0 < len(bond.cell) < len(self.vectors):
                raise InputError(f"bonds.{number}.cell needs one step for each of the {len(self.vectors)} vectors")
            if (a, dx, dy) == (b, 0, 0):
                raise InputError(f"bonds.{number} joins a site to itself. Give the other site's `cell`")
            if {bond.link, (b, a, -dx, -dy)} & seen:
                raise InputError(f"bonds.{number} repeats an earlier bond. List each bond once, in one direction")
            seen.add(bond.link)
        return self

    def geometry(self) -> tuple[np.ndarray, np.ndarray]:
        """Two vectors (the second is zero for a chain) and the sites' positions, in three coordinates."""
        points = np.array([[*point, 0, 0][:3] for point in (*self.vectors, [0.0])[:2] + tuple(self.sites)], dtype=float)
        return points[:2], points[2:]

    def next_links(self) -> list[Link]:
        """The closest pairs that share no bond, each once."""
        vectors, sites = self.geometry()
        steps = list(itertools.product(range(-3, 4), range(-3, 4) if len(self.vectors) == 2 else [0]))
        shifts = np.array(steps) @ vectors
        distance = np.linalg.norm(sites[None, :, None] + shifts - sites[:, None, None], axis=-1)
        for a, b, dx, dy in [bond.link for bond in self.bonds] + [(a, a, 0, 0) for a in range(len(sites))]:
            if (dx, dy) in steps:
                distance[a, b, steps.index((dx, dy))] = distance[b, a, steps.index((-dx, -dy))] = np.inf
        closest = np.argwhere(distance <= distance.min() * 1.01).tolist()  # positions may be typed to 3 digits
        return [(a, b, *steps[step]) for a, b, step in closest if (*steps[step], b) > (0, 0, a)]


@functools.cache
def built_in_cell(kind: str) -> UnitCell:
    return UnitCell.parse(parse_yaml(files("tnsim.lattices").joinpath(f"{kind}.yaml").read_bytes(), kind))


def read_cell(path: Path) -> UnitCell:
    document = read_yaml(path)
    try:
        return UnitCell.parse(document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
