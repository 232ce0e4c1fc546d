"""tnsim's HDF5 files as containers: a digest over all their bytes, and reading that trusts nothing in them."""

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tnsim.engine import resources
from tnsim.errors import InputError, TnsimError
from tnsim.inputs.values import show_bytes
from tnsim.runs.files import write_atomically

FORMAT_VERSION = 1
# The digest sits in HDF5's user block, which the library skips. So it covers attributes and structure too, and
# is checked before the library, which can crash on a damaged file, reads anything.
HEADER_BYTES, HEADER_START = 512, b"tnsim sha256 "


def _header(body: bytes | memoryview) -> bytes:
    return (HEADER_START + hashlib.sha256(body).hexdigest().encode() + b"\n").ljust(HEADER_BYTES, b"\0")


def write_container(path: Path, fill: Callable[[h5py.File], None]) -> None:
    """The file is built in memory, since h5py can crash when a write fails."""
    memory = io.BytesIO()
    with h5py.File(memory, "w", userblock_size=HEADER_BYTES) as file:
        file.attrs.update(format="tnsim", format_version=FORMAT_VERSION)
        fill(file)
    content = memory.getbuffer()
    content[:HEADER_BYTES] = _header(content[HEADER_BYTES:])
    write_atomically(path, content)


def write_arrays(group: h5py.Group, arrays: dict[Any, np.ndarray]) -> None:
    """One dataset for each array. h5py's low level is three times as fast, which tells on 100,000 of them."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_obj_track_times(False)
    kinds: dict[Any, tuple[Any, Any]] = {}
    for name, array in arrays.items():
        if (array.dtype, array.shape) not in kinds:
            kinds[array.dtype, array.shape] = h5py.h5t.py_create(array.dtype), h5py.h5s.create_simple(array.shape)
        kind, space = kinds[array.dtype, array.shape]
        dataset = h5py.h5d.create(group.id, str(name).encode(), kind, space, settings)
        dataset.write(space, space, np.asarray(array, order="C"), kind)


class Reader:
    """Reads members of one file. It follows no links, and stops before the arrays outgrow the memory budget."""

    def __init__(self, file: h5py.File, sealed: bool) -> None:
        self.file, self.sealed, self.room = file, sealed, float(resources().memory)

    def _open(self, group: h5py.Group, name: str, kind: type) -> Any:
        key = name.encode()
        if not group.id.links.exists(key):
            raise InputError(f"it lacks {group.name.rstrip('/')}/{name}")
        if group.id.links.get_info(key).type != h5py.h5l.TYPE_HARD or not isinstance(
            found := h5py.h5o.open(group.id, key), kind
        ):
            raise InputError(
                f"{group.name.rstrip('/')}/{name} is a link, or not what belongs there. Store the data itself"
            )
        return found

    def group(self, parent: h5py.Group, name: str) -> h5py.Group:
        return h5py.Group(self._open(parent, name, h5py.h5g.GroupID))

    def array(self, group: h5py.Group, name: str) -> np.ndarray:
        dataset = self._open(group, name, h5py.h5d.DatasetID)
        settings, dtype, shape = dataset.get_create_plist(), dataset.dtype, dataset.shape
        if settings.get_external_count() or settings.get_layout() == h5py.h5d.VIRTUAL or dtype.kind not in "iufc":
            raise InputError(f"{group.name}/{name} must hold numbers, stored in the file itself")
        self.room -= max(8, dtype.itemsize) * float(np.prod(shape, dtype=float))
        if self.room < 0:
            raise InputError(f"its arrays are over the budget of {show_bytes(resources().memory)}. Raise run.memory")
        array = np.empty(shape, dtype)
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
        return array

    def arrays(self, parent: h5py.Group, name: str) -> dict[str, np.ndarray]:
        group = self.group(parent, name)
        return {key: self.array(group, key) for key in group}


def attribute(owner: h5py.Group, name: str, default: Any = None) -> Any:
    """One text or number, however the writing language wraps it."""
    value = np.asarray(owner.attrs.get(name, default)).item()
    return value.decode() if isinstance(value, bytes) else value


@contextlib.contextmanager
def read_container(path: Path, need_seal: bool = False) -> Iterator[Reader]:
    """Whatever goes wrong inside the block becomes one refusal that names the file."""
    damaged = (
        "it is damaged: its content does not match its digest. Restore it from a copy, or move it away to start anew"
    )
    try:
        if path.is_file() and path.stat().st_size > resources().memory + 2**26:
            raise InputError(f"it is over the budget of {show_bytes(resources().memory)}. Raise run.memory")
        if not path.is_file():
            raise InputError("there is no such file. Check the path")
        content = path.read_bytes()
        sealed = content[:HEADER_BYTES] == _header(memoryview(content)[HEADER_BYTES:])
        if not sealed and content.startswith(HEADER_START):
            raise InputError(f"{damaged}. To change a state, copy /state into a new file")
        if not sealed and need_seal:
            raise InputError(
                "it is damaged, or no run wrote it: it has no digest. Move it away, or choose another --out"
            )
        with h5py.File(io.BytesIO(content), "r") as file:
            if attribute(file, "format") != "tnsim":
                raise InputError('it is not a tnsim file: the attribute format = "tnsim" is missing')
            if (version := attribute(file, "format_version")) != FORMAT_VERSION:
                raise InputError(
                    f"its format_version is {version}, and this tnsim reads {FORMAT_VERSION}. Upgrade tnsim"
                )
            yield Reader(file, sealed)
    except TnsimError as error:
        raise InputError(f"{path}: {str(error).removesuffix('.')}.") from None
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, OverflowError) as error:
        raise InputError(f"{path} is damaged or is not a tnsim file ({error}). Restore it from a copy.") from None
