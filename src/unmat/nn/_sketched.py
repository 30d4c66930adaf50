"""``SKLinear``."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._core.checks import FLOATS, Device, check_floats
from .._core.gram import gram_of
from .._runtime import Backend, without_autocast
from .._runtime.torch_compat import are_transforms_active
from . import _dense, _products, _stacks
from ._converted import ConvertedLinear, checked_size, checked_weight
from ._fitting import Fit, fit
from ._stacks import ROW_MULTIPLE
from ._weight import LazyWeight

FACTORS = ("s1", "u2", "u1", "s2")


def _default_width(inputs: int, outputs: int) -> int:
    half = inputs * outputs / (2 * (inputs + outputs))
    return round(half / ROW_MULTIPLE) * ROW_MULTIPLE if half >= 4 * ROW_MULTIPLE else max(1, round(half))


def _product(s1: Tensor, u2: Tensor, u1: Tensor, s2: Tensor, transposed: bool) -> Tensor:
    down, up = _stacks.stacked(s1, u2), _stacks.stacked(u1, s2)
    with without_autocast(s1.device):
        return down.T @ up if transposed else up.T @ down


class SKLinear(ConvertedLinear):
    """A drop-in ``nn.Linear`` of low rank: y = (x A) B + b, with inner width ``sketch_size``.

    A = [S₁ | U₂] and B = [U₁ ; S₂]. In a fresh layer the U's are frozen random signs and the S's are
    trained, starting from ``nn.Linear``'s output variance. ``from_linear`` fits a trained layer instead.
    ``sketch_size=None`` gives about half of a dense layer's weights.

    The parameters ``s1`` and ``u2`` hold A's columns as their rows; ``u1`` and ``s2`` hold B's rows.
    On Hopper, half-precision inference has its own kernels where they win, unless ``backend="reference"``.

    >>> layer = SKLinear(1024, 512, sketch_size=64)
    >>> layer(torch.ones(8, 1024)).shape
    torch.Size([8, 512])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sketch_size: int | None = None,
        *,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: Device = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(in_features, out_features, dtype, backend)
        if sketch_size is None:
            sketch_size = _default_width(self.in_features, self.out_features)
        self.sketch_size = checked_size("sketch_size", sketch_size)
        self._views = _stacks.Views()

        def parameter(*shape: int, trained: bool) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=dtype, device=device), trained)

        first, second = (self.sketch_size + 1) // 2, self.sketch_size // 2
        self.s1 = parameter(first, self.in_features, trained=True)
        self.u2 = parameter(second, self.in_features, trained=False)
        self.u1 = parameter(first, self.out_features, trained=False)
        self.s2 = parameter(second, self.out_features, trained=True)
        self.register_parameter("bias", parameter(self.out_features, trained=True) if bias else None)
        self._join()
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new values. A keeps a unit variance, and B scales it to a third, as ``nn.Linear`` does."""
        down, up = 1 / math.sqrt(self.in_features), 1 / math.sqrt(3 * self.sketch_size)
        for trained, signs, deviation in ((self.s1, self.u2, down), (self.s2, self.u1, up)):
            trained.uniform_(-math.sqrt(3) * deviation, math.sqrt(3) * deviation)
            signs.bernoulli_(0.5).sub_(0.5).mul_(2 * deviation)
        if self.bias is not None:
            self.bias.uniform_(-down, down)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        sketch_size: int,
        *,
        calibration: Tensor | None = None,
        backend: Backend | None = None,
    ) -> Self:
        """Fit both factors to an ``nn.Linear`` or Transformers' ``Conv1D``, which is left as it is.

        The fit is the truncated SVD. With ``calibration``, sample inputs [..., in_features], it keeps the
        directions that carry most of the layer's output instead, which loses much less. All four factors
        are trainable if the weight was.
        """
        weight, sketch_size = checked_weight(linear), checked_size("sketch_size", sketch_size)
        gram = None if calibration is None else gram_of(calibration, weight.shape[1])
        return cls._from_fit(linear, fit(weight, sketch_size, gram, "linear"), backend)._stand_in_for(linear)

    @classmethod
    def _from_fit(cls, linear: nn.Module, factors: Fit, backend: Backend | None = None) -> Self:
        weight = _dense.weight_of(linear)
        with torch.inference_mode(False), torch.no_grad():
            # Built on the meta device, so that the global generator is not drawn from.
            sizes = *_dense.features_of(linear), len(factors.down)
            layer = cls(*sizes, bias=False, dtype=weight.dtype, device="meta", backend=backend)
            layer.to_empty(device=weight.device)
            for (top, bottom), whole in zip(layer._pairs(), (factors.down, factors.up), strict=True):
                top.copy_(whole[: len(top)])
                bottom.copy_(whole[len(top) :])
            layer.requires_grad_(linear.weight.requires_grad)  # type: ignore[arg-type]
        return layer

    def forward(self, input: Tensor) -> Tensor:
        """Map ``input`` [..., in_features] to [..., out_features]."""
        # Nested tensors and tracers' proxies pass, as they do through nn.Linear.
        if isinstance(input, Tensor) and (input.dtype not in FLOATS or input.is_sparse):
            check_floats("input", input)
        self._check_features(input)
        factors, bias = (self.s1, self.u2, self.u1, self.s2), self.bias
        y = _products.compiled_inference(input, factors, bias, self._backend) if is_compiling() else None
        if y is not None:
            return y
        return _products.product(input, *self._views.of(*factors), bias, self._backend)

    @property
    def weight(self) -> Tensor:
        """The dense weight, laid out as in the layer that this replaces. It is read-only.

        Its shape, type and device are free to read. Each use of its values multiplies the factors.
        """
        factors = self.s1, self.u2, self.u1, self.s2
        if is_compiling() or are_transforms_active():
            return _product(*factors, self._weight_is_transposed)
        compute = functools.partial(_product, *factors, self._weight_is_transposed)
        trains = any(factor.requires_grad for factor in factors)
        return LazyWeight(compute, self._weight_shape(), self.s1, trains)

    @property
    def tensor_core_compatible(self) -> bool:
        """Whether the type is float16 or bfloat16 and both feature counts are multiples of 8.

        ``sketch_size`` is padded inside. ``unmat.tensor_cores.diagnose`` also checks the device and autocast.
        """
        is_half = self.s1.dtype in (torch.float16, torch.bfloat16)
        return is_half and self.in_features % ROW_MULTIPLE == self.out_features % ROW_MULTIPLE == 0

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, sketch_size={self.sketch_size}, bias={self.bias is not None}"

    def _settings(self) -> dict[str, Any]:
        frozen = [name for name in FACTORS if not getattr(self, name).requires_grad]
        return {"sketch_size": self.sketch_size, "frozen": frozen}

    @classmethod
    def _hollow(cls, settings: Mapping[str, Any], dtype: torch.dtype) -> Self:
        sizes = settings["in_features"], settings["out_features"], settings["sketch_size"]
        layer = cls(*sizes, bias=False, dtype=dtype, device="meta")
        for name in FACTORS:
            getattr(layer, name).requires_grad_(name not in settings["frozen"])
        return layer

    def _pairs(self) -> tuple[tuple[Tensor, Tensor], ...]:
        return (self.s1, self.u2), (self.u1, self.s2)

    def _join(self) -> None:
        for pair in self._pairs():
            _stacks.join(*pair)

    def _is_joined(self) -> bool:
        return all(_stacks.are_joined(*pair) for pair in self._pairs())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_joined = self._is_joined()  # If not, they may be views that a sharding wrapper relies on.
        self._views = _stacks.Views()  # The old ones would hold on to the old memory.
        super()._apply(fn, recurse)
        if was_joined:
            self._join()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._join()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and self._is_joined():
            for name in FACTORS:
                destination[prefix + name] = _stacks.standing_alone(destination[prefix + name])
