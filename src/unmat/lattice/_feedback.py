"""Block LDLQ (Tseng et al., QuIP#, 2024): each block of a row makes up for the errors of those before it."""

import torch
from torch import Tensor

from . import _beam
from ._backend import LatticeBackend
from ._format import BLOCK, SEGMENT, Rotation

_DAMPING = 0.01  # of the mean channel's energy, as in GPTQ
_PANEL = 128  # columns whose errors reach the rest in one product


class Feedback:
    """For adjacent runs of rotated columns, each with a Gram matrix H = U D Uᵀ, U being block unit upper.

    If each block aims at its weights plus the earlier errors times U, the outputs' error is that of D alone.
    """

    def __init__(self, grams: Tensor, first_column: int) -> None:
        (runs, width, _), self.grams = grams.shape, grams
        self.columns, blocks = slice(first_column, first_column + runs * width), width // BLOCK
        grams.diagonal(dim1=1, dim2=2).add_(
            _DAMPING
        )  # which also makes it definite, whatever channels are dead
        upper = torch.linalg.cholesky(grams.flip(1, 2)).flip(1, 2).unflatten(2, (blocks, BLOCK))
        diagonal = upper.unflatten(1, (blocks, BLOCK)).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
        self.upper = (upper.transpose(1, 2) @ torch.linalg.inv(diagonal)).transpose(1, 2).flatten(2)

    def _runs(self, rows: Tensor) -> Tensor:
        return rows[:, self.columns].unflatten(1, self.grams.shape[:2]).transpose(0, 1)

    def weighted(self, rows: Tensor) -> Tensor:
        """Return its columns of the rows times H."""
        return (self._runs(rows) @ self.grams).transpose(0, 1).flatten(1)

    def encode(self, rows: Tensor, bits: int, implementation: LatticeBackend) -> Tensor:
        """Return the codes of its columns of float64 rows, in units of their scales."""
        runs, shift, codes = self._runs(rows), _beam.shift(bits, rows.device), []
        errors = runs.clone(memory_format=torch.contiguous_format)
        for left in range(0, runs.shape[2], _PANEL):
            panel = slice(left, left + _PANEL)
            aims = torch.baddbmm(runs[..., panel], errors[..., :left], self.upper[:, :left, panel])
            for first in range(0, aims.shape[2], BLOCK):
                block = slice(left + first, left + first + BLOCK)
                targets = _beam.targets(aims[..., first : first + BLOCK], shift)
                codes.append(implementation.encode(targets.view(-1, BLOCK), bits))
                errors[..., block] -= implementation.decode(codes[-1][:, None], None, rows.dtype).view_as(
                    targets
                )
                aims.baddbmm_(errors[..., block], self.upper[:, block, panel])
        return torch.stack(codes, 1).unflatten(0, runs.shape[:2]).transpose(0, 1).flatten(1, 2)


def _rotated(gram: Tensor, rotation: Rotation, implementation: LatticeBackend) -> Tensor:
    return implementation.rotate(implementation.rotate(gram, rotation).T, rotation)


def feedback_for(gram: Tensor, rotation: Rotation, implementation: LatticeBackend) -> list[Feedback]:
    """Cover the columns, unless the inputs were all zeros. A vector stands for a diagonal Gram matrix.

    Rotated, that couples only the columns of one segment, so the segments are coded side by side.
    """
    if not (mean := (gram if gram.dim() == 1 else gram.diagonal()).mean()) > 0:
        return []
    if gram.dim() == 2:
        return [Feedback(_rotated(gram / mean, rotation, implementation)[None], 0)]
    # The signs cancel in a diagonal matrix, so a segment needs no seed.
    grams = [
        _rotated(part.diag(), Rotation(len(part), 0, rotation.mixes), implementation)
        for part in (gram / mean).split(SEGMENT)
    ]
    whole = rotation.width // SEGMENT
    parts = (grams[:whole], 0), (grams[whole:], whole * SEGMENT)
    return [Feedback(torch.stack(some), first) for some, first in parts if some]
