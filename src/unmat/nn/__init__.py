"""Layers that replace ``torch.nn.Linear``, and the conversion, saving and loading of whole models."""

from ._dequantize_model import dequantize_model
from ._files import load_model, save_model
from ._quantize_model import quantize_model
from ._quantized import LatticeLinear
from ._report import ConversionReport, LayerReport
from ._sketch_model import sketch_model
from ._sketched import SKLinear

__all__ = [
    "ConversionReport",
    "LatticeLinear",
    "LayerReport",
    "SKLinear",
    "dequantize_model",
    "load_model",
    "quantize_model",
    "save_model",
    "sketch_model",
]
