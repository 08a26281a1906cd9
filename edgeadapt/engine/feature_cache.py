"""Keep a frozen network's features on disk, so that a later run does not compute them again."""

import contextlib
import hashlib

import safetensors.torch
import torch
from torch import Tensor

from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import extract_features
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt_runtime.backends.cache import get_entry_path, read_entry, write_entry

# Bounds each network's entry, which every run with a new image rewrites.
_MAX_ENTRY_BYTES = 32 << 20


def extract_cached_features(
    model: ImageClassifier, images: Tensor, context: DeviceContext, description: str
) -> Tensor:
    """Return the CPU features of uint8 `images`, and compute only those that are not cached.

    An image is identified by its pixels. The model is identified by its exact output for a noise
    image, which covers its weights, code, input size and precision. The arguments are those of
    `extract_features`, which runs with autocast.
    """
    noise = torch.randint(256, images[:1].shape, generator=torch.Generator().manual_seed(0))
    response = extract_features(model, noise.to(torch.uint8), context, autocast=True)
    path = get_entry_path("features", images.shape[1:], response.tolist())
    cached = {}
    if content := read_entry(path):
        stored = safetensors.torch.load(content)
        cached = dict(zip(map(bytes, stored["digests"].numpy()), stored["features"], strict=True))
    digests = [hashlib.sha256(image.contiguous().numpy()).digest() for image in images]
    missing = [index for index, digest in enumerate(digests) if digest not in cached]
    if not missing:
        return torch.stack([cached[digest] for digest in digests])
    computed = extract_features(
        model, images[missing], context, autocast=True, description=description
    ).cpu()
    cached.update(zip((digests[index] for index in missing), computed, strict=True))
    kept = list(dict.fromkeys([*digests, *cached]))[
        : max(_MAX_ENTRY_BYTES // computed[0].nbytes, 1)
    ]
    stored = {
        "digests": torch.frombuffer(bytearray().join(kept), dtype=torch.uint8).view(len(kept), -1),
        "features": torch.stack([cached[digest] for digest in kept]),
    }
    # Features describe the user's images, so other users must not read them.
    with contextlib.suppress(OSError):  # `write_entry` reports a read-only cache.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_entry(path, safetensors.torch.save(stored))
    return torch.stack([cached[digest] for digest in digests])
