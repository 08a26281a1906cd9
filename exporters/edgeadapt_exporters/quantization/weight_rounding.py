"""Round convolution weights with error feedback, and apply bias correction.

Rounding weights to the nearest 7-bit value costs more accuracy than all other quantization steps
together, because neighboring pixels are correlated and a kernel's rounding errors therefore add
up. Two published techniques remove most of that loss: propagating each error to the weights not
yet rounded (as GPTQ does, here within one kernel), and moving the remaining mean error into the
bias.
"""

import numpy as np

from edgeadapt_runtime.utils.types import Array

# Assumed correlation between activations that are one pixel apart.
_ADJACENT_CORRELATION = 0.9


def round_kernels(scaled_weight: Array, max_level: int) -> Array:
    """Round weights so that the errors within each kernel cancel on smooth inputs.

    Args:
        scaled_weight: Weights divided by their quantization scale, shape
            (out_channels, in_channels, *kernel_size).
        max_level: The maximum absolute value of the result, at most 127.

    Returns:
        int8 weights of the same shape.
    """
    positions = np.indices(scaled_weight.shape[2:]).reshape(scaled_weight.ndim - 2, -1).T
    distances = np.linalg.norm(positions[:, None] - positions, axis=2)
    feedback = np.linalg.cholesky(np.linalg.inv(_ADJACENT_CORRELATION**distances))
    # One row per kernel position, one column per kernel.
    taps = scaled_weight.reshape(-1, len(positions)).T.astype(np.float32)
    for index, coefficients in enumerate(feedback.T.astype(np.float32)):
        rounded = taps[index].round().clip(-max_level, max_level)
        error = taps[index] - rounded
        taps[index + 1 :] -= np.outer(coefficients[index + 1 :] / coefficients[index], error)
        taps[index] = rounded
    return taps.T.reshape(scaled_weight.shape).astype(np.int8)


def correct_bias(bias: Array, weight: Array, rounded_weight: Array, input_means: Array) -> Array:
    """Return the bias with which a quantized convolution keeps each output channel's mean.

    Args:
        bias: The fp32 bias, shape (out_channels,).
        weight: The fp32 weights, shape (out_channels, in_channels / groups, *kernel_size).
        rounded_weight: The dequantized weights, same shape.
        input_means: Channel means before and after quantization, shape (2, in_channels).
    """
    fp32_mean = compute_output_mean(weight, input_means[0])
    quantized_mean = compute_output_mean(rounded_weight, input_means[1])
    return bias + fp32_mean - quantized_mean


def compute_output_mean(weight: Array, input_mean: Array) -> Array:
    """Return a convolution's mean output per channel, ignoring its bias and padding.

    Args:
        weight: Shape (out_channels, in_channels / groups, *kernel_size).
        input_mean: Shape (in_channels,).

    Returns:
        float64, shape (out_channels,).
    """
    kernel_sums = weight.reshape(*weight.shape[:2], -1).sum(2, dtype=np.float64)
    group_means = input_mean.reshape(-1, 1, weight.shape[1])
    grouped_sums = kernel_sums.reshape(len(group_means), -1, weight.shape[1])
    return (grouped_sums * group_means).sum(2).reshape(-1)
