"""``LatticeMatrix`` and its file.

Version 1 has the settings ``features``, ``seed`` and ``rotate``, and the tensors ``codes`` and ``scales``.
"""

from typing import Self

import torch
from torch import Tensor

from .._core import saving
from .._core.checks import Device, check_float_dtype, checked_count, checked_device, checked_seed
from .._core.rng import signed
from .._runtime import Backend, is_capturing, is_watched
from . import _ops
from ._format import BLOCK, MAX_BITS, Rotation

_FILE = saving.Format("unmat.lattice.LatticeMatrix", 1)
_TILE_VALUES = 2**24


class LatticeMatrix:
    """A matrix [N, K] at 1 to 4 bits a weight, from ``quantize`` or ``load``. It never changes.

    ``w[start:stop]``, or indexing by a tensor, gives the matrix of those rows.
    """

    __slots__ = ("_codes", "_lengths", "_rotation", "_scales")

    def __init__(self, codes: Tensor, scales: Tensor, rotation: Rotation) -> None:
        self._codes, self._scales, self._rotation = codes, scales, rotation
        self._lengths: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """[N, K]."""
        return torch.Size((self._codes.shape[0], self._rotation.features))

    @property
    def bits(self) -> int:
        """The number of levels, each a byte for 8 weights."""
        return self._codes.shape[2]

    @property
    def device(self) -> torch.device:
        """Where the codes are."""
        return self._codes.device

    @property
    def nbytes(self) -> int:
        """The codes, for K padded to a multiple of 64, and 4 bytes of scale for each row."""
        return self._codes.nbytes + self._scales.nbytes

    def dequantize(self, dtype: torch.dtype = torch.float32, *, backend: Backend | None = None) -> Tensor:
        """Return the dense matrix that the codes stand for."""
        check_float_dtype("dtype", dtype)
        return _ops.dequantize(self._codes, self._scales, *self._rotation, dtype, backend)

    def to(self, device: torch.device | str | int) -> Self:
        """Return the same matrix on ``device``."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device must be a device; got {device!r}. Products take the type of their x.")
        return type(self)(self._codes.to(device), self._scales.to(device), self._rotation)

    def save(self, path: saving.FilePath) -> None:
        """Write a safetensors file. Whatever was at ``path`` stays whole until the new one is."""
        settings = dict(zip(("features", "seed", "rotate"), self._rotation, strict=True))
        saving.save(path, _FILE, settings, {"codes": self._codes, "scales": self._scales})

    @classmethod
    def load(cls, path: saving.FilePath, device: Device = None) -> Self:
        """Read a saved matrix onto ``device``, or PyTorch's default one."""
        settings, tensors = saving.load(path, _FILE)
        with saving.blaming(path):
            codes, scales = tensors["codes"], tensors["scales"]
            features = checked_count("features", settings["features"], "a size", 0, 2**62)
            rotation = Rotation(features, signed(checked_seed(settings["seed"])), bool(settings["rotate"]))
            if (
                (codes.dtype, scales.dtype, codes.dim(), scales.dim()) != (torch.uint8, torch.float32, 3, 1)
                or codes.shape[:2] != (len(scales), rotation.width // BLOCK)
                or not 1 <= codes.shape[2] <= MAX_BITS
            ):
                raise ValueError("its tensors do not agree")
        target = checked_device(device)  # The file's own memory is mapped from the disk.
        return cls(codes.to(target, copy=True), scales.to(target, copy=True), rotation)

    def __len__(self) -> int:
        return self._codes.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        if not isinstance(rows, slice) and not (isinstance(rows, Tensor) and rows.dim() == 1):
            raise TypeError(
                "A LatticeMatrix is indexed by a slice of rows, or a vector of indices or booleans."
            )
        return type(self)(self._codes[rows].contiguous(), self._scales[rows].contiguous(), self._rotation)

    def __repr__(self) -> str:
        return f"LatticeMatrix(shape={tuple(self.shape)}, bits={self.bits}, device='{self.device}')"

    def _row_lengths(self, backend: Backend | None) -> Tensor:
        """Return the rows' float64 lengths, which are kept: they take longer than a search."""
        if self._lengths is not None and self._lengths.dtype == torch.float64:  # An old pickle's are float32.
            return self._lengths
        height, ones = max(1, _TILE_VALUES // max(1, self._rotation.features)), torch.ones_like(self._scales)
        tiles = (
            _ops.dequantize(codes, units, *self._rotation, torch.float64, backend)
            for codes, units in zip(self._codes.split(height), ones.split(height), strict=True)
        )
        with torch.inference_mode(False):
            lengths = torch.cat([tile.norm(dim=1) for tile in tiles]) * self._scales.abs()
        if not is_watched() and not is_capturing(self.device):
            if lengths.is_cuda:  # Another stream may read them next.
                torch.cuda.current_stream(self.device).synchronize()
            self._lengths = lengths
        return lengths


def check_matrix(name: str, value: LatticeMatrix) -> None:
    """Require a ``LatticeMatrix``."""
    if not isinstance(value, LatticeMatrix):
        raise TypeError(f"{name} must be a LatticeMatrix, from quantize; got {type(value).__name__}.")
