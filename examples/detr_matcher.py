"""Computes DETR's training loss with the stock matcher and with unmat's, and compares them.

pip install ".[examples]"
python examples/detr_matcher.py
"""

import time

import torch
from transformers import DetrForObjectDetection

from unmat.integrations.transformers import use_matcher

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").to(device).eval()

# Stand-ins for a data loader's batch: images with 0 to 40 labelled boxes each.
torch.manual_seed(0)
counts = (7, 0, 40, 19)
images = torch.randn(len(counts), 3, 320, 320, device=device)
labels = [
    {
        "class_labels": torch.randint(91, (count,), device=device),
        "boxes": torch.rand(count, 4, device=device) * 0.4
        + torch.tensor([0.3, 0.3, 0.05, 0.05], device=device),
    }
    for count in counts
]


def report(name: str) -> None:
    with torch.no_grad():
        outputs = model(images, labels=labels)
        start = time.perf_counter()
        model.loss_function(outputs.logits, labels, device, outputs.pred_boxes, model.config)[0].item()
    print(
        f"{name:14} loss {outputs.loss.item():.6f}, computed in {(time.perf_counter() - start) * 1e3:.1f} ms"
    )


report("stock matcher")
use_matcher(model)
report("unmat matcher")
