"""Check that timm and torchvision classifiers either export with parity or are rejected."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn

import edgeadapt
from edgeadapt.data.image_folder import scan_image_folder
from edgeadapt_runtime import Classifier
from shared_data import get_domain_paths, write_image_folder

TIMM_MODELS = """resnet18d resnext26ts seresnet18 resnest14d skresnet18 resnetv2_18
res2net50_48w_2s tf_efficientnetv2_b0 mixnet_s ghostnet_050 mobilenetv4_conv_small_050 lcnet_035
rexnet_100 mobileone_s0 repvit_m0_9 dla46_c hrnet_w18_small nf_regnet_b0 convnext_atto
convnextv2_atto inception_next_atto edgenext_xx_small mobilevit_xxs fastvit_t8 efficientvit_b0
levit_128s vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 swin_tiny_patch4_window7_224
pvt_v2_b0 poolformer_s12 resmlp_12_224 xcit_nano_12_p16_224"""
TORCHVISION_MODELS = """alexnet squeezenet1_1 shufflenet_v2_x0_5 mnasnet0_5 mobilenet_v2
regnet_y_400mf googlenet inception_v3 convnext_tiny swin_t"""
MODEL_NAMES = [
    *TIMM_MODELS.split(),
    *(f"torchvision:{name}" for name in TORCHVISION_MODELS.split()),
]
CLASS_COUNT = 7
IMAGE_COUNT = 4
PARITY_TOLERANCE = 1e-3


@torch.no_grad()
def create_untrained_model(model_name: str, images: Tensor) -> nn.Module:
    """Create a randomly initialized model whose output still depends on its input.

    Its BatchNorm statistics are those of `images`, shape (N, 3, H, W), and its final layer is
    scaled so that the logits vary between them.
    """
    torch.manual_seed(0)
    if model_name.startswith("torchvision:"):
        architecture = model_name.removeprefix("torchvision:")
        model = torchvision.models.get_model(architecture, num_classes=CLASS_COUNT)
    else:
        model = timm.create_model(model_name, num_classes=CLASS_COUNT)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter += 0.05 * torch.randn_like(parameter)
    torch.optim.swa_utils.update_bn([images], model)
    logit_std = model.eval()(images).std(0).mean()
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == CLASS_COUNT:
            layer.weight.mul_((1 / logit_std).clamp(max=30))
    return model


@torch.no_grad()
def check_export_parity(model_name: str, work_directory: Path) -> str:
    """Run `fit` on one model, and describe how the bundle's output compares with PyTorch's."""
    class_paths = scan_image_folder(get_domain_paths("photo").train)
    size = 299 if "inception_v3" in model_name else 224
    image_paths = [paths[1] for paths in class_paths.values()][:IMAGE_COUNT]
    pixels = np.stack(
        [np.asarray(Image.open(path).convert("RGB").resize((size, size))) for path in image_paths]
    )
    images = torch.tensor(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    model = create_untrained_model(model_name, images)
    weights_path = work_directory / "weights.pt"
    torch.save(model.state_dict(), weights_path)
    # A single-class support set changes no weight, so the bundle must match the source model.
    support_directory = write_image_folder(
        {"dog": class_paths["dog"][:1]}, work_directory / "shots"
    )
    bundle = work_directory / "out"
    try:
        edgeadapt.fit(
            support_directory,
            model_name,
            weights=weights_path,
            out=bundle,
            classes=list(class_paths),
            size=size,
            mean=0.5,
            std=0.5,
        )
    except edgeadapt.EdgeAdaptError as error:
        return f"rejected: {error}"
    results = Classifier(bundle, color="rgb", backend="cpu").predict_batch(pixels)
    actual_scores = np.stack([result.scores for result in results])
    expected_scores = model(images).softmax(1).numpy()
    max_difference = np.abs(actual_scores - expected_scores).max()
    status = "parity" if max_difference < PARITY_TOLERANCE else "MISMATCH"
    score_range = np.ptp(expected_scores, 0).max()
    return f"{status}: {max_difference:.0e}, where scores vary by {score_range:.2f} between images"


def main() -> None:
    """Check each requested model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=MODEL_NAMES, help="A timm name, or torchvision:NAME."
    )
    for model_name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as work_directory:
            start_time = time.perf_counter()
            outcome = check_export_parity(model_name, Path(work_directory))
            print(model_name, outcome, f"({time.perf_counter() - start_time:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
