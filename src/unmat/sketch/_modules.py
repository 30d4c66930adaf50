"""The four sketches, as modules."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from .._core.checks import Device, check_float_dtype, check_floats, checked_count, checked_seed
from .._core.rng import signed
from .._runtime import Backend, check_backend
from . import _layout, reference
from ._layout import MAX_INPUT_DIM, MAX_SKETCH_DIM, NAMES, SEED_AT, VERSION, Layout
from ._ops import multiply


class _Sketch(nn.Module):
    """A random matrix S [sketch_dim, input_dim] with E‖Sx‖² = ‖x‖², made from its seed as it is used."""

    _KIND: ClassVar[int]
    recipe: Tensor
    _typed: Tensor

    def __init__(
        self,
        input_dim: int,
        sketch_dim: int,
        *,
        seed: int = 0,
        dtype: torch.dtype | None = None,
        device: Device = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__()
        self._input_dim = checked_count("input_dim", input_dim, "an integer from 1 to 2^48", 1, MAX_INPUT_DIM)
        self._sketch_dim = checked_count(
            "sketch_dim", sketch_dim, "an integer from 1 to 2^30", 1, MAX_SKETCH_DIM
        )
        self._first_seed = signed(checked_seed(seed))
        if dtype is not None:
            check_float_dtype("dtype", dtype)
        check_backend(backend)
        self._backend = backend
        # The products read the seed from this buffer, so a compiled or captured call follows a reload.
        self.register_buffer("recipe", self._first_recipe(device))
        self.register_buffer("_typed", torch.empty(0, dtype=dtype, device=device), persistent=False)

    @property
    def input_dim(self) -> int:
        """The length of the vectors that it takes."""
        return self._input_dim

    @property
    def sketch_dim(self) -> int:
        """The length of their sketches."""
        return self._sketch_dim

    @property
    def seed(self) -> int:
        """The seed, as a signed integer of 64 bits. On a GPU, reading it is a host sync."""
        return self._first_seed if self.recipe.is_meta else int(self.recipe[SEED_AT])

    def forward(self, x: Tensor, *, offset: int | None = None, backend: Backend | None = None) -> Tensor:
        """Return the sketches [..., sketch_dim] of ``x`` [..., input_dim], in the type of ``x``.

        With ``offset``, ``x`` holds only the coordinates from there on, and as many as it likes. The
        results for the parts of a vector sum to its sketch.
        """
        recipe, width = self._recipe_for("x", x), x.shape[-1]
        if offset is None:
            if width != self._input_dim:
                raise ValueError(
                    f"x must be [..., {self._input_dim}]; got shape {tuple(x.shape)}. "
                    "To sketch part of a vector, pass offset."
                )
            return self._multiply(x, recipe, 0, width, False, backend)
        if not isinstance(offset, (int, torch.SymInt)) or isinstance(offset, bool):
            offset = checked_count("offset", offset, "an integer from 0 to input_dim", 0, self._input_dim)
        if not 0 <= offset <= self._input_dim - width:
            raise ValueError(
                f"x must lie within the {self._input_dim} coordinates; got {width} from offset {offset}."
            )
        return self._multiply(x, recipe, offset, width, False, backend)

    def transpose(self, y: Tensor, *, backend: Backend | None = None) -> Tensor:
        """Return Sᵀy [..., input_dim] for ``y`` [..., sketch_dim]."""
        recipe = self._recipe_for("y", y)
        if y.shape[-1] != self._sketch_dim:
            raise ValueError(f"y must be [..., {self._sketch_dim}]; got shape {tuple(y.shape)}.")
        return self._multiply(y, recipe, 0, self._input_dim, True, backend)

    def matrix(self) -> Tensor:
        """Build S [sketch_dim, input_dim] in the module's ``dtype``, for inspection."""
        layout = Layout(self._KIND, self._input_dim, self._sketch_dim)
        return reference.matrix(self.recipe[SEED_AT], layout, self._typed.dtype)

    def extra_repr(self) -> str:
        return f"input_dim={self._input_dim}, sketch_dim={self._sketch_dim}, seed={self.seed}"

    def _recipe_for(self, name: str, vectors: Tensor) -> Tensor:
        """Return the recipe, for vectors that suit it."""
        check_floats(name, vectors)
        if not vectors.dim():
            raise ValueError(f"{name} must hold vectors along its last dimension; got a scalar.")
        if vectors.device != (recipe := self.recipe).device:
            raise ValueError(
                f"{name} must be on the sketch's device, {recipe.device}; got {vectors.device}. "
                "Move either with .to()."
            )
        return recipe

    def _multiply(
        self, x: Tensor, recipe: Tensor, offset: int, width: int, lifts: bool, backend: Backend | None
    ) -> Tensor:
        check_backend(backend)
        kind, backend = self._KIND, backend or self._backend
        return multiply(x, recipe, kind, self._input_dim, self._sketch_dim, offset, width, lifts, backend)

    def _first_recipe(self, device: Device) -> Tensor:
        words = [VERSION, self._KIND, self._input_dim, self._sketch_dim, self._first_seed]
        with torch.inference_mode(False):
            return torch.tensor(words, dtype=torch.int64, device=device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Only ever move the recipe: ``type`` would round it, and ``to_empty`` would leave junk."""
        recipe = self.recipe
        super()._apply(fn, recurse)
        device = self.recipe.device
        if device.type == "meta" and not recipe.is_meta:
            self._first_seed = int(recipe[SEED_AT])
        self.recipe = self._first_recipe(device) if recipe.is_meta else recipe.to(device)
        return self

    def _misfit(self, recipe: object) -> str | None:
        """Say why a stored recipe cannot be this sketch's."""
        if not isinstance(recipe, Tensor) or recipe.dtype != torch.int64 or recipe.dim() != 1:
            return "it is not a vector of int64. Do not cast it with the weights"
        if recipe.is_meta:
            return None
        words = recipe.tolist()
        if words and words[0] > VERSION:
            return f"it has format version {words[0]}, and this release reads up to {VERSION}. Upgrade unmat"
        if len(words) != SEED_AT + 1 or words[0] < 1 or not 0 <= words[1] < len(NAMES):
            return "it is damaged"
        if words[1:SEED_AT] != [self._KIND, self._input_dim, self._sketch_dim]:
            own = f"{NAMES[self._KIND]}({self._input_dim}, {self._sketch_dim})"
            return f"it is of a {NAMES[words[1]]}({words[2]}, {words[3]}), and this is a {own}"
        return None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
        key = f"{prefix}recipe"
        if key in state_dict and (misfit := self._misfit(state_dict[key])):
            reports[-1].append(f"Cannot load {key}: {misfit}.")
        else:
            super()._load_from_state_dict(state_dict, prefix, *reports)


class GaussianSketch(_Sketch):
    """A projection by independent normal entries of variance 1 / ``sketch_dim``, never stored.

    The entries take 2¹⁶ equally likely values, the largest 4.3 deviations out.

    >>> sketch = GaussianSketch(100_000, 256, seed=1)
    >>> sketch(torch.ones(8, 100_000)).shape
    torch.Size([8, 256])
    """

    _KIND = _layout.GAUSSIAN


class RademacherSketch(_Sketch):
    """A projection by independent entries ±1 / √``sketch_dim``, never stored.

    It is as accurate as ``GaussianSketch``, and its entries are cheaper to make.
    """

    _KIND = _layout.RADEMACHER


class SRHTSketch(_Sketch):
    """The subsampled randomised Hadamard transform: random signs, the transform, then a stratified sample.

    The input may have any length. A vector takes about ``input_dim`` × log ``sketch_dim`` additions.
    """

    _KIND = _layout.SRHT


class SparseSignSketch(_Sketch):
    """A projection with 8 entries ±1 / √8 in each column, or ``sketch_dim`` of them if that is fewer.

    A vector takes 8 × ``input_dim`` additions, however long the sketch is.
    """

    _KIND = _layout.SPARSE_SIGN
