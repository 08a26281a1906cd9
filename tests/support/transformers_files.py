"""Small random `transformers` classifiers, and their directories."""

import pytest
import torch

from runtime_fixtures import CLASSES, IMAGE_SIZE

ID_TO_LABEL = dict(enumerate(CLASSES))


def create_resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], id2label=ID_TO_LABEL
    )
    return transformers.ResNetForImageClassification(config).eval()


def create_vit(**overrides):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": IMAGE_SIZE, "patch_size": 8}
    fields = {"num_hidden_layers": 1, "num_attention_heads": 2, "id2label": ID_TO_LABEL}
    config = transformers.ViTConfig(**sizes, **fields | overrides, initializer_range=0.1)
    return transformers.ViTForImageClassification(config).eval()


def create_image_processor():
    return pytest.importorskip("transformers").ViTImageProcessor(
        size=IMAGE_SIZE, image_mean=[0.5, 0.4, 0.3], image_std=[0.2, 0.3, 0.4]
    )


def write_transformers_directory(directory, model, processor=None):
    model.save_pretrained(directory)
    (processor or create_image_processor()).save_pretrained(directory)
    return directory


@torch.no_grad()
def compute_library_scores(model, images):
    inputs = create_image_processor()(list(images), return_tensors="pt")
    return model(**inputs).logits.softmax(1).numpy()
