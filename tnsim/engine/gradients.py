"""The value of a function of tensors, and its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tnsim.engine.limits import resources, stop_if_asked
from tnsim.engine.tape import Tape, Traced, current_tape, recording
from tnsim.engine.tensors import Tensor, finite
from tnsim.errors import InputError


def differentiate(function: Callable[[list[Tensor]], Any], tensors: Sequence[Tensor]) -> tuple[float, list[Tensor]]:
    """`function` returns one real number: a tensor without legs, or its `item()`."""
    if current_tape.get():
        raise InputError("a gradient cannot be taken inside another. Take second derivatives by finite differences.")
    tape = Tape(tensors[0].device if tensors else resources().device, resources().memory)
    leaves = [tape.trace(t.data) for t in tensors]
    with recording(tape):
        result = function([t.like(leaf) for t, leaf in zip(tensors, leaves)])
        result = result.item() if isinstance(result, Tensor) and not result.legs else result
        value = np.asarray(result.host() if isinstance(result, Traced) else result)
        if value.size != 1 or value.dtype.kind not in "iufc" or abs(value.imag) > 1e-9 * abs(value) + 1e-14:
            raise InputError(f"a function to differentiate must return one real number, not {result!r}. Take `.real`.")
        result = result.real if isinstance(result, Traced) else tape.trace(tape.device.put(np.zeros(())))
    gradients = tape.gradients(result, leaves, stop_if_asked)
    return float(finite(value.real, "the function's value").item()), [t.like(own) for t, own in zip(tensors, gradients)]
