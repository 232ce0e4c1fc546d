"""The `lattice` section of a configuration."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, PlainValidator, model_validator

from tnsim.errors import InputError
from tnsim.inputs.spec import AsJson, Count, ListOf, Spec, as_list, named
from tnsim.inputs.values import integer, shown
from tnsim.model.cell import BUILT_IN, UnitCell, read_cell

MAX_SITES = 1_000_000


def _kind(kind: str) -> str:
    return "hexagonal" if kind == "honeycomb" else kind


def _graph_bonds(value: Any) -> list[list[Any]]:
    rows = as_list(value)
    bonds = []
    for row in map(as_list, rows if not rows or len(as_list(rows[0])) > 1 else [rows]):
        if len(row) not in (2, 3) or (len(row) == 3 and not str(row[2])[:1].isalpha()):
            raise InputError(f"a bond is two sites and perhaps a label, as in [0, 1] or [0, 1, x]; got {shown(row)}")
        a, b = integer(row[0]), integer(row[1])
        if a == b or not (0 <= a < MAX_SITES and 0 <= b < MAX_SITES):
            raise InputError(f"the bond [{a}, {b}] must join two different sites, numbered from 0 to {MAX_SITES - 1:,}")
        bonds.append([a, b, *map(str, row[2:])])
    return bonds


class LatticeSpec(Spec):
    kind: Annotated[str, named(*BUILT_IN, "honeycomb", "graph", what="kind"), AfterValidator(_kind)] | None = None
    file: Path | None = None
    cell: UnitCell | None = None
    size: ListOf[Count] | None = None
    boundary: Annotated[str, named("open", "cylinder", "periodic", "infinite")] = "open"
    trim: bool = False
    bonds: Annotated[list[list[Any]], PlainValidator(_graph_bonds), AsJson] | None = None
    sites: Count | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if [self.kind, self.file, self.cell].count(None) != 2:
            raise InputError(f"give one of `kind` ({', '.join(BUILT_IN)}, graph), `file` or `cell` with a unit cell")
        if self.kind == "graph":
            if not (self.bonds or self.sites) or self.size is not None or self.boundary != "open":
                raise InputError("a graph takes `bonds`, as in [[0, 1], [1, 2]], and no `size` or `boundary`")
        elif self.bonds is not None or self.sites is not None:
            raise InputError("`bonds` and `sites` belong to `kind: graph`. Remove them, or change the kind")
        elif not self.size:
            raise InputError("size is missing. Give [Lx, Ly] in unit cells, or [L] for a chain")
        return self

    def inlined(self, folder: Path = Path()) -> LatticeSpec:
        """With the unit cell in place of its file."""
        if self.file is None:
            return self
        return self.model_copy(update={"file": None, "cell": read_cell(folder / self.file.expanduser())})
