"""history.csv: one row for each measurement along the way."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tnsim.runs.files import write_atomically

Row = dict[str, Any]


def columns(results: Mapping[str, Mapping[str, Any]]) -> Row:
    """Results as cells. One with a value for each place has a column for each: `Sz[0]`, `Sz[1]`, ..."""
    row: Row = {}
    for name, result in results.items():
        for column, value in ((name, result["value"]), (f"{name}_imag", result.get("imag"))):
            if isinstance(value, list):
                row |= {f"{column}[{place}]": item for place, item in enumerate(value)}
            elif value is not None:
                row[column] = value
        row[f"{name}_contraction_error"] = result["contraction_error"]
    return row


def _cell(value: Any) -> Any:
    """Text stays text: a spreadsheet would run what begins like a formula."""
    return "'" + value if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def csv_text(names: Sequence[str], rows: Iterable[Row], header: bool = True) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, names, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode()


class History:
    """The checkpoint holds the rows. The file follows them, and is written anew when a run resumes."""

    def __init__(self, path: Path, rows: list[Row]) -> None:
        self.path, self.rows = path, rows
        self.names: list[str] = []
        if rows:
            self._rewrite()
        else:
            path.unlink(missing_ok=True)  # that of a run whose checkpoint was removed

    def _rewrite(self) -> None:
        self.names = list({name: None for row in self.rows for name in row})
        write_atomically(self.path, csv_text(self.names, self.rows))

    def add(self, row: Row) -> None:
        self.rows.append(row)
        if not row.keys() <= set(self.names):
            return self._rewrite()
        with self.path.open("ab") as file:
            file.write(csv_text(self.names, [row], header=False))
        return None
