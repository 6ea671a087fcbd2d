"""Linear least squares with lower bounds, for a handful of unknowns."""

from collections.abc import Iterable, Mapping, Sequence
from operator import mul


class LeastSquares:
    """Finds the weights by which `columns` best add up to `target`."""

    def __init__(self, columns: Sequence[Sequence[float]], target: Sequence[float]) -> None:
        # The normal equations, each followed by its right-hand side.
        rows: list[list[float]] = []
        for i, column in enumerate(columns):
            products = [sum(map(mul, column, other)) for other in (*columns[i:], target)]
            rows.append([row[i] for row in rows] + products)
        self._rows = rows

    def add_prior(self, factors: Mapping[int, float], value: float, spread: float) -> None:
        """Says that these unknowns, times their factors, add up to `value`, give or take `spread`."""
        for i, factor in factors.items():
            row, weight = self._rows[i], factor / spread**2
            row[-1] += weight * value
            for j, other in factors.items():
                row[j] += weight * other

    def solve(self, lowest: Sequence[float]) -> list[float]:
        """An unknown that would fall below its bound is held there, and the others are solved again.

        Every unknown needs data or a prior.
        """
        held: dict[int, float] = {}
        while True:
            values = self._eliminate(held.items())
            below = {i: bound for i, bound in enumerate(lowest) if i not in held and values[i] < bound}
            if not below:
                return values
            held |= below

    def _eliminate(self, held: Iterable[tuple[int, float]]) -> list[float]:
        rows = list(self._rows)
        for i, value in held:
            rows[i] = [*(float(j == i) for j in range(len(rows))), value]
        for i in range(len(rows)):
            pivot = rows[i]
            for j, row in enumerate(rows):
                if j != i and (factor := row[i] / pivot[i]):
                    rows[j] = [a - factor * b for a, b in zip(row, pivot, strict=True)]
        return [row[-1] / row[i] for i, row in enumerate(rows)]
