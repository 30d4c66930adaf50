"""The ``weight`` of a layer that stores none, for parents that read it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from .._runtime.torch_compat import make_wrapper_subclass, tree_leaves, tree_map_only, without_torch_function

_ATTRIBUTES = (
    "shape dtype device ndim layout itemsize requires_grad is_cpu is_cuda is_meta is_nested is_sparse"
)
_METHODS = "size dim numel element_size is_floating_point is_complex __len__"
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
)
_WRITERS = frozenset(("__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"))


class LazyWeight(Tensor):
    """A read-only matrix that is computed whenever its values are used.

    Many models read ``weight.dtype`` at every call, and that must not cost a product.
    """

    _compute: Callable[[], Tensor]
    _is_hf_initialized = True  # or Transformers would try to draw it again

    @staticmethod
    def __new__(
        cls: type[Self],
        compute: Callable[[], Tensor],
        shape: Sequence[int],
        like: Tensor,
        requires_grad: bool,
    ) -> Self:
        weight = make_wrapper_subclass(
            cls, shape, dtype=like.dtype, device=like.device, requires_grad=requires_grad
        )
        weight._compute = compute
        return weight

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with without_torch_function():
                return func(*args, **kwargs)
        if func in (Tensor.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
            weight = args[0]  # The result stays read-only, or ``weight.data.zero_()`` would seem to work.
            return cls(lambda: weight._compute().detach(), weight.shape, weight, False)
        name = getattr(func, "__name__", "")
        in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        written = (args[:1] or kwargs.get("tensor")) if in_place else kwargs.get("out")
        if any(isinstance(target, cls) for target in tree_leaves(written)):
            raise RuntimeError(
                "This layer's weight is computed from its parameters, and cannot be changed. "
                "Change those, fit a new layer with from_linear, or call dequantize_model first."
            )
        args, kwargs = tree_map_only(cls, lambda weight: weight._compute(), (args, kwargs))
        return func(*args, **kwargs or {})

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._compute().detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._compute().detach().__reduce_ex__(protocol)
