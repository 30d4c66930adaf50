"""Two parameters kept as the rows of one matrix, so that a product can read both without a copy.

Zero rows follow them, up to a multiple of ``ROW_MULTIPLE``. The second factor thus lies as the transpose of
a dense layer's weight. As columns, its halves would be strided, which FSDP2 and safetensors refuse.
"""

import torch
from torch import Tensor
from torch.nn import Parameter

from .._runtime import PLAIN_TENSORS, cdiv, is_watched, without_autocast

_CPU = torch.device("cpu")
ROW_MULTIPLE = 8  # 16 bytes of half precision, which Tensor Cores want of a product's inner width


def _copied(top: Tensor, bottom: Tensor) -> Tensor:
    padding = -(top.shape[0] + bottom.shape[0]) % ROW_MULTIPLE
    with without_autocast(_CPU):  # There, cat refuses the half type that autocast is not using.
        if isinstance(padding, int) and not padding:  # Under torch.fx it is a proxy.
            return torch.cat((top, bottom))
        return torch.cat((top, bottom, top.new_zeros(padding, top.shape[1])))


def _are_plain(top: Tensor, bottom: Tensor) -> bool:
    return type(top) is Parameter and type(bottom) is Parameter


def _joined_rows(top: Tensor, bottom: Tensor) -> int:
    """Return the height of the matrix that holds both, or 0 if they lie apart."""
    if type(top) not in PLAIN_TENSORS or type(bottom) not in PLAIN_TENSORS:
        return 0
    rows, columns = top.shape
    height = cdiv(rows + bottom.shape[0], ROW_MULTIPLE) * ROW_MULTIPLE
    storage = top.untyped_storage()
    is_joined = (
        storage is bottom.untyped_storage()
        and storage.nbytes() == height * columns * top.itemsize
        and top.storage_offset() == 0
        and bottom.storage_offset() == rows * columns
    )
    return height if is_joined else 0


def are_joined(top: Tensor, bottom: Tensor) -> bool:
    """Say whether the two lie in one matrix."""
    return _are_plain(top, bottom) and _joined_rows(top, bottom) > 0


def join(top: Tensor, bottom: Tensor) -> None:
    """Move the values of two parameters into one matrix, unless something else manages their memory."""
    if _are_plain(top, bottom) and not are_joined(top, bottom) and not (top.is_cpu and top.is_shared()):
        with torch.inference_mode(top.is_inference()):
            whole = _copied(top.detach(), bottom.detach())
            top.data, bottom.data = whole[: len(top)], whole[len(top) : len(top) + len(bottom)]


def viewed(top: Tensor, bottom: Tensor) -> Tensor:
    """Return the padded matrix for a call that nothing records: a view where they are joined, else a copy."""
    if height := _joined_rows(top, bottom):
        return top.detach().as_strided((height, top.shape[1]), (top.shape[1], 1))
    return _copied(top, bottom)


def _is_recorded(*parts: Tensor) -> bool:
    records = torch.is_grad_enabled()
    for part in parts:
        if type(part) is not Parameter or (records and part.requires_grad):
            return True
    return is_watched()


def stacked(top: Tensor, bottom: Tensor) -> Tensor:
    """Return the padded matrix, in a way that autograd and tracers can follow."""
    return _copied(top, bottom) if _is_recorded(top, bottom) else viewed(top, bottom)


class Views:
    """A layer's two matrices, kept from call to call: making the views takes longer than a small product."""

    def __init__(self) -> None:
        # The views keep their memory alive, so parameters at the same addresses are still parts of them.
        self._latest: tuple[tuple[int, ...], tuple[Tensor, Tensor]] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Views, ()

    def of(self, s1: Tensor, u2: Tensor, u1: Tensor, s2: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights of the two products, laid out as ``linear`` takes them."""
        if not _is_recorded(s1, u2, u1, s2):
            addresses, latest = (s1.data_ptr(), u2.data_ptr(), u1.data_ptr(), s2.data_ptr()), self._latest
            if latest is not None and latest[0] == addresses:
                return latest[1]
            self._latest = None
            if addresses[0] and are_joined(s1, u2) and are_joined(u1, s2):
                self._latest = latest = addresses, (viewed(s1, u2), viewed(u1, s2).T)
                return latest[1]
        return stacked(s1, u2), stacked(u1, s2).T


def standing_alone(part: Tensor) -> Tensor:
    """Return an alias of ``part`` whose storage holds nothing else, as safetensors wants in a state dict."""
    if part.is_meta or not part.numel():
        return torch.empty_like(part)
    start = int(part.storage_offset()) * part.itemsize
    storage = part.untyped_storage()[start : start + part.nbytes]
    return part.new_empty(0).set_(storage, 0, part.shape, part.stride())
