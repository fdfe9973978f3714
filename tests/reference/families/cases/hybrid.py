"""ViT-Hybrid, which transformers 5 lacks."""

import transformers as tf

from families import Case
from families.cases.vision import TINY, class_rows

# In 4.57 this fails on the mask token that the class lacks. Every weight is drawn or read anyway.
tf.ViTHybridPreTrainedModel._init_weights = lambda self, module: None

BIT = dict(model_type="bit", embedding_size=8, hidden_sizes=[16, 24, 16], num_groups=4)


def hybrid(name, backbone, features, size, **lora):
    config = TINY | dict(num_labels=3, num_hidden_layers=1, patch_size=1, image_size=size)
    config |= dict(backbone_config=BIT | backbone, backbone_featmap_shape=[1, *features])
    lora["modules_to_save"].append("classifier")
    model, rows = tf.ViTHybridForImageClassification, class_rows(3, *size)
    return Case(name, model, config, "image_classification", rows, lora, python="NPP_PYTHON_4")


CASES = [
    hybrid(
        "vit-hybrid",
        dict(
            global_padding="same",
            layer_type="bottleneck",
            depths=[1, 1, 2],
            output_stride=8,
            embedding_dynamic_padding=True,
            out_features=["stage3"],
        ),
        (16, 3, 3),
        (20, 23),
        target_modules=["query", "value", "projection"],
        modules_to_save=["embedder"],
    ),
    hybrid(
        "vit-hybrid-preactivation",
        dict(depths=[1, 1, 1], hidden_act="silu", drop_path_rate=0.8, out_features=["stage2"]),
        (24, 2, 3),
        (16, 20),
        target_modules=["key"],
        modules_to_save=["convolution"],
    ),
]
