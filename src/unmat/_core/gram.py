"""The Gram matrix XᵀX of sample inputs."""

from torch import Tensor

from .checks import check_floats

_CHUNK_VALUES = 2**24


def in_float64(values: Tensor) -> Tensor:
    """Convert, on the CPU if the tensor's own device may lack the type."""
    return (values if values.is_cuda else values.cpu()).detach().double()


def add_gram(gram: Tensor | None, rows: Tensor) -> Tensor | None:
    """Add XᵀX to a sum, which is None until it has a row.

    It is float64 because a few channels of a transformer are thousands of times the size of the rest.
    """
    for chunk in rows.split(max(1, _CHUNK_VALUES // rows.shape[1])) if len(rows) else ():
        wide = in_float64(chunk)
        gram = wide.T @ wide if gram is None else gram.addmm_(wide.T, wide)
    return gram


def gram_of(calibration: Tensor, features: int) -> Tensor | None:
    """Check a user's inputs [..., features], and return their Gram matrix."""
    check_floats("calibration", calibration)
    if calibration.shape[-1:] != (features,) or not calibration.numel():
        raise ValueError(
            f"calibration must be inputs [T, {features}] with T ≥ 1; got shape {tuple(calibration.shape)}."
        )
    return add_gram(None, calibration.reshape(-1, features))
