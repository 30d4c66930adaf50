"""Checks a call, and turns it into a flat ``Problem`` and its ``Settings``."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._core.checks import check_real, check_same_device, checked_count, checked_number
from .._runtime import check_backend
from ._problem import Problem, Settings, uniform

MAX_SIDE = 1 << 26  # the kernels index a side with 32 bits, and count its lines with 28
MAX_ITERATIONS = 1 << 30

Epsilon = float | Iterable[float]


def epsilon_schedule(start: float, end: float, *, decay: float = 0.5) -> tuple[float, ...]:
    """Return ε from ``start`` down to ``end``, multiplied by ``decay`` each iteration.

    A small ε takes far fewer iterations when reached this way. A good ``start`` is the spread of the costs.

    Example:
        >>> epsilon_schedule(1.0, 0.2)
        (1.0, 0.5, 0.25, 0.2)
    """
    start = checked_number("start", start, "a finite number above 0", above=0)
    end = checked_number("end", end, f"a number above 0 and at most start, {start}", above=0, at_most=start)
    decay = checked_number("decay", decay, "a number between 0 and 1", above=0, below=1)
    steps = math.ceil((math.log(end) - math.log(start)) / math.log(decay) - 1e-9)
    if steps > 1_000_000:
        raise ValueError(f"decay must reach end within a million steps; got {decay}, which takes {steps:,}.")
    return (*(start * decay**step for step in range(steps)), end)


def _checked_scale(name: str, value: float, wide: bool) -> float:
    # Its inverse, and its products with costs, have to stay in the working precision's range.
    low, high = (1e-290, 1e290) if wide else (1e-30, 1e30)
    if type(value) is float and low <= value <= high:
        return value
    return checked_number(name, value, f"a number above 0, from {low} to {high}", at_least=low, at_most=high)


def checked_settings(
    problem: Problem,
    quadratic: bool,
    metric: str,
    maximize: bool,
    epsilon: Epsilon,
    max_iterations: int,
    tolerance: float | None,
    relax: float | None,
    backend: str | None,
) -> Settings:
    """Check the options that every solver has."""
    wide = problem.dtype is torch.float64
    max_iterations = checked_count("max_iterations", max_iterations, "from 1 to 2**30", 1, MAX_ITERATIONS)
    if type(epsilon) is not float and isinstance(epsilon, Tensor):  # The second test is slow.
        raise TypeError(
            "epsilon must be a number or a sequence of them; got a Tensor. Pass epsilon.tolist()."
        )
    if isinstance(epsilon, (float, int)) or not isinstance(epsilon, Iterable):
        epsilons: tuple[float, ...] = (_checked_scale("epsilon", epsilon, wide),)
    else:
        epsilons = tuple([_checked_scale("epsilon", value, wide) for value in epsilon])
        if not epsilons:
            raise ValueError("epsilon must be a number or a non-empty sequence of them; got an empty one.")
        epsilons = (*epsilons[:-1][: max_iterations - 1], epsilons[-1])
    if tolerance is not None:
        tolerance = checked_number("tolerance", tolerance, "a finite number, 0 or more, or None", at_least=0)
    if relax is not None:
        relax = None if relax == math.inf else _checked_scale("relax", relax, wide)
    check_backend(backend)
    return Settings(quadratic, metric, bool(maximize), epsilons, max_iterations, tolerance, relax, backend)


def mass_tolerance(a: Tensor | None, b: Tensor | None) -> float:
    """Return how far the total weights may differ, relatively: a little more than rounding explains."""
    given = [weights for weights in (a, b) if weights is not None and weights.is_floating_point()]
    return max([1e-4] + [4 * torch.finfo(weights.dtype).eps for weights in given])


def scaled_to(mass: Tensor, b: Tensor, allowed: float) -> Tensor:
    """Return ``b`` with exactly this total, or NaN if its own is further off than ``allowed``.

    That takes away what rounding left, which no plan could meet. It also makes the weights' gradients
    independent of the constant that f and g can trade.
    """
    own = b.sum(-1, keepdim=True)
    return b * torch.where((mass - own).abs() <= allowed * own, mass / (own + (own == 0)), math.nan)


def _flat(matrices: Tensor, batch_shape: Sequence[int]) -> Tensor:
    if not batch_shape:
        return matrices.unsqueeze(0)
    if len(batch_shape) == 1 and len(shape := matrices.shape) == 3 and shape[0] == batch_shape[0]:
        return matrices
    sizes = matrices.shape[-2:]
    return matrices.expand(*batch_shape, *sizes).reshape(math.prod(batch_shape), *sizes)


def _broadcast(name: str, weights: Tensor, size: int, batch_shape: Sequence[int]) -> Sequence[int]:
    pairs = zip(reversed(weights.shape[:-1]), reversed(batch_shape), strict=False)
    if weights.dim() == 0 or weights.shape[-1] != size or any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(f"{name} must have shape {(*batch_shape, size)}; got {tuple(weights.shape)}.")
    if weights.dim() == 1 or weights.shape[:-1] == batch_shape:
        return batch_shape
    return torch.broadcast_shapes(weights.shape[:-1], batch_shape)


def _detach_padding(weights: Tensor, lines: Tensor, other_weights: Tensor | None) -> Tensor:
    """Give no gradient to a weight of 0 whose point, or whose least cost, is NaN or near overflow.

    An infinite gradient would turn a caller's mask into NaN. For points, ``other_weights`` is None.
    """
    if not weights.requires_grad or not lines.is_floating_point():
        return weights
    if other_weights is None:
        sizes = torch.linalg.vector_norm(lines.detach(), dim=-1, dtype=torch.float64).square()
    else:
        live = torch.where((other_weights != 0)[..., None, :], lines.detach(), math.inf)
        sizes = live.amin(-1).abs().double()
    largest = torch.finfo(torch.promote_types(weights.dtype, torch.float32)).max / 16
    return torch.where((weights != 0) | (sizes < largest), weights, weights.detach())


def checked_problem(
    name: str, first: Tensor, second: Tensor | None, a: Tensor | None, b: Tensor | None, balanced: bool
) -> tuple[Problem, Sequence[int]]:
    """Return the flat problem and its batch shape. Unequal masses that should be equal become NaN."""
    shape = tuple(first.shape)  # Slicing a torch.Size takes ten times as long.
    batch_shape: Sequence[int] = shape[:-2]
    n, m = shape[-2], shape[-1] if second is None else second.shape[-2]
    if n > MAX_SIDE or m > MAX_SIDE:
        raise ValueError(f"A problem can have at most {MAX_SIDE:,} rows and columns; got {n:,} × {m:,}.")
    if first.is_mps:
        raise ValueError(
            f"{name} is on {first.device}, which has no float64 for the potentials. Move it to the CPU."
        )
    if a is not None or b is not None:
        for side, weights, size in (("a", a, n), ("b", b, m)):
            if weights is not None:
                check_real(side, weights)
                check_same_device(side, weights, name, first.device)
                batch_shape = _broadcast(side, weights, size, batch_shape)
        allowed = mass_tolerance(a, b)
        a = uniform((n,), first.device) if a is None else a
        b = uniform((m,), first.device) if b is None else b
        if n and m and torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
            a = _detach_padding(a, first, b if second is None else None)
            b = _detach_padding(b, first.mT, a) if second is None else _detach_padding(b, second, None)
        a, b = a.double(), b.double()
        if balanced:
            b = scaled_to(a.sum(-1, keepdim=True), b, allowed)
        a, b = (_flat(weights[..., None], batch_shape)[:, :, 0].contiguous() for weights in (a, b))
    second = None if second is None else _flat(second, batch_shape)
    return Problem(_flat(first, batch_shape), second, a, b), batch_shape
