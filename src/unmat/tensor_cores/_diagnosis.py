"""``diagnose``."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._runtime import rounds_float32_products
from ._alignment import multiple_for, rounded_up

Effect = Literal["blocks", "slows"]
_Issue = tuple[Effect, str, str]  # with the problem and its fix

_CUDA = torch.device("cuda")
_FIRST_CAPABILITY = {
    torch.float16: 70,
    torch.int8: 75,
    torch.bfloat16: 80,
    torch.float32: 80,
    torch.float8_e4m3fn: 89,
    torch.float8_e5m2: 89,
}
_FLOAT64_CAPABILITIES = (80, 90, 100)  # Only the data-centre cards multiply it on Tensor Cores.
_TILE_ROWS = 8
_USE_HALF = "Convert it to bfloat16 or float16"
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


@dataclass(frozen=True)
class Finding:
    """One thing that "blocks" or "slows" Tensor Core use. ``where`` names the layers that have it."""

    effect: Effect
    problem: str
    fix: str
    where: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The findings, those that block first, for ``examined`` matrices or layers. It prints as a list."""

    findings: tuple[Finding, ...]
    examined: int

    @property
    def usable(self) -> bool:
        """Whether there is something to multiply, and nothing blocks it."""
        return self.examined > 0 and all(finding.effect != "blocks" for finding in self.findings)

    def __repr__(self) -> str:
        if not self.examined:
            return "It holds no weight matrix. To see what its calls run, use profile."
        lines = []
        for finding in self.findings:
            more = f" and {len(finding.where) - 1} more" if len(finding.where) > 1 else ""
            lines.append(f"{finding.effect}: {finding.where[0]}{more}: {finding.problem} {finding.fix}")
        return "\n".join(lines) or "Nothing blocks or slows Tensor Core use."


def _working_dtype(tensor: Tensor) -> torch.dtype:
    is_castable = tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)
    is_cast = is_castable and torch.is_autocast_enabled("cuda")
    return torch.get_autocast_dtype("cuda") if is_cast else tensor.dtype


def _convolves_in_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    return cudnn.conv.fp32_precision == "tf32"


def _hardware_issues(tensor: Tensor, is_convolved: bool = False) -> Iterator[_Issue]:
    dtype, capability = _working_dtype(tensor), None
    dtype = dtype.to_real() if dtype.is_complex else dtype
    name = str(dtype).removeprefix("torch.")
    if tensor.is_cuda and not torch.version.hip:
        major, minor = torch.cuda.get_device_capability(tensor.device)
        capability = 10 * major + minor
    else:
        yield "blocks", f"It is on {tensor.device}, and Tensor Cores are in NVIDIA GPUs.", "Move it to one."
    if dtype == torch.float64:
        if capability not in (None, *_FLOAT64_CAPABILITIES):
            yield "blocks", f"An sm_{capability} card has no Tensor Cores for float64.", f"{_USE_HALF}."
        else:
            yield "slows", "It is float64, which Tensor Cores multiply slowly if at all.", f"{_USE_HALF}."
    elif dtype not in _FIRST_CAPABILITY:
        yield "blocks", f"It is {name}, which Tensor Cores do not multiply.", f"{_USE_HALF}."
    elif capability is not None and capability < (first := _FIRST_CAPABILITY[dtype]):
        fix = "Use float16." if capability >= _FIRST_CAPABILITY[torch.float16] else "Use a newer card."
        yield "blocks", f"{name} needs sm_{first} or later, and this card is sm_{capability}.", fix
    elif dtype == torch.float32:
        if _convolves_in_tf32() if is_convolved else rounds_float32_products(_CUDA):
            yield (
                "slows",
                "It runs as TF32, at half of half precision's rate.",
                f"{_USE_HALF}, or use autocast.",
            )
        else:
            switch = "cudnn.conv" if is_convolved else "cuda.matmul"
            fix = f"{_USE_HALF}, use autocast, or set torch.backends.{switch}.fp32_precision = 'tf32'."
            yield "blocks", "It is float32, and TF32 is off.", fix


def _size_issues(dtype: torch.dtype, **sizes: int) -> Iterator[_Issue]:
    for name, size in sizes.items():
        if size % multiple_for(dtype):
            problem = (
                f"Its {size} {name.replace('_', ' ')} are not a multiple of {multiple_for(dtype)} (16 bytes)."
            )
            yield "slows", problem, f"Pad them to {rounded_up(size, dtype)}."


def _layout_issues(tensor: Tensor) -> Iterator[_Issue]:
    """Only the dimension that is adjacent in memory has to be aligned: any number of rows will do."""
    dtype = _working_dtype(tensor)
    if tensor.dim() < 2 or min(tensor.shape[-2:]) < _TILE_ROWS:
        problem = f"It has under {_TILE_ROWS} rows or columns, so memory sets a product's speed."
        yield "slows", problem, "Multiply more vectors at once."
    if tensor.dim() < 2:
        return
    inner = -2 if tensor.stride(-1) != 1 and tensor.stride(-2) == 1 else -1
    misfits = list(_size_issues(dtype, **{"columns" if inner == -1 else "rows": tensor.shape[inner]}))
    yield from misfits
    steps = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and step != 1]
    if tensor.stride(inner) != 1:
        yield "slows", "Its values are not adjacent, so each product copies it.", "Call .contiguous() once."
    elif not misfits and any(step % multiple_for(dtype) for step in (*steps, int(tensor.storage_offset()))):
        yield "slows", "Its rows do not start on multiples of 16 bytes.", "Call .clone() once."


def _tensor_issues(tensor: Tensor) -> Iterator[_Issue]:
    yield from _hardware_issues(tensor)
    if tensor.layout != torch.strided:
        yield "blocks", "It is sparse.", "Call .to_dense()."
    elif not tensor.is_nested:
        yield from _layout_issues(tensor)


def _layer_issues(layer: nn.Module, weights: list[Tensor]) -> Iterator[_Issue]:
    dtype = _working_dtype(weights[0])
    yield from _hardware_issues(weights[0], isinstance(layer, _CONVOLUTIONS))
    if isinstance(layer, _CONVOLUTIONS):
        inputs, outputs = layer.in_channels // layer.groups, layer.out_channels // layer.groups
        each = "_in_a_group" if layer.groups > 1 else ""
        yield from _size_issues(dtype, **{f"input_channels{each}": inputs, f"output_channels{each}": outputs})
        if weights[0].dim() == 4 and not weights[0].is_contiguous(memory_format=torch.channels_last):
            fix = "Call .to(memory_format=torch.channels_last)."
            yield "slows", "Its channels come first, so cuDNN transposes at each call.", fix
        return
    features: Any = getattr(layer, "in_features", None), getattr(layer, "out_features", None)
    if all(isinstance(count, int) for count in features):
        yield from _size_issues(dtype, input_features=features[0], output_features=features[1])
        return
    for weight in weights:  # One of a weight's sizes is adjacent in the input, and the other in the output.
        yield from _size_issues(dtype, rows=weight.shape[-2], columns=weight.shape[-1])


def _layers(model: nn.Module) -> Iterator[tuple[str, Iterator[_Issue]]]:
    for name, layer in model.named_modules():
        weights: list[Tensor] = [
            weight
            for weight in layer.parameters(recurse=False)
            if not nn.parameter.is_lazy(weight) and weight.dim() > 1
        ]
        if weights and not isinstance(layer, (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)):
            yield name or type(layer).__name__, _layer_issues(layer, weights)


def diagnose(obj: Tensor | nn.Module) -> Diagnosis:
    """Say what blocks or slows Tensor Core use in products with a tensor, or in a module's layers.

    It reads types, devices, sizes and strides under the autocast and TF32 settings now in force, and runs
    nothing. ``profile`` shows what really ran.

    >>> for finding in diagnose(torch.ones(128, 1001, dtype=torch.float16)).findings:
    ...     print(finding.effect, finding.fix)
    blocks Move it to one.
    slows Pad them to 1008.
    """
    if not isinstance(obj, (Tensor, nn.Module)):
        raise TypeError(f"obj must be a tensor or a torch.nn.Module; got {type(obj).__name__}.")
    examined = [("the tensor", _tensor_issues(obj))] if isinstance(obj, Tensor) else list(_layers(obj))
    places: dict[_Issue, list[str]] = {}
    for name, issues in examined:
        for issue in dict.fromkeys(issues):
            places.setdefault(issue, []).append(name)
    findings = [Finding(*issue, tuple(names)) for issue, names in places.items()]
    return Diagnosis(tuple(sorted(findings, key=lambda finding: finding.effect != "blocks")), len(examined))
