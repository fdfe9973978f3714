"""ViT and DeiT. ViT-Hybrid is in hybrid.py, for transformers 4."""

import torch
import transformers as tf

from families import Case, noise

TINY = dict(
    hidden_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=24,
    hidden_dropout_prob=0.11,
    attention_probs_dropout_prob=0.12,
    layer_norm_eps=1e-5,
    image_size=12,
    patch_size=4,
    encoder_stride=4,
)
HEAD = dict(modules_to_save=["classifier"])


def class_rows(*shape):
    return [dict(pixel_values=noise(*shape, seed=row), labels=row % 3) for row in range(4)]


def masked_rows():
    masks = [[int((patch + row) % (row + 2) == 0) for patch in range(9)] for row in range(4)]
    return [
        dict(pixel_values=noise(3, 12, 12, seed=row), bool_masked_pos=mask)
        for row, mask in enumerate(masks)
    ]


class Masked(Case):
    def logits(self, output, batch):
        patches = torch.nn.functional.unfold(output.reconstruction, 4, stride=4).transpose(1, 2)
        return patches[batch["bool_masked_pos"].bool()]


class Teacher(Case):
    """transformers computes no loss for this class."""

    def forward(self, model, batch):
        return model(pixel_values=batch["pixel_values"])

    def loss(self, output, batch):
        return torch.nn.functional.cross_entropy(output.logits, batch["labels"])


CASES = [
    Case(
        "vit",
        tf.ViTForImageClassification,
        TINY | dict(num_labels=3, image_size=[8, 13], patch_size=[4, 3], qkv_bias=False),
        "image_classification",
        class_rows(3, 8, 13),
        HEAD | dict(target_modules=["q_proj", "v_proj", "fc2", "projection"]),
    ),
    Case(
        "vit-interpolated",
        tf.ViTForImageClassification,
        TINY | dict(num_labels=3, num_hidden_layers=1, num_channels=1, hidden_act="quick_gelu"),
        "image_classification",
        class_rows(1, 9, 21),
        dict(target_modules="all-linear", modules_to_save=["classifier", "embeddings"]),
        options=dict(interpolate_pos_encoding=True),
    ),
    Masked(
        "vit-masked",
        tf.ViTForMaskedImageModeling,
        TINY | dict(num_hidden_layers=1),
        "masked_image_modeling",
        masked_rows(),
        dict(target_modules=["k_proj", "projection", "decoder.0"], use_dora=True),
    ),
    Case(
        "deit",
        tf.DeiTForImageClassification,
        TINY | dict(num_labels=3, num_hidden_layers=1),
        "image_classification",
        class_rows(3, 12, 12),
        HEAD | dict(target_modules=["q_proj", "v_proj"]),
    ),
    Teacher(
        "deit-teacher",
        tf.DeiTForImageClassificationWithTeacher,
        TINY | dict(num_labels=3, num_hidden_layers=1),
        "image_classification",
        class_rows(3, 12, 12),
        dict(
            target_modules=["o_proj", "fc1"],
            modules_to_save=["cls_classifier", "distillation_classifier"],
        ),
    ),
    Masked(
        "deit-masked",
        tf.DeiTForMaskedImageModeling,
        TINY | dict(num_hidden_layers=1),
        "masked_image_modeling",
        masked_rows(),
        dict(target_modules=["q_proj", "v_proj"], modules_to_save=["decoder"]),
    ),
]
