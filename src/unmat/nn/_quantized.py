"""``LatticeLinear``."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._core.checks import Device, check_floats, check_same_device, checked_seed
from .._core.gram import gram_of
from .._core.rng import signed
from .._runtime import Backend, is_autocasting
from .._runtime.torch_compat import are_transforms_active, has_hooks
from ..lattice import LatticeMatrix
from ..lattice._internal import BLOCK, Matrix, Rotation, checked_bits, coded_linears, encode, fixed_linears
from . import _dense
from ._converted import ConvertedLinear, checked_weight
from ._repeated_calls import LastCall, circumstances
from ._siblings import current
from ._weight import LazyWeight

_STATE_VERSION = 1


def as_autocast_would(x: Tensor, device: torch.device) -> Tensor:
    """Return a product's input in autocast's type, if that is on."""
    is_cast = is_autocasting(device) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device.type)) if is_cast else x


def _dense_weight(
    matrix: LatticeMatrix, dtype: torch.dtype, backend: Backend | None, transposed: bool
) -> Tensor:
    weight = matrix.dequantize(dtype, backend=backend)
    return weight.T.contiguous() if transposed else weight


class LatticeLinear(ConvertedLinear):
    """A drop-in ``nn.Linear`` whose weight is a frozen ``unmat.lattice.LatticeMatrix``.

    ``from_linear`` codes a trained layer. Built directly, its weight is zero until a state dict is loaded.
    Gradients reach the input and the bias, so adapters train on top of it. The output has the input's type,
    or autocast's. ``half()`` and ``to(dtype)`` change the bias, and never the codes or their scales.

    >>> layer = LatticeLinear.from_linear(torch.nn.Linear(256, 64), bits=3)
    >>> layer(torch.ones(8, 256)).shape, layer.matrix.nbytes
    (torch.Size([8, 64]), 6400)
    """

    codes: Tensor
    # The float32 scales are kept as integers, which nothing that casts a model will round.
    scale_bits: Tensor
    _like: Tensor  # It is empty, and follows those casts for ``weight``.
    _last_call = LastCall()

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bits: int = 4,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: Device = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(in_features, out_features, dtype, backend)
        # In a list, so that a shallow copy, which shares the codes, shares their seed too.
        self.bits, self._seeds = checked_bits(bits), [0]
        rows, blocks = self.out_features, Rotation(self.in_features, 0, True).width // BLOCK
        self.register_buffer("codes", torch.zeros(rows, blocks, self.bits, dtype=torch.uint8, device=device))
        self.register_buffer("scale_bits", torch.zeros(rows, dtype=torch.int32, device=device))
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=device), persistent=False)
        self.register_parameter("bias", nn.Parameter(self._like.new_zeros(rows)) if bias else None)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        *,
        bits: int = 4,
        calibration: Tensor | None = None,
        seed: int = 0,
        backend: Backend | None = None,
    ) -> Self:
        """Code an ``nn.Linear`` or Transformers' ``Conv1D``, which is left as it is.

        The options are those of ``unmat.lattice.quantize``.
        """
        features, bits, seed = checked_weight(linear).shape[1], checked_bits(bits), checked_seed(seed)
        gram = None if calibration is None else gram_of(calibration, features)
        coded = cls._of_rows([(_dense.weight_of(linear), gram)], bits, seed, "linear.weight", backend)
        return coded._stand_in_for(linear)

    @classmethod
    def _of_rows(
        cls,
        parts: Iterable[tuple[Tensor, Tensor | None]],
        bits: int,
        seed: int,
        name: str,
        backend: Backend | None,
    ) -> Self:
        """Code some rows for each Gram matrix. The layer has no bias."""
        with torch.inference_mode(False), torch.no_grad():
            coded = []
            for rows, gram in parts:
                rotation = Rotation(rows.shape[1], signed(seed), True)
                coded.append(encode(rows, bits, rotation, gram, backend, name))
            codes, scales = map(torch.cat, zip(*coded, strict=True))
            options: dict[str, Any] = {"bias": False, "device": "meta", "backend": backend}
            layer = cls(rotation.features, len(codes), bits=bits, **options)
            layer.codes, layer.scale_bits, layer._seeds[0] = codes, scales.view(torch.int32), rotation.seed
            layer._like = torch.empty(0, dtype=rows.dtype, device=rows.device)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        """Map ``input`` [..., in_features] to [..., out_features]."""
        waiting = current.waiting
        if self in waiting and (found := waiting.pop(self))[0] is input:
            return found[1]
        group = None if torch.is_grad_enabled() else current.groups.get(self)
        group = group if group is not None and self._can_lead(group) else (self,)
        matrices = [layer._operands() for layer in group]
        key = None if is_compiling() else circumstances(input, matrices, self._seeds[0])
        if key is not None and (last := self._last_call).products and key == last.key:
            first, *others = last.products(input)
        else:
            first, *others = self._products(input, matrices, key)
        for other, y in zip(group[1:], others, strict=False):
            waiting[other] = input, y
        return first

    def _can_lead(self, group: tuple[Any, ...]) -> bool:
        """They must be coded alike, and a hook might change their input."""
        own = self._seeds, self.in_features, self.bits, self._backend
        for other in group:
            if not isinstance(other, LatticeLinear) or has_hooks(other):
                return False
            if other is not self and (other._seeds, other.in_features, other.bits, other._backend) != own:
                return False
        return True

    def _products(self, input: Tensor, matrices: list[Matrix], key: object) -> list[Tensor]:
        check_floats("input", input)
        self._check_features(input)
        check_same_device("input", input, "the layer", device := matrices[0][0].device)
        matrices = matrices if all(codes.device == device for codes, _, _ in matrices) else matrices[:1]
        if key is not None:
            # The second call in a row shows that more will follow, as a prompt's does not.
            is_repeat = key == self._last_call.key
            fixed = fixed_linears(input, matrices, self._seeds[0], self._backend) if is_repeat else None
            vars(self)["_last_call"] = LastCall(key, fixed)
        return coded_linears(as_autocast_would(input, device), matrices, self._seeds[0], self._backend)

    def _operands(self) -> Matrix:
        # Attributes would each take most of a microsecond. A parametrised bias is not in its dictionary.
        buffers, parameters = self._buffers, self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        return buffers["codes"], buffers["scale_bits"], bias  # type: ignore[return-value]

    @property
    def matrix(self) -> LatticeMatrix:
        """The coded weight [out_features, in_features], which shares the layer's memory."""
        rotation = Rotation(self.in_features, self._seeds[0], True)
        return LatticeMatrix(self.codes, self.scale_bits.view(torch.float32), rotation)

    @property
    def weight(self) -> Tensor:
        """The dense weight, laid out as in the layer that this replaces. It is read-only.

        Its shape, type and device are free to read. Each use of its values decodes the matrix.
        """
        options = self.matrix, self._like.dtype, self._backend, self._weight_is_transposed
        if is_compiling() or are_transforms_active():
            return _dense_weight(*options)
        return LazyWeight(functools.partial(_dense_weight, *options), self._weight_shape(), self._like, False)

    def get_extra_state(self) -> Tensor:
        """Return the format's version, the number of inputs and the rotation's seed."""
        return torch.tensor([_STATE_VERSION, self.in_features, self._seeds[0]], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Take the seed for which a state dict's codes were made."""
        self._seeds[0] = self._seed_of(state)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_last_call"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_seed" in state:  # as the first release pickled it
            state["_seeds"] = [state.pop("_seed")]
        super().__setstate__(state)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bits={self.bits}, bias={self.bias is not None}"

    def _seed_of(self, state: Tensor) -> int:
        numbers = state.tolist() if state.dtype == torch.int64 and state.dim() == 1 else []
        if numbers[:1] > [_STATE_VERSION]:
            raise ValueError(
                f"the state is of version {numbers[0]}, which this release cannot read. Upgrade unmat"
            )
        if numbers[:-1] != [_STATE_VERSION, self.in_features]:
            raise ValueError(f"the state is not that of a LatticeLinear with {self.in_features} inputs")
        return int(numbers[2])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # The three only mean something together, and PyTorch would load each that fits, converting its type.
        *_, errors = rest
        keys = "codes", "scale_bits", "_extra_state"
        codes, scales, extra = (state_dict.get(prefix + key) for key in keys)
        try:
            if any(part is not None for part in (codes, scales, extra)):
                for found, own in ((codes, self.codes), (scales, self.scale_bits)):
                    if found is None or extra is None:
                        raise ValueError("codes, scale_bits and _extra_state must be loaded together")
                    if (found.dtype, found.shape) != (own.dtype, own.shape):
                        raise ValueError(
                            f"it needs {own.dtype} {tuple(own.shape)}; got {found.dtype} {tuple(found.shape)}"
                        )
                    self._seed_of(extra)
        except ValueError as error:
            errors.append(f"Cannot load {prefix[:-1] or 'the layer'}: {error}.")
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_integers(tensor: Tensor) -> Tensor:  # ``Module.type`` would cast even those.
            changed = fn(tensor)
            is_spoilt = not tensor.is_floating_point() and changed.dtype != tensor.dtype
            return tensor.to(changed.device) if is_spoilt else changed

        super()._apply(keeping_integers, recurse)
        return self

    def _settings(self) -> dict[str, Any]:
        """Return what a model's file holds of the layer, beside its kind, features and tensors."""
        return {"bits": self.bits}

    @classmethod
    def _hollow(cls, settings: Mapping[str, Any], dtype: torch.dtype) -> Self:
        """Build the layer that a file describes, on the meta device and without a bias."""
        sizes = settings["in_features"], settings["out_features"]
        return cls(*sizes, bits=settings["bits"], bias=False, dtype=dtype, device="meta")


class Table(LatticeLinear):
    """The coded rows of an embedding or of a stack of experts, which is no layer of the model by itself."""
