"""Run a model on a device: placement, precision, memory format, and out-of-memory recovery.

All other code reaches the device through `use_device` and `DeviceContext`.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeadapt.models.classifier import ImageClassifier
from edgeadapt_runtime.errors import EdgeAdaptError, format_option

# Counted in pixels, to suit any input size. A CPU is fastest on a batch that stays in its cache,
# and a GPU on one that amortizes the kernel launches.
MICRO_BATCH_PIXELS = {"cpu": 9 * 224 * 224, "cuda": 64 * 224 * 224}
# bfloat16 is used only if the relative L2 error of the features is below this.
_MAX_BFLOAT16_ERROR = 0.03


@dataclass
class DeviceContext:
    """How a model runs on its device.

    Attributes:
        device: The device that holds the model.
        use_bfloat16: Whether `forward_features` may autocast to bfloat16.
        micro_batch_size: Images per forward pass, where a batch can be split.
        max_batch_size: Limit on every forward pass, set after an out-of-memory error.
    """

    device: torch.device
    use_bfloat16: bool
    micro_batch_size: int
    max_batch_size: int = sys.maxsize
    _largest_attempted_batch: int = 0

    def __str__(self) -> str:
        return f"{self.device} in {'bfloat16' if self.use_bfloat16 else 'float32'}"

    def forward_features(
        self, model: ImageClassifier, images: Tensor, *, autocast: bool = True
    ) -> Tensor:
        """Run one forward pass, with gradients if they are enabled.

        Args:
            model: A model on this device.
            images: Pixel values from 0 to 255 on any device, shape (B, H, W, 3).
            autocast: Whether to compute in bfloat16 where `use_bfloat16` allows it.

        Returns:
            float32 features on this device, shape (B, D).
        """
        self._largest_attempted_batch = max(self._largest_attempted_batch, len(images))
        use_bfloat16 = self.use_bfloat16 and autocast
        with torch.autocast(self.device.type, torch.bfloat16, enabled=use_bfloat16):
            return model.forward_features(images.to(self.device))

    def run_with_oom_retry[T](self, operation: Callable[[], T]) -> T:
        """Call `operation`, and call it again with half the batch after each out-of-memory error.

        Args:
            operation: Reads the batch sizes from this context on each call. It must restore any
                state that an interrupted attempt changed.

        Returns:
            The result of `operation`.

        Raises:
            EdgeAdaptError: A batch of one image does not fit in memory.
        """
        while True:
            self._largest_attempted_batch = 0
            try:
                return operation()
            except torch.OutOfMemoryError as error:
                # Halve the batch that really ran, which can be far below the configured size.
                failed_size = self._largest_attempted_batch or self.micro_batch_size
                failed_size = min(failed_size, self.max_batch_size)
                if failed_size == 1:
                    problem = f"{self.device} runs out of memory even on one image at a time"
                    raise _create_out_of_memory_error(problem) from error
            # Outside the handler, the traceback and the tensors that it held are released.
            self.max_batch_size = failed_size // 2
            self.micro_batch_size = min(self.micro_batch_size, self.max_batch_size)
            torch.cuda.empty_cache()

    def move_to_device_if_fits(self, images: Tensor) -> Tensor:
        """Return `images`, moved to the GPU if they need under a quarter of its free memory."""
        if self.device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(self.device)
            if images.nbytes < free_bytes / 4:
                return images.to(self.device)
        return images


@contextlib.contextmanager
def use_device(
    model: ImageClassifier, device: torch.device, sample_images: Tensor
) -> Iterator[DeviceContext]:
    """Move `model` to `device` in its fastest configuration, and back to the CPU on exit.

    The configuration depends on hardware capabilities and numerical error, never on a timing, so
    that a seed always gives the same model.

    Args:
        model: The model to move.
        device: The result of `select_device`.
        sample_images: uint8 images of the size to run at, shape (N, H, W, 3). Up to 4 are used.

    Yields:
        The context through which to run the model.

    Raises:
        EdgeAdaptError: The device runs out of memory inside the block.
    """
    pixels_per_image = sample_images.shape[1] * sample_images.shape[2]
    micro_batch_size = max(1, MICRO_BATCH_PIXELS[device.type] // pixels_per_image)
    try:
        model.to(device)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            _try_channels_last(model, sample_images[:1].to(device))
            context = DeviceContext(device, supports_bfloat16(device), micro_batch_size)
            if context.use_bfloat16:
                context.use_bfloat16 = _is_autocast_accurate(model, sample_images[:4], context)
            yield context
    except torch.OutOfMemoryError as error:
        raise _create_out_of_memory_error(f"{device} runs out of memory") from error
    finally:
        model.cpu().set_memory_format(torch.contiguous_format)


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 in hardware. Emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # A hypervisor can report the instructions while oneDNN is not permitted to use them.
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _try_channels_last(model: ImageClassifier, images: Tensor) -> None:
    """Switch `model` to the channels-last memory format, unless its forward pass then fails."""
    model.set_memory_format(torch.channels_last)
    try:
        model.forward_features(images)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # The model calls .view on a feature map.
        model.set_memory_format(torch.contiguous_format)


@torch.no_grad()
def _is_autocast_accurate(model: ImageClassifier, images: Tensor, context: DeviceContext) -> bool:
    def compute_float32_features() -> Tensor:
        batches = images.split(context.micro_batch_size)
        return torch.cat(
            [context.forward_features(model, batch, autocast=False) for batch in batches]
        )

    expected = context.run_with_oom_retry(compute_float32_features)
    try:
        error = (context.forward_features(model, images) - expected).norm() / expected.norm()
    except RuntimeError:  # A layer has no bfloat16 kernel.
        return False
    return bool(error < _MAX_BFLOAT16_ERROR)


def _create_out_of_memory_error(problem: str) -> EdgeAdaptError:
    return EdgeAdaptError(
        f"{problem}. Free GPU memory, or use {format_option('device', 'cpu')} or a smaller "
        f"{format_option('size')}."
    )
