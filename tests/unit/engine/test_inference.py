"""The feature extractor and the record of its outputs."""

import pytest
import torch

from edgeadapt.config import InputOptions
from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import ModelOutputs, extract_features
from edgeadapt.models.loading.factory import load_source_model
from runtime_fixtures import CLASSES, IMAGE_SIZE
from support.datasets import generate_labeled_images, normalize_images


@pytest.mark.parametrize("is_streamed", [False, True])
def test_extract_features_matches_plain_forward_pass(is_streamed, source_model):
    model = load_source_model(source_model, None, CLASSES, InputOptions(size=IMAGE_SIZE)).network
    pixels, _ = generate_labeled_images(5)
    images = torch.from_numpy(pixels)
    # bfloat16 is available, and must stay unused without `autocast`.
    context = DeviceContext(torch.device("cpu"), use_bfloat16=True, micro_batch_size=4)
    features = extract_features(model, iter(images.split(6)) if is_streamed else images, context)
    torch.testing.assert_close(features, source_model[:-1](normalize_images(pixels)))


def test_model_outputs_split_and_concatenate_keep_missing_fields():
    outputs = ModelOutputs(torch.rand(5, 8), scores=torch.rand(5, 3))
    joined = ModelOutputs.concatenate([outputs[:2], outputs[torch.arange(5) >= 2]])
    assert joined.features.equal(outputs.features)
    assert joined.scores.equal(outputs.scores)
    assert joined.logits is None
    assert joined.unfamiliar is None
