"""Two parameters kept as the rows of one matrix, so that a product can read both without a copy.

Zero rows follow them, up to a multiple of ``ROW_MULTIPLE``.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from .._runtime.precision import without_autocast

_CPU = torch.device("cpu")
ROW_MULTIPLE = 8  # 16 bytes of half precision, which Tensor Cores want of a product's inner width


def copied(top: Tensor, bottom: Tensor) -> Tensor:
    """Return the padded matrix, in new memory."""
    padding = -(top.shape[0] + bottom.shape[0]) % ROW_MULTIPLE
    with without_autocast(_CPU):  # There, cat refuses the half type that autocast is not using.
        return torch.cat((top, bottom, top.new_zeros(padding, top.shape[1])))


def _are_plain(top: Tensor, bottom: Tensor) -> bool:
    return type(top) is Parameter and type(bottom) is Parameter


def _joined_rows(top: Tensor, bottom: Tensor) -> int:
    """Return the height of the matrix that holds both, or 0 if they lie apart."""
    if not _are_plain(top, bottom):
        return 0
    rows, columns = top.shape
    height = -(-(rows + bottom.shape[0]) // ROW_MULTIPLE) * ROW_MULTIPLE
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
    return _joined_rows(top, bottom) > 0


def join(top: Tensor, bottom: Tensor) -> None:
    """Move the values of two parameters into one matrix, unless something else manages their memory."""
    if _are_plain(top, bottom) and not are_joined(top, bottom) and not (top.is_cpu and top.is_shared()):
        with torch.inference_mode(top.is_inference()):
            whole = copied(top.detach(), bottom.detach())
            top.data, bottom.data = whole[: len(top)], whole[len(top) : len(top) + len(bottom)]


def stacked(top: Tensor, bottom: Tensor) -> Tensor:
    """Return the padded matrix: a view where they are joined and nothing records the call, else a copy."""
    is_recorded = (
        is_compiling()
        or torch._C._is_tracing()
        or not _are_plain(top, bottom)
        or (torch.is_grad_enabled() and (top.requires_grad or bottom.requires_grad))
    )
    if is_recorded or not (height := _joined_rows(top, bottom)):
        return copied(top, bottom)
    return top.as_strided((height, top.shape[1]), (top.shape[1], 1))


def standing_alone(part: Tensor) -> Tensor:
    """Return an alias of ``part`` whose storage holds nothing else, as safetensors wants in a state dict."""
    if part.is_meta or not part.numel():
        return torch.empty_like(part)
    start = int(part.storage_offset()) * part.itemsize
    storage = part.untyped_storage()[start : start + part.nbytes]
    return part.new_empty(0).set_(storage, 0, part.shape, part.stride())
