"""``randomized_svd``."""

import torch
from torch import Tensor

from .._core.checks import check_floats, check_matrices, checked_count, checked_seed
from .._core.rng import signed
from .._runtime import Backend, check_backend, choose_implementation, product_dtype, without_autocast
from . import reference
from ._layout import GAUSSIAN, Layout

_MAX_COUNT = 2**30


def _orthonormal(columns: Tensor) -> Tensor:
    return torch.linalg.qr(columns).Q


def _krylov_basis(a: Tensor, width: int, iterations: int, seed: int) -> Tensor:
    """Return orthonormal columns that span AΩ, (AAᵀ)AΩ, and so on (Musco and Musco 2015).

    Keeping the last block alone, as power iteration does, costs half as much, but where the spectrum
    has a step its error in the spectral norm can be nearly twice the best.
    """
    key = torch.full((), signed(seed), dtype=torch.int64, device=a.device)
    probes = reference.matrix(key, Layout(GAUSSIAN, a.shape[-1], width), a.dtype)
    blocks = [_orthonormal(a @ probes.T)]
    for _ in range(iterations):
        blocks.append(_orthonormal(a @ _orthonormal(a.mT @ blocks[-1])))
    return _orthonormal(torch.cat(blocks, -1)) if iterations else blocks[0]


def _of_tall(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # cuSOLVER's default, Jacobi, stops early enough to lose digits of the vectors' orthogonality.
    return torch.linalg.svd(a, full_matrices=False, driver="gesvd" if a.is_cuda else None)


def randomized_svd(
    a: Tensor,
    rank: int,
    *,
    oversample: int = 10,
    iterations: int = 2,
    seed: int = 0,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``U`` [..., M, rank], ``S`` [..., rank] and ``Vh`` [..., rank, N] with U diag(S) Vh near ``a``.

    ``S`` descends. The search uses ``iterations`` + 1 blocks of ``rank`` + ``oversample`` directions, and
    where those would fill the matrix, the result is the exact truncation. It is float64 for float64 input
    and otherwise float32, also under autocast, and it is differentiable. The call syncs with the host.

    >>> U, S, Vh = randomized_svd(torch.ones(400, 100), 1)
    >>> S.round()
    tensor([200.])
    """
    check_matrices("a", a, "[..., M, N]")
    check_floats("a", a)
    shorter = min(a.shape[-2:])
    rank = checked_count("rank", rank, f"an integer from 0 to min(M, N) = {shorter}", 0, shorter)
    oversample = checked_count("oversample", oversample, "an integer of at least 0", 0, _MAX_COUNT)
    iterations = checked_count("iterations", iterations, "an integer of at least 0", 0, _MAX_COUNT)
    seed = checked_seed(seed)
    check_backend(backend)
    in_float64 = choose_implementation(backend, a.device) == "reference"
    if a.numel() and not all(bound.isfinite() for bound in a.detach().aminmax()):
        raise ValueError("a must be finite; it holds NaN or an infinity.")

    width, result_dtype = max(rank + oversample, 1), torch.promote_types(a.dtype, torch.float32)
    with without_autocast(a.device):
        a = a.to(torch.float64 if in_float64 else product_dtype(a.dtype, a.device))
        is_wide = a.shape[-2] < a.shape[-1]
        tall = a.mT if is_wide else a
        if (iterations + 1) * width >= shorter:
            left, values, right = _of_tall(tall)
            left, right = left[..., :rank], right[..., :rank, :].mT
        else:
            basis = _krylov_basis(tall, width, iterations, seed)
            right, values, mixing = _of_tall(tall.mT @ basis)
            left, right = basis @ mixing[..., :rank, :].mT, right[..., :rank]
    u, v = (right, left) if is_wide else (left, right)
    u, s, vh = (
        part.to(result_dtype, memory_format=torch.contiguous_format, copy=True)
        for part in (u, values[..., :rank], v.mT)
    )
    return u, s, vh
