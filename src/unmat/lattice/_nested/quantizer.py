"""``HierarchicalQuantizer`` and ``nearest_point``."""

import torch
from torch import Tensor

from ..._core.checks import (
    check_dense,
    check_float_dtype,
    check_floats,
    check_same_device,
    checked_count,
    checked_number,
)
from ..._runtime import Backend, is_watched, may_be_differentiated, without_autocast
from ..._runtime.torch_compat import are_transforms_active
from .._geometry import checked_lattice, codebook
from . import ops
from .code import Code

_MAX_ENTRIES = 2**20
_MAX_STEPS = 2**22  # of q^levels, up to which float32 holds every point


def _check_blocks(x: Tensor, dimension: int) -> None:
    check_floats("x", x)
    if not x.dim() or x.shape[-1] % dimension:
        raise ValueError(
            f"x must be [..., K], with K a multiple of the lattice's dimension, {dimension}; "
            f"got shape {tuple(x.shape)}. Pad it with zeros."
        )


def _check_batches(names: str, one: torch.Size, other: torch.Size) -> None:
    for a, b in zip(one[::-1], other[::-1], strict=False):
        if a != b and a != 1 and b != 1:
            raise ValueError(f"The batches of {names} must broadcast; got {tuple(one)} and {tuple(other)}.")


def nearest_point(x: Tensor, lattice: str = "E8", *, backend: Backend | None = None) -> Tensor:
    """Round each block of x [..., K] to the lattice: ``"E8"`` (8 values), ``"D4"`` (4) or ``"Z"`` (1).

    Of equally near points, the first in lexicographic order wins. A block that is not finite gives NaN. The
    result is float32, which holds every point up to 2²³, or float64 for such an x.

    >>> nearest_point(torch.tensor([0.9, 0.3, 0.1, 0.0]), "D4")
    tensor([1., 1., 0., 0.])
    """
    dimension = checked_lattice(lattice).dimension
    _check_blocks(x, dimension)
    return ops.nearest_points(x.detach(), dimension, backend)


class HierarchicalQuantizer:
    """Kaplan and Ordentlich's nested-lattice code (2025), at ``levels`` × log₂ ``q`` bits a value.

    A block x is rounded to the point g = Q(x / ``scale``), which is written in base ``q`` as Σ qᵐ c(bₘ). Each
    digit vector bₘ is kept as its index into one codebook of q^dimension points, which may have up to 2²⁰. A
    block that the levels cannot hold is tried again with its scale raised by 2^⅓, until they can.

    Codes are integers [..., blocks, levels + 1]: the indices, the finest first, and the count of retries.

    >>> quantizer = HierarchicalQuantizer("E8", q=4, levels=2, scale=0.4)
    >>> codes = quantizer.encode(torch.randn(1000, 64))
    >>> codes.shape, quantizer.dot(torch.randn(64), codes).shape
    (torch.Size([1000, 8, 3]), torch.Size([1000]))
    """

    def __init__(self, lattice: str = "E8", *, q: int, levels: int, scale: float) -> None:
        geometry = checked_lattice(lattice)
        q = checked_count("q", q, f"an integer from 2 to {_MAX_ENTRIES}", 2, _MAX_ENTRIES)
        levels = checked_count("levels", levels, "an integer from 1 to 22", 1, 22)
        scale = checked_number("scale", scale, "a number from 1e-30 to 1e30", at_least=1e-30, at_most=1e30)
        code = Code(geometry.dimension, q, levels, scale)
        if code.entries > _MAX_ENTRIES:
            raise ValueError(
                f"q={q} gives {lattice} a table of {code.entries:,} entries; the limit is {_MAX_ENTRIES:,}. "
                "Use a smaller q with more levels."
            )
        if q**levels > _MAX_STEPS:
            raise ValueError(
                f"q^levels must be at most 2^22, for float32 to hold the points; got {q}^{levels}."
            )
        self._lattice, self._code, self._index_dtype = lattice, code, code.index_dtype
        self._codebook = codebook(geometry, q)
        self._copies: dict[torch.device, Tensor] = {}

    @property
    def lattice(self) -> str:
        """The lattice's name."""
        return self._lattice

    @property
    def q(self) -> int:
        """The ratio between one level and the next."""
        return self._code.q

    @property
    def levels(self) -> int:
        """The number of indices for a block."""
        return self._code.levels

    @property
    def scale(self) -> float:
        """The lattice's unit, before any retry."""
        return self._code.scale

    def encode(self, x: Tensor, *, check: bool = True, backend: Backend | None = None) -> Tensor:
        """Return the codes of x [..., K], where K is a multiple of the lattice's dimension.

        NaN and infinities raise. With ``check=False``, which spares a wait for the GPU, their blocks get −1
        retries instead, and decode to NaN.
        """
        _check_blocks(x, self._code.dimension)
        codes = ops.encode(x.detach(), *self._code, backend)
        if check and not codes.is_meta and (codes[..., -1] < 0).any():
            raise ValueError("x holds NaN, an infinity, or a number past float32's range.")
        if check:  # A graph that is captured later then finds it there.
            self._codebook_on(x.device)
        return codes

    def decode(
        self, codes: Tensor, dtype: torch.dtype = torch.float32, *, backend: Backend | None = None
    ) -> Tensor:
        """Return the vectors [..., K] that the codes stand for. An index outside the codebook gives NaN."""
        self._check_codes("codes", codes)
        check_float_dtype("dtype", dtype)
        return ops.decode(codes, self._codebook_on(codes.device), dtype, *self._code, backend)

    def dot(self, y: Tensor, codes: Tensor, *, backend: Backend | None = None) -> Tensor:
        """Return ``(y * decode(codes)).sum(-1)`` in y's type, for y [..., K]. The batches broadcast.

        The vectors are not built, unless y needs a gradient.
        """
        check_floats("y", y)
        self._check_codes("codes", codes)
        left, right, device = y.shape, codes.shape, codes.device
        if not left or left[-1] != right[-2] * self._code.dimension:
            features = right[-2] * self._code.dimension
            raise ValueError(f"y must be [..., {features}], to match codes; got shape {tuple(left)}.")
        if len(left) > 1:
            _check_batches("y and codes", left[:-1], right[:-2])
        check_same_device("y", y, "codes", device)
        if may_be_differentiated(y) or are_transforms_active():
            vectors = self.decode(codes, torch.promote_types(y.dtype, torch.float32), backend=backend)
            with without_autocast(device):
                return (y * vectors).sum(-1).to(y.dtype)
        y = y.detach() if y.requires_grad else y
        return ops.dot(y, codes, self._codebook_on(device), *self._code, backend)

    def coded_dot(self, a: Tensor, b: Tensor, *, backend: Backend | None = None) -> Tensor:
        """Return ``(decode(a) * decode(b)).sum(-1)`` in float32, from the codes. The batches broadcast."""
        self._check_codes("a", a)
        self._check_codes("b", b)
        if a.shape[-2] != b.shape[-2]:
            raise ValueError(
                f"a and b must have as many blocks; got shapes {tuple(a.shape)} and {tuple(b.shape)}."
            )
        _check_batches("a and b", a.shape[:-2], b.shape[:-2])
        check_same_device("b", b, "a", a.device)
        return ops.dot(a, b, self._codebook_on(a.device), *self._code, backend)

    def __repr__(self) -> str:
        return (
            f"HierarchicalQuantizer({self.lattice!r}, q={self.q}, levels={self.levels}, scale={self.scale})"
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_copies": {}}  # so that it also loads where those devices are missing

    def _check_codes(self, name: str, codes: Tensor) -> None:
        check_dense(name, codes)
        if codes.dtype != self._index_dtype:
            raise TypeError(
                f"{name} must be this quantizer's codes, of {self._index_dtype}; got {codes.dtype}."
            )
        if codes.dim() < 2 or codes.shape[-1] != self._code.levels + 1:
            raise ValueError(
                f"{name} must be [..., blocks, {self.levels + 1}]; got shape {tuple(codes.shape)}."
            )

    def _codebook_on(self, device: torch.device) -> Tensor:
        if (copy := self._copies.get(device)) is None:
            copy = self._codebook.to(device)
            if not is_watched():
                self._copies[device] = copy
        return copy
