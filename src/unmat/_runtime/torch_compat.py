"""All of PyTorch's private API that the package uses. One that a release lacks fails only when called."""

import pkgutil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

MISSING: list[str] = []


def _private(path: str) -> Any:
    def lacking(*_: object, **__: object) -> None:
        raise RuntimeError(f"unmat needs {path}, which PyTorch {torch.__version__} lacks. Upgrade unmat.")

    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        if torch.backends.cuda.is_built() or "_cuda_" not in path:
            MISSING.append(path)
        return lacking


are_transforms_active = _private("torch._C:_are_functorch_transforms_active")
is_jit_tracing = _private("torch._C:_is_tracing")
count_dispatch_modes = _private("torch._C:_len_torch_dispatch_stack")
without_torch_function = _private("torch._C:DisableTorchFunctionSubclass")
dispatch_below_autograd = _private("torch._C:_AutoDispatchBelowAutograd")
KEYS_AFTER_AUTOGRAD = _private("torch._C:_after_autograd_keyset")
SingleLevelFunction = _private("torch.autograd.function:_SingleLevelFunction")
allow_single_level_function = _private("torch._functorch.utils:enable_single_level_autograd_function")
set_forward_ad = _private("torch.autograd.forward_ad:_set_fwd_grad_enabled")
current_raw_stream = _private("torch._C:_cuda_getCurrentRawStream")
current_device = _private("torch._C:_cuda_getDevice")
empty_on_current_gpu = _private("torch._C:_dynamo.guards._empty_strided_cuda")
is_any_autocast_on = _private("torch._C:_is_any_autocast_enabled")
has_primary_context = _private("torch._C:_cuda_hasPrimaryContext")
make_wrapper_subclass = _private("torch:Tensor._make_wrapper_subclass")
assert_async = _private("torch:_assert_async")
flash_attention = _private("torch:ops.aten._scaled_dot_product_flash_attention.default")
cudnn_attention = _private("torch:ops.aten._scaled_dot_product_cudnn_attention.default")
unsafe_view = _private("torch:ops.aten._unsafe_view.default")
coo_from_parts = _private("torch:ops.aten._sparse_coo_tensor_with_dims_and_tensors")
tree_leaves = _private("torch.utils._pytree:tree_leaves")
tree_map = _private("torch.utils._pytree:tree_map")
tree_map_only = _private("torch.utils._pytree:tree_map_only")


def is_forward_ad_on() -> bool:
    """Say whether tensors may carry tangents."""
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    """In PyTorch 2.11, the public function is also true under ``torch.compile``."""
    return torch.compiler._is_exporting_flag


def mark_static_address(tensor: Tensor) -> None:
    """Let a compiled graph keep a tensor's address. This imports the compiler."""
    torch._dynamo.mark_static_address(tensor)


def version_of(tensor: Tensor) -> int:
    """Count its changes in place."""
    return tensor._version


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse tensor's indices and values, coalesced or not."""
    return tensor._indices(), tensor._values()


class Members(NamedTuple):
    """The dictionaries that a module keeps its own parts in, those that are None included."""

    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]


def members_of(module: nn.Module) -> Members:
    """Return them, to be read or changed."""
    return Members(module._parameters, module._buffers, module._modules)


def children_of(module: nn.Module) -> dict[str, Any]:
    """Return that one alone, since a compiled graph checks all that was read for it."""
    return module._modules


def has_hooks(module: nn.Module) -> bool:
    """Say whether it has forward or backward hooks."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)
