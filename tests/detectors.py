"""Tiny models of every class in the installed Transformers that trains with a matcher, and batches."""

import inspect
import re
from pathlib import Path

import torch
import transformers

CLASSES = 5
_HEAD = re.compile(r"^class (\w+For(?:ObjectDetection|(?:Instance|Universal|)Segmentation))\(", re.MULTILINE)


def _found():
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        text = file.read_text("utf-8")
        if "HungarianMatcher" in text or ("self.loss_function" in text and "pred_boxes" in text):
            yield from _HEAD.findall(text)


NAMES = list(_found())
# A config takes those that it knows.
_SIZES = {
    **dict.fromkeys(("d_model", "hidden_size", "hidden_dim", "encoder_hidden_dim", "intermediate_size"), 32),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "encoder_feedforward_dim", "dim_feedforward"), 32),
    **dict.fromkeys(("feature_size", "mask_feature_size", "fpn_feature_size", "conv_dim", "mask_dim"), 32),
    **dict.fromkeys(("auxiliary_loss", "use_auxiliary_loss", "output_auxiliary_logits", "is_training"), True),
    **dict.fromkeys(("class_cost", "matcher_class_cost", "class_weight", "cross_entropy_weight"), 3),
    **{"bbox_cost": 2, "giou_cost": 4, "matcher_alpha": 0.4, "matcher_gamma": 1.5, "dice_weight": 7.0},
    **{"encoder_layers": 1, "decoder_layers": 3, "num_hidden_layers": 3, "num_attention_heads": 4},
    **{"num_queries": 12, "num_detection_tokens": 12, "group_detr": 2, "num_denoising": 40},
    **{"num_blocks": 2, "train_num_points": 64, "patch_size": 8, "init_std": 0.3, "initializer_range": 0.3},
    **dict.fromkeys(("encoder_in_channels", "decoder_in_channels"), (32, 32, 32)),
    **{"text_encoder_width": 64, "text_encoder_num_layers": 1, "text_encoder_vocab_size": 9},
    **{"text_encoder_n_ctx": 2, "text_encoder_context_length": 7, "task_seq_len": 7},
}
_VIT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 8,
    "num_windows": 1,
}


def _resnet(stages):
    sizes = {"embedding_size": 8, "hidden_sizes": [32] * 4, "depths": [1] * 4}
    return transformers.ResNetConfig(**sizes, out_indices=[1, 2, 3, 4][-stages:])


def _parts(name):
    if name.startswith(("LwDetr", "RfDetr")):
        kind = transformers.LwDetrViTConfig if name[0] == "L" else transformers.RfDetrDinov2Config
        backbone = kind(**_VIT, image_size=64, out_indices=[1, 2])
        return {"backbone_config": backbone, "projector_scale_factors": [1.0]}
    if name.startswith(("Eomt", "Videomt")):
        return {"image_size": 64}
    if name.startswith("Yolos"):  # whose own auxiliary loss fails
        return {"image_size": [64, 64], "auxiliary_loss": False}
    if "Grounding" in name:
        text = transformers.BertConfig(
            vocab_size=2000, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
        )
        return {"backbone_config": _resnet(3), "text_config": text, "num_feature_levels": 3}
    if name.startswith("MaskFormer"):
        decoder = transformers.DetrConfig(
            backbone_config=_resnet(1), **_known(transformers.DetrConfig) | {"auxiliary_loss": False}
        )
        return {"backbone_config": _resnet(4), "decoder_config": decoder}
    if name.startswith("OneFormer"):  # Its text encoder has heads of 64, and sets the others' width.
        return {"backbone_config": _resnet(4), **dict.fromkeys(("hidden_dim", "conv_dim", "mask_dim"), 64)}
    if name.startswith("Deformable"):
        return {"backbone_config": _resnet(3), "num_feature_levels": 3}
    if name.endswith("ForSegmentation"):  # The mask head halves its width four times, in groups of 8.
        return {"backbone_config": _resnet(4), "d_model": 128}
    return {"backbone_config": _resnet(3 if name.startswith(("RTDetr", "DFine", "Deim")) else 4)}


def _known(config_class):
    """Configs check whether a number is an int or a float."""
    fields = inspect.signature(config_class).parameters
    given = {key: value for key, value in _SIZES.items() if key in fields}
    return given | {key: float(value) for key, value in given.items() if type(fields[key].default) is float}


def build(name, **options):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**_known(kind.config_class) | _parts(name) | options, num_labels=CLASSES))
    if name.startswith("Yolos"):  # Its queries start equal, so that every matching would be optimal.
        torch.nn.init.normal_(model.vit.embeddings.detection_tokens)
    return model


def targets(counts, device="cpu"):
    with torch.device(device):
        return [
            {
                "class_labels": torch.randint(CLASSES, (n,)),
                "boxes": torch.rand(n, 4) / 2 + 0.2,
                "masks": torch.rand(n, 8, 8).round().repeat_interleave(8, 1).repeat_interleave(8, 2),
            }
            for n in counts
        ]


def batch(model, counts):
    """Return the arguments of ``loss_of``."""
    name, labels = type(model).__name__, targets(counts, model.device)
    with model.device:
        inputs = {"pixel_values": torch.randn(len(counts), 3, 64, 64)}
        if "Grounding" in name:  # BERT's [CLS], five phrases that end in full stops, and [SEP]
            prompt = [101, 5, 1012, 6, 7, 1012, 8, 1012, 9, 1012, 10, 11, 12, 1012, 102]
            inputs["input_ids"] = torch.tensor([prompt] * len(counts))
        if name.startswith("MaskFormer"):  # whose auxiliary loss fails without them
            inputs["output_hidden_states"] = True
        if "OneFormer" in name:
            inputs["task_inputs"] = torch.randint(9, (len(counts), 7)).float()
            inputs["text_inputs"] = torch.randint(9, (len(counts), 10, 7))
    if not hasattr(model, "criterion"):
        return inputs | {"labels": labels}
    masks, classes = ([own[key] for own in labels] for key in ("masks", "class_labels"))
    return inputs | {"mask_labels": masks, "class_labels": classes}


def loss_of(model, pixel_values, **inputs):
    if "Videomt" not in type(model).__name__:
        return model(pixel_values=pixel_values, **inputs).loss.sum()
    outputs = model(pixel_values_videos=pixel_values[:, None])  # It has a loss, but takes no labels.
    predictions = outputs.masks_queries_logits, outputs.class_queries_logits
    return model.get_loss(model.get_loss_dict(*predictions, **inputs, auxiliary_predictions=None))
