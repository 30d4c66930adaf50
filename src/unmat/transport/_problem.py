"""What the operators take and give: a flat batch of problems, the settings, and the packed result."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import is_capturing

ROWS, COLUMNS = 0, 1
DEFAULT_TOLERANCE = 1e-3
PLAIN, ACCELERATED, SYMMETRIC = range(3)  # the updates; the last is for a set of points against itself

# The operators' schemas for the two tuples below.
PROBLEM_SCHEMA = "Tensor first, Tensor? second, Tensor? a, Tensor? b, Tensor? scales"
SETTINGS_SCHEMA = (
    "bool quadratic, str metric, bool maximize, float[] epsilons, int max_iterations, "
    "float? tolerance, float? relax, str? backend, float? column_relax, int update"
)


class Problem(NamedTuple):
    """Stored costs [B, N, M] and None, or points [B, N, D] and [B, M, D]; then their weights."""

    first: Tensor
    second: Tensor | None
    a: Tensor | None  # float64 and contiguous. Both are None for uniform weights.
    b: Tensor | None
    scales: Tensor | None = None  # float64 and contiguous [B]: what each problem multiplies ε by

    @property
    def shape(self) -> tuple[int, int, int]:
        """B, N and M."""
        batch, n, m = self.first.shape
        return batch, n, m if self.second is None else self.second.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        """Of the results: float64 for float64 costs or points, and float32 otherwise."""
        first, second = self.first, self.second
        wide = first.dtype is torch.float64 or (second is not None and second.dtype is torch.float64)
        return torch.float64 if wide else torch.float32

    def weights(self) -> tuple[Tensor, Tensor]:
        """Return ``a`` and ``b``, uniform or not."""
        if self.a is not None and self.b is not None:
            return self.a, self.b
        batch, n, m = self.shape
        return uniform((batch, n), self.first.device), uniform((batch, m), self.first.device)

    def epsilon(self, settings: "Settings") -> float | Tensor:
        """Return the ε of the result: one for all, or [B, 1]."""
        return settings.epsilon if self.scales is None else settings.epsilon * self.scales[:, None]

    def take(self, index: slice | Tensor) -> "Problem":
        """Return some of the batch."""
        return Problem._make(None if part is None else part[index] for part in self)

    def detach(self) -> "Problem":
        """Return it without its history."""
        for part in self:
            if part is not None and part.requires_grad:
                return Problem(*[None if part is None else part.detach() for part in self])  # type: ignore[arg-type]
        return self

    def live(self) -> tuple[Tensor, Tensor] | None:
        """Return which rows and columns take part, or None if all do."""
        return None if self.a is None or self.b is None else (self.a != 0, self.b != 0)


def uniform(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return float64 weights that sum to 1 along the last dimension."""
    return torch.full(shape, 1 / max(shape[-1], 1), dtype=torch.float64, device=device)


class Stage(NamedTuple):
    """Rounds at one ε.

    A round updates f, measures the error, and then stops or updates g, so ``max_iterations`` updates
    of g take one round more.
    """

    first_round: int
    stop_round: int
    may_stop: int
    epsilon: float
    next_epsilon: float


class Settings(NamedTuple):
    """A call's checked options."""

    quadratic: bool  # dual ascent, or else Sinkhorn
    metric: str
    maximize: bool
    epsilons: tuple[float, ...]  # of the first rounds; the last holds from then on
    max_iterations: int
    tolerance: float | None
    relax: float | None  # None only if balanced. Beside a ``column_relax``, either can be inf.
    backend: str | None
    column_relax: float | None = None  # if it is not the rows'
    update: int = PLAIN

    @staticmethod
    def of(options: Sequence[Any]) -> "Settings":
        """Take an operator's last arguments. The dispatcher makes the εs a list, which no cache takes."""
        settings = Settings._make(options)
        return settings if type(options[3]) is tuple else settings._replace(epsilons=tuple(options[3]))

    def penalty(self, side: int) -> float:
        """Return a side's ``relax``, which is inf for a constraint."""
        return (side == COLUMNS and self.column_relax) or self.relax or math.inf

    @property
    def epsilon(self) -> float:
        """The ε of the result."""
        return self.epsilons[-1]

    def stages(self) -> Iterator[Stage]:
        """Yield a stage for each ε."""
        last = len(self.epsilons) - 1
        for at in range(last):
            yield Stage(at, at + 1, False, self.epsilons[at], self.epsilons[at + 1])
        yield Stage(last, self.max_iterations + 1, True, self.epsilon, self.epsilon)

    def rounds(self) -> Iterator[Stage]:
        """Yield a stage for each round."""
        for first, stop, *rest in self.stages():
            for at in range(first, stop):
                yield Stage._make((at, at + 1, *rest))


def may_wait(device: torch.device, settings: Settings) -> bool:
    """Whether a loop may ask if it is done: on a GPU, only to meet a tolerance, and not in a capture."""
    return device.type != "cuda" or (settings.tolerance is not None and not is_capturing(device))


def pack(f: Tensor, g: Tensor, error: Tensor, iterations: Tensor) -> Tensor:
    """Return a result: float64 [B, N + M + 2]. A failed problem has a NaN error, and NaN potentials."""
    potentials = torch.where(error.isnan()[:, None], torch.nan, torch.cat([f, g], 1))
    return torch.cat([potentials, error[:, None], iterations[:, None]], 1)


def potentials(packed: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Return views of a result's f and g."""
    return packed[:, :n], packed[:, n:-2]
