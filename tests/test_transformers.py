import copy
import math
import pickle

import pytest
import torch
import transformers

from unmat.integrations.transformers import use_matcher

SIZES = {
    **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 3, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    **{"num_queries": 12, "num_labels": 5, "auxiliary_loss": True, "init_std": 0.3},
    **{"class_cost": 3, "bbox_cost": 2, "giou_cost": 4},
}


def build(family):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32, 32], depths=[1, 1], out_indices=[2]
    )
    config = getattr(transformers, f"{family}Config")(backbone_config=backbone, **SIZES)
    return getattr(transformers, f"{family}ForObjectDetection")(config).eval()


def targets(counts, device="cpu"):
    return [
        {
            "class_labels": torch.randint(5, (n,), device=device),
            "boxes": torch.rand(n, 4, device=device) / 2 + 0.2,
        }
        for n in counts
    ]


@pytest.mark.parametrize("counts", [(3, 0, 12, 17), (0, 0, 0, 0)])
@pytest.mark.parametrize("family", ["Detr", "DeformableDetr", "ConditionalDetr"])
def test_loss_and_gradients_equal_the_stock_matchers(device, family, counts):
    stock = build(family).to(device)
    ours = use_matcher(copy.deepcopy(stock))
    images, labels = torch.randn(4, 3, 64, 64, device=device), targets(counts, device)
    expected, got = stock(images, labels=labels), ours(images, labels=labels)
    torch.testing.assert_close(got.loss_dict, expected.loss_dict)
    expected.loss.backward()
    got.loss.backward()
    gradients = [
        [p.grad for name, p in model.named_parameters() if "class" in name] for model in (ours, stock)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["YolosForObjectDetection", "TableTransformerForObjectDetection", "DabDetrForObjectDetection"]
)
def test_the_other_documented_detectors_get_their_stock_loss(name):
    model = build("Detr")
    model.config.focal_alpha = 0.25
    with torch.device("meta"):
        kind = getattr(transformers, name)
        options = {} if "Yolos" in name else {"backbone_config": model.config.backbone_config}
        model.loss_type = kind(kind.config_class(**options)).loss_type
    inputs = (torch.randn(2, 12, 5 if "Dab" in name else 6), torch.rand(2, 12, 4), targets((7, 3)))
    expected = _loss(model, *inputs)
    torch.testing.assert_close(_loss(use_matcher(model), *inputs), expected)


@pytest.mark.parametrize(
    ("loss_type", "classes"), [("ForSegmentation", 6), ("ConditionalDetrForSegmentation", 5)]
)
def test_segmentation_losses_equal_the_stock_ones(device, loss_type, classes):
    model = build("Detr")
    model.loss_type, model.config.focal_alpha, model.config.auxiliary_loss = loss_type, 0.25, False
    with device:
        labels = [t | {"masks": torch.rand(len(t["boxes"]), 8, 8).round()} for t in targets((7, 3), device)]
        inputs = (torch.randn(2, 12, classes), labels, device, torch.rand(2, 12, 4), torch.randn(2, 12, 4, 4))
    expected = model.loss_function(*inputs, model.config)[1]
    torch.testing.assert_close(use_matcher(model).loss_function(*inputs, model.config)[1], expected)


def _loss(model, logits, boxes, labels):
    model.config.auxiliary_loss = False
    return model.loss_function(logits, labels, logits.device, boxes, model.config)[1]


@pytest.mark.parametrize(("family", "classes"), [("Detr", 6), ("DeformableDetr", 5)])
@pytest.mark.parametrize("queries", [100, 900])
def test_full_size_batches_get_the_stock_loss_without_scipy(device, monkeypatch, family, classes, queries):
    model, labels = build(family), targets((40, 1, 0, 93), device)
    logits, boxes = torch.randn(4, queries, classes, device=device), torch.rand(4, queries, 4, device=device)
    expected = _loss(model, logits, boxes, labels)
    monkeypatch.setattr(f"{model.loss_function.__module__}.linear_sum_assignment", None)
    torch.testing.assert_close(_loss(use_matcher(model), logits, boxes, labels), expected)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("family", "classes"), [("Detr", 6), ("DeformableDetr", 5)])
def test_broken_predictions_are_matched_last(device, family, classes, value):
    model, labels = build(family), targets((5, 8), device)
    logits, boxes = torch.randn(2, 12, classes, device=device), torch.rand(2, 12, 4, device=device)
    expected = _loss(model, logits[:, 4:], boxes[:, 4:], labels)
    boxes[:, :2], logits[:, 2:4] = value, math.nan
    got = _loss(use_matcher(model), logits, boxes, labels)
    for name in ("loss_bbox", "loss_giou"):
        torch.testing.assert_close(got[name], expected[name])
    assert _loss(model, logits * math.nan, boxes.nan_to_num(0.5, 0.5, 0.5), labels)["loss_ce"].isnan()


@pytest.mark.cuda
def test_matching_never_waits_for_the_gpu():
    from unmat.integrations._detection import _FocalMatcher

    outputs = {
        "logits": torch.randn(3, 300, 5, device="cuda"),
        "pred_boxes": torch.rand(3, 300, 4, device="cuda"),
    }
    labels = targets((4, 0, 20), "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        pairs = _FocalMatcher(1, 5, 2)(outputs, labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [sorted(chosen.tolist()) for _, chosen in pairs] == [list(range(n)) for n in (4, 0, 20)]


def test_only_the_given_model_changes_and_it_still_pickles():
    changed, other = build("Detr"), build("Detr")
    stock = other.loss_function
    use_matcher(use_matcher(torch.nn.Sequential(changed)))
    assert other.loss_function is stock
    assert changed.loss_function is not stock
    assert pickle.loads(pickle.dumps(changed.loss_function)).stock is stock


def test_other_losses_are_refused_by_name():
    model = build("Detr")
    model.loss_type = "RTDetrForObjectDetection"
    with pytest.raises(
        ValueError, match="does not support the loss of DetrForObjectDetection, RTDetrForObjectDetectionLoss"
    ):
        use_matcher(model)
    with pytest.raises(ValueError, match="does not support the loss of DetrModel"):
        use_matcher(model.model)
    with pytest.raises(TypeError, match="must be a Transformers model"):
        use_matcher(torch.nn.Linear(1, 1))
