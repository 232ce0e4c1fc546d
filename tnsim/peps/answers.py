"""An environment's answers while they are still tensors: on their way to the host, or into a differentiable sum."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tnsim.engine import STACK, Tensor, chain, stack, tensor, to_host, total
from tnsim.model.readings import Questions
from tnsim.peps.kets import density_legs


@dataclass(frozen=True, eq=False)
class Answers:
    """By position in `Questions.places` and `Questions.strings`. Density matrices need not be normalised."""

    densities: dict[int, Tensor]
    strings: dict[int, Tensor]
    log_norm: float

    def values(self, questions: Questions) -> np.ndarray:
        densities = to_host([(self.densities[n], density_legs(place)) for n, place in enumerate(questions.places)])
        strings = to_host([(self.strings[number], ()) for number in range(len(questions.strings))])
        return questions.values(densities, list(map(complex, strings)))

    def weighted_sum(self, questions: Questions) -> Tensor | float:
        """These answers' share of the sum of all terms with their coefficients."""
        matrices, coefficients = questions.weights
        result: Tensor | float = 0.0
        for width in (1, 2):
            numbers = [number for number in self.densities if len(questions.places[number]) == width]
            if numbers:
                legs = tuple(range(2 * width))
                own = stack(
                    [self.densities[n].rename(dict(zip(density_legs(questions.places[n]), legs))) for n in numbers]
                )
                shape, size = [own.size(leg) for leg in legs], len(matrices[numbers[0]])
                weights = tensor(np.reshape([matrices[n].T for n in numbers], [-1, *shape]), (STACK, *legs), own.device)
                traces = chain(own, tensor(np.eye(size).reshape(shape), legs, own.device))
                result = total((chain(own, weights) / traces).real(), keep=()) + result
        if self.strings:
            own = stack(list(self.strings.values()))
            result = (
                total((own * tensor(coefficients[list(self.strings)], (STACK,), own.device)).real(), keep=()) + result
            )
        return result


def joined(parts: Iterable[Answers]) -> Answers:
    first, *rest = parts
    for part in rest:
        first.densities.update(part.densities)
        first.strings.update(part.strings)
    return first
