import copy
import math
import pickle
import sys

import pytest
import torch
import transformers

from unmat.integrations import _matchers, _ragged_matching
from unmat.integrations.transformers import use_matcher

from .detectors import NAMES, batch, build, loss_of, targets

DETR, DEFORMABLE = "DetrForObjectDetection", "DeformableDetrForObjectDetection"
DOCUMENTED = (
    *(
        "Detr",
        "ConditionalDetr",
        "DabDetr",
        "DeformableDetr",
        "TableTransformer",
        "Yolos",
        "RTDetr",
        "RTDetrV2",
    ),
    *("DFine", "Deimv2", "LwDetr", "RfDetr", "GroundingDino", "MMGroundingDino"),
    *("MaskFormer", "Mask2Former", "OneFormer", "Eomt", "EomtDinov3", "Videomt"),
)


def step(model, inputs):
    """Return the loss, the gradients, and the next random number."""
    torch.manual_seed(1)
    loss = loss_of(model, **inputs)
    gradients = torch.autograd.grad(
        loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True
    )
    return (
        loss,
        torch.cat([part.flatten() for part in gradients if part is not None]),
        torch.rand(1, device=loss.device),
    )


def assert_stock_step(stock, ours, counts, monkeypatch):
    inputs = batch(stock, counts)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # which magnifies the noise of atomic sums
    expected = step(stock, inputs)
    with monkeypatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("transformers.") and "linear_sum_assignment" in vars(module):
                patch.setattr(module, "linear_sum_assignment", None)
        loss, gradients, draw = step(ours, inputs)
    torch.testing.assert_close((loss, draw), expected[::2], equal_nan=not sum(counts))
    if loss.isfinite():
        assert (gradients - expected[1]).norm() <= 1e-3 * expected[1].norm()


@pytest.mark.parametrize("name", NAMES)
def test_every_class_with_a_matcher_gets_its_stock_step_or_is_refused(device, monkeypatch, name):
    stock = build(name).to(device).train()
    try:
        ours = use_matcher(copy.deepcopy(stock))
    except ValueError as error:
        if name.rsplit("For", 1)[0] in DOCUMENTED:
            raise
        pytest.xfail(str(error))
    for counts in ((3, 0, 9, 17), (0, 0)):
        assert_stock_step(stock, ours, counts, monkeypatch)


def test_the_search_finds_every_documented_family():
    assert {name.rsplit("For", 1)[0] for name in NAMES} >= {
        family for family in DOCUMENTED if hasattr(transformers, f"{family}Config")
    }


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RTDetrForObjectDetection", {"use_focal_loss": False}),
        ("RTDetrForObjectDetection", {"auxiliary_loss": False}),
        ("LwDetrForObjectDetection", {"group_detr": 1}),
        (DEFORMABLE, {"two_stage": True, "with_box_refine": True, "two_stage_num_proposals": 12}),
    ],
    ids=str,
)
def test_other_configurations_get_their_stock_step(device, monkeypatch, name, options):
    stock = build(name, **options).to(device).train()
    assert_stock_step(stock, use_matcher(copy.deepcopy(stock)), (4, 6), monkeypatch)


@pytest.mark.parametrize(
    ("name", "solves"),
    [
        *((f"{family}ForObjectDetection", 1) for family in ("Detr", "RTDetr", "DFine", "LwDetr")),
        ("MaskFormerForInstanceSegmentation", 1),
        ("Mask2FormerForUniversalSegmentation", 3),
    ],
)
def test_layers_are_solved_together_unless_points_are_drawn(monkeypatch, name, solves):
    # Older releases leave the denoising queries in the last layer, which then has a size of its own.
    options = {"num_denoising": 0} if name.startswith(("RTDetr", "DFine")) else {}
    model, calls, solve = use_matcher(build(name, **options).train()), [], _ragged_matching.solve
    monkeypatch.setattr(
        _ragged_matching, "solve", lambda cost, **options: calls.append(len(cost)) or solve(cost, **options)
    )
    loss_of(model, **batch(model, (2, 5)))
    assert len(calls) == solves
    assert sum(calls) >= 3


@pytest.mark.parametrize("name", [DETR, "Mask2FormerForUniversalSegmentation"])
def test_autocast_leaves_the_costs_in_float32(device, monkeypatch, name):
    model, dtypes, solve = use_matcher(build(name).to(device)), set(), _ragged_matching.solve
    monkeypatch.setattr(
        _ragged_matching, "solve", lambda cost, **options: dtypes.add(cost.dtype) or solve(cost, **options)
    )
    with torch.autocast(device.type, torch.bfloat16):
        assert loss_of(model, **batch(model, (2, 5))).isfinite()
    assert dtypes == {torch.float32}


def _loss(model, logits, boxes, labels):
    model.config.auxiliary_loss = False
    return model.loss_function(logits, labels, logits.device, boxes, model.config)[1]


@pytest.mark.parametrize(("family", "classes"), [(DETR, 6), (DEFORMABLE, 5)])
@pytest.mark.parametrize("queries", [100, 900])
def test_full_size_batches_get_the_stock_loss_without_scipy(device, monkeypatch, family, classes, queries):
    model, labels = build(family), targets((40, 1, 0, 93), device)
    logits, boxes = torch.randn(4, queries, classes, device=device), torch.rand(4, queries, 4, device=device)
    expected = _loss(model, logits, boxes, labels)
    monkeypatch.setattr(f"{model.loss_function.__module__}.linear_sum_assignment", None)
    torch.testing.assert_close(_loss(use_matcher(model), logits, boxes, labels), expected)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("family", "classes"), [(DETR, 6), (DEFORMABLE, 5)])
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
@pytest.mark.parametrize("name", NAMES)
def test_matching_never_waits_for_the_gpu(monkeypatch, name):
    model, match, calls = use_matcher(build(name).cuda().train()), _matchers.Matcher.match, []

    def without_waiting(matcher, *arguments):
        torch.cuda.set_sync_debug_mode("default" if matcher.on_host else "error")
        try:
            calls.append(matcher)
            return match(matcher, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(_matchers.Matcher, "match", without_waiting)
    loss_of(model, **batch(model, (4, 0, 20)))
    assert calls


def test_only_the_given_model_changes_and_it_still_pickles():
    changed, other = build(DETR), build(DETR)
    stock = other.loss_function
    use_matcher(use_matcher(torch.nn.Sequential(changed)))
    assert other.loss_function is stock
    assert changed.loss_function is not stock
    assert pickle.loads(pickle.dumps(changed.loss_function)).stock is stock


def test_masks_may_differ_in_size_and_no_step_is_remembered(device):
    stock = build("Mask2FormerForUniversalSegmentation").to(device)
    ours, inputs = use_matcher(copy.deepcopy(stock)), batch(stock, (4, 0, 6))
    for side in (64, 40):
        inputs["mask_labels"][2] = inputs["mask_labels"][2][:, :side].flip(0)
        torch.testing.assert_close(step(ours, inputs)[0], step(stock, inputs)[0])
        assert ours.criterion.matcher.targets is None


def test_a_segmenter_keeps_its_state_dict_and_still_pickles(monkeypatch):
    stock = build("MaskFormerForInstanceSegmentation")
    ours = use_matcher(use_matcher(copy.deepcopy(stock)))
    assert list(ours.state_dict()) == list(stock.state_dict())
    ours.criterion = pickle.loads(pickle.dumps(ours.criterion))
    assert_stock_step(stock, ours, (4, 6), monkeypatch)


@pytest.mark.parametrize("family", ["OwlViT", "Owlv2", "OmDetTurbo"])
def test_a_detector_that_computes_no_loss_is_refused(family):
    kind = getattr(transformers, f"{family}ForObjectDetection")
    options = {"backbone_config": transformers.SwinConfig(out_indices=[2, 3, 4])} if "OmDet" in family else {}
    with torch.device("meta"), pytest.raises(ValueError, match=f"{kind.__name__}: it computes none"):
        use_matcher(kind(kind.config_class(**options)))


def test_other_losses_are_refused_by_name():
    model = build(DETR)
    model.loss_type = "ForCausalLM"
    with pytest.raises(
        ValueError, match="does not support the loss of DetrForObjectDetection, ForCausalLMLoss"
    ):
        use_matcher(model)
    with pytest.raises(ValueError, match="does not support the loss of DetrModel"):
        use_matcher(model.model)
    segmenter = build("EomtForUniversalSegmentation")
    segmenter.criterion.matcher = torch.nn.Identity()
    with pytest.raises(ValueError, match="whose matcher is Identity"):
        use_matcher(segmenter)
    with pytest.raises(TypeError, match="must be a Transformers model"):
        use_matcher(torch.nn.Linear(1, 1))
