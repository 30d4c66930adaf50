"""The registered operators, which take a flat batch, and their link to autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.padding import PADDINGS
from .._core.rng import uniforms
from .._runtime import define_op, first_order, is_watched, needs_derivative, without_autocast
from . import _readings
from ._backend import backend_for
from ._coupling import Coupling, TiledCoupling
from ._padding import TransportPadding
from ._problem import COLUMNS, PROBLEM_SCHEMA, ROWS, SETTINGS_SCHEMA, Problem, Settings, pack

_PARTS = len(Problem._fields)
_READING = f"{PROBLEM_SCHEMA}, Tensor packed, Tensor? values, str what"
PADDINGS["_transport_solve"] = TransportPadding


def _fake_solve(first: Tensor, second: Tensor | None, *_: object) -> Tensor:
    batch, n, m = Problem(first, second, None, None).shape
    return first.new_empty(batch, n + m + 2, dtype=torch.float64)


@define_op(f"_transport_solve({PROBLEM_SCHEMA}, Tensor? start, {SETTINGS_SCHEMA}) -> Tensor", _fake_solve)
def solve_op(
    first: Tensor,
    second: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    scales: Tensor | None,
    start: Tensor | None,
    *options: Any,
) -> Tensor:
    problem, settings = Problem(first, second, a, b, scales), Settings.of(options)
    solve = backend_for(settings.backend, first.device).solve
    is_empty = not first.numel() if second is None else 0 in problem.shape
    return _solve_empty(problem, settings) if is_empty else solve(problem, start, settings)


def _solve_empty(problem: Problem, settings: Settings) -> Tensor:
    """Relaxed, the points of the other side lose all their mass. A bad weight is a failure here too."""
    weights = torch.cat(problem.weights(), 1)
    error = torch.where((weights >= 0) & (weights < torch.inf), 0 * weights, torch.nan).sum(1)
    if settings.relax is not None and settings.penalty(ROWS if problem.shape[1] else COLUMNS) == torch.inf:
        error = error.masked_fill((weights > 0).any(1), torch.nan)
    lost = torch.zeros_like(weights).masked_fill_(weights > 0, torch.inf if settings.relax else 0)
    return pack(lost, lost[:, :0], error, torch.zeros_like(error))


def coupling_for(
    problem: Problem, packed: Tensor, settings: Settings, what: str, is_backward: bool = False
) -> Coupling:
    """Return the quickest way to sum over a solution for this reading."""
    if 0 in problem.shape:
        return TiledCoupling(problem, packed, settings)
    what = "gradient" if is_backward and what == "objective" else what
    return backend_for(settings.backend, packed.device).coupling(problem, packed, settings, what)


def _fake_read(*arguments: Any) -> Tensor:
    problem, (packed, values, what, *_) = Problem._make(arguments[:_PARTS]), arguments[_PARTS:]
    batch, n, m = problem.shape
    if what == "plan":
        return packed.new_empty(batch, n, m, dtype=problem.dtype)
    if values is None:
        return packed.new_empty(batch)
    return packed.new_empty(batch, n if what == "product" else m, values.shape[2] + 1)


@define_op(f"_transport_read({_READING}, {SETTINGS_SCHEMA}) -> Tensor", _fake_read)
def read_op(*arguments: Any) -> Tensor:
    problem, (packed, values, what, *options) = Problem._make(arguments[:_PARTS]), arguments[_PARTS:]
    if 0 in problem.shape and what != "objective":
        return _fake_read(*arguments).zero_()
    with without_autocast(packed.device):
        return _readings.read(coupling_for(problem, packed, Settings.of(options), what), values, what)


def _fake_pull_back(*arguments: Any) -> list[Tensor]:
    _, values, _, _, wanted, *_ = arguments[_PARTS:]
    inputs = (*arguments[:_PARTS], values)
    return [part.new_empty(part.shape) for part, want in zip(inputs, wanted, strict=True) if want]


@define_op(
    f"_transport_pull_back({_READING}, Tensor upstream, bool[] wanted, {SETTINGS_SCHEMA}) -> Tensor[]",
    _fake_pull_back,
)
def pull_back_op(*arguments: Any) -> list[Tensor]:
    problem = Problem._make(arguments[:_PARTS])
    packed, values, what, upstream, wanted, *options = arguments[_PARTS:]
    if 0 in problem.shape and what != "objective":
        return [gradient.zero_() for gradient in _fake_pull_back(*arguments)]
    with without_autocast(packed.device):
        coupling = coupling_for(problem, packed, Settings.of(options), what, is_backward=True)
        gradients = _readings.pull_back(coupling, values, what, upstream, wanted)
    inputs = (*arguments[:_PARTS], values)
    found = [(gradients[at], inputs[at].dtype) for at in range(len(inputs)) if wanted[at]]
    return [
        (gradient if gradient.dtype is dtype else gradient.to(dtype)).contiguous()
        for gradient, dtype in found
    ]


def _fake_sample(first: Tensor, *_: object) -> Tensor:
    return first.new_empty(first.shape[:2], dtype=torch.int64)


@define_op(
    f"_transport_sample({PROBLEM_SCHEMA}, Tensor packed, int seed, SymInt first_row, SymInt all_rows, "
    f"{SETTINGS_SCHEMA}) -> Tensor",
    _fake_sample,
)
def sample_op(*arguments: Any) -> Tensor:
    problem = Problem._make(arguments[:_PARTS])
    packed, seed, first_row, all_rows, *options = arguments[_PARTS:]
    batch, n, _ = problem.shape
    if 0 in problem.shape:
        return _fake_sample(*arguments).fill_(-1)
    problems, rows = (torch.arange(count, device=packed.device) for count in (batch, n))
    shares = uniforms(seed, (problems * all_rows + first_row)[:, None] + rows)
    return coupling_for(problem, packed, Settings.of(options), "sample").draw(shares)


class _Read(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        *problem, values, packed, what, settings = arguments
        values = None if values is None else values.detach()
        return read_op(*Problem(*problem).detach(), packed, values, what, *settings)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:-2])
        ctx.what, ctx.settings = inputs[-2:]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *problem, values, packed = [None if saved is None else saved.detach() for saved in ctx.saved_tensors]
        wanted = tuple(ctx.needs_input_grad[: _PARTS + 1])
        options = ctx.what, upstream.detach(), wanted, *ctx.settings
        found = list(pull_back_op(*problem, packed, values, *options))
        gradients = [found.pop(0) if want else None for want in wanted]
        return *differentiable_once(gradients, ctx.saved_tensors[:-1], upstream), None, None, None


class _EagerRead(torch.autograd.Function):
    """The same, in the form that ``torch.func`` refuses. Its calls are quicker by three small kernels."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _Read.setup_context(ctx, arguments, output := _Read.forward(*arguments))
        return output

    backward = staticmethod(_Read.backward)


def differentiable_once(
    gradients: Sequence[Tensor | None], inputs: Sequence[Tensor | None], upstream: Tensor
) -> list[Tensor | None]:
    """Make the gradients of a problem's parts and of ``values`` refuse a second derivative."""
    # A product is linear in its values, so their own gradient does not depend on them.
    sources = *inputs[: _PARTS + any(gradient is not None for gradient in gradients[:_PARTS])], upstream
    return [None if one is None else first_order("a Transport", one, sources) for one in gradients]


def read(problem: Problem, packed: Tensor, values: Tensor | None, what: str, settings: Settings) -> Tensor:
    """Compute ``what`` from a solution, as ``_readings.read`` does, with its gradient."""
    if not any(part is not None and needs_derivative(part) for part in (*problem, values)):
        values = values.detach() if values is not None and values.requires_grad else values
        return read_op(*problem.detach(), packed, values, what, *settings)
    first, second, a, b, scales = problem
    # The compiler refuses a function that is given one tensor twice.
    second = second.view_as(second) if second is not None and second is first else second
    b = b.view_as(b) if b is not None and b is a else b
    if values is not None and (values is first or values is second):
        values = values.view_as(values)
    function = _Read if is_watched() else _EagerRead
    return function.apply(first, second, a, b, scales, values, packed, what, settings)
