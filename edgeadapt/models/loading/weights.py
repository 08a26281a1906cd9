"""Select the state dict in a checkpoint that matches a network, and load it."""

import re
from collections import Counter
from typing import Any

import torch
from timm.models import InceptionV3
from torch import nn
from torchvision.models import GoogLeNet, Inception3

from edgeadapt.models.loading.checkpoints import Checkpoint
from edgeadapt.models.rbn import restore_rbn_layers
from edgeadapt.models.state_dict import (
    StateDict,
    extract_by_prefix,
    get_stored_state,
    load_stored_state,
)
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.text import format_list

# Matches the path of an exponential moving average or a stochastic weight average.
_AVERAGED_WEIGHTS_PATTERN = re.compile(r"(^|[._])(ema|swa|averaged?)($|[._])", re.I)
# Old checkpoints and frozen BatchNorm layers lack these counters, and inference never reads them.
_COUNTER_SUFFIXES = ("num_batches_tracked", "n_averaged")
# GoogLeNet's and Inception's extra classifiers, which only their training loss reads.
_AUXILIARY_HEAD_NAMES = ("aux1", "aux2", "AuxLogits")
_SEQUENTIAL_INDICES = re.compile(r"(\.\d+)+$")


def load_weights(module: nn.Module, checkpoint: Checkpoint, origin: object) -> str | None:
    """Load the matching state dict of `checkpoint` into `module`.

    `module` is first adjusted for what training changes: RBN layers and the number of classes. Its
    auxiliary classifiers are removed.

    Args:
        module: The network, which is modified in place.
        checkpoint: The result of `read_checkpoint`.
        origin: Where the checkpoint comes from, for messages.

    Returns:
        A note for the user if the checkpoint has several matching state dicts, or else None.

    Raises:
        EdgeAdaptError: If the weights do not match the network, or the choice is ambiguous.
    """
    selected_path, state = _extract_state(checkpoint, module, origin)
    restore_rbn_layers(module, state)
    _match_output_layer(module, state)
    expected_state = get_stored_state(module)
    state = {key: tensor for key, tensor in state.items() if not _is_counter(key)}
    state |= {key: tensor for key, tensor in expected_state.items() if _is_counter(key)}
    _check_state_matches(state, expected_state, origin)
    load_stored_state(module, state)
    if not selected_path:
        return None
    return f"Of the weights in {origin}, those under {selected_path!r} are used."


def infer_class_count(checkpoint: Checkpoint, module: nn.Module) -> int | None:
    """Return the checkpoint's number of classes if it differs from that of `module`, else None."""
    _, state = _extract_state(checkpoint, module, format_option("weights"))
    for key, expected in reversed(get_stored_state(module).items()):
        actual = state.get(key)
        if actual is not None and actual.shape != expected.shape:
            return len(actual) if actual.ndim and actual.shape[1:] == expected.shape[1:] else None
    return None


def resize_output_layer(module: nn.Module, layer_name: str, output_count: int) -> None:
    """Give a linear layer or a 1x1 convolution `output_count` outputs, and a bias, all zero."""
    layer: Any = module.get_submodule(layer_name)
    layer.weight = nn.Parameter(layer.weight.new_zeros(output_count, *layer.weight.shape[1:]))
    layer.bias = nn.Parameter(layer.weight.new_zeros(output_count))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", output_count)


def _is_counter(key: str) -> bool:
    return key.endswith(_COUNTER_SUFFIXES)


def _extract_state(
    checkpoint: Checkpoint, module: nn.Module, origin: object
) -> tuple[str, StateDict]:
    """Like `_select_state_dict`, but allow for the changes that fine-tuning makes to the heads."""
    removed_prefixes = _remove_auxiliary_heads(module)
    path, state = _select_state_dict(checkpoint, module, origin)
    state = {key: tensor for key, tensor in state.items() if not key.startswith(removed_prefixes)}
    return path, _rename_replaced_head(state, get_stored_state(module))


def _remove_auxiliary_heads(module: nn.Module) -> tuple[str, ...]:
    """Remove them from every GoogLeNet or Inception in `module`, and return their key prefixes."""
    prefixes = []
    for path, network in list(module.named_modules()):
        if not isinstance(network, GoogLeNet | Inception3 | InceptionV3):
            continue
        vars(network)["aux_logits"] = False  # timm declares it as Final.
        for name in _AUXILIARY_HEAD_NAMES:
            setattr(network, name, None)
            prefixes.append(f"{path}.{name}.".removeprefix("."))
    return tuple(prefixes)


def _rename_replaced_head(state: StateDict, expected_state: StateDict) -> StateDict:
    """Rename a linear layer that moved into or out of a `Sequential`, as `fc` to `fc.1`.

    The other layers of that `Sequential` have no weights, and are taken to be dropout.
    """
    missing_layers = {key.rpartition(".")[0] for key in expected_state.keys() - state.keys()}
    extra_layers = {key.rpartition(".")[0] for key in state.keys() - expected_state.keys()}
    renames = [
        (f"{extra}.", f"{missing}.")
        for missing in missing_layers
        if (expected := expected_state.get(f"{missing}.weight")) is not None and expected.ndim == 2
        for extra in extra_layers
        if _SEQUENTIAL_INDICES.sub("", extra) == _SEQUENTIAL_INDICES.sub("", missing)
    ]
    if len(renames) != 1:
        return state
    old_prefix, new_prefix = renames[0]
    new_keys = {old_prefix + name: new_prefix + name for name in ("weight", "bias")}
    return {new_keys.get(key, key): tensor for key, tensor in state.items()}


def _select_state_dict(
    checkpoint: Checkpoint, module: nn.Module, origin: object
) -> tuple[str, StateDict]:
    """Select the state dict with the most keys of `module`, preferring averaged weights.

    Returns:
        Its path in the checkpoint, or "" if there was no alternative, and the state dict with any
        wrapper prefix removed.
    """
    expected_keys = {key for key in get_stored_state(module) if not _is_counter(key)}
    candidates = _unwrap_state_dicts(checkpoint, expected_keys)
    match_counts = {path: len(expected_keys & state.keys()) for path, state in candidates.items()}
    max_match_count = max(match_counts.values(), default=0)
    if 2 * max_match_count <= len(expected_keys):
        # These are another network's weights, and a few keys match by coincidence.
        return "", max(checkpoint.state_dicts.values(), key=len)
    best_paths = [path for path, count in match_counts.items() if count == max_match_count]
    averaged_paths = [path for path in best_paths if _AVERAGED_WEIGHTS_PATTERN.search(path)]
    selected_path, *other_paths = averaged_paths or best_paths
    selected_state = candidates[selected_path]
    compared_keys = expected_keys & selected_state.keys()
    conflicting_paths = [
        path
        for path in other_paths
        if not all(
            candidates[path].get(key, torch.empty(0)).equal(selected_state[key])
            for key in compared_keys
        )
    ]
    if conflicting_paths:
        raise EdgeAdaptError(
            f"{origin} contains several versions of the network: "
            f"{format_list([selected_path, *conflicting_paths])}. "
            "Save the one that you want on its own, with torch.save(model.state_dict())."
        )
    return selected_path if len(best_paths) > 1 else "", selected_state


def _unwrap_state_dicts(checkpoint: Checkpoint, expected_keys: set[str]) -> dict[str, StateDict]:
    """Return every copy of the network in `checkpoint`, by path, without its key prefix.

    A wrapper module prefixes each key, and may add tensors of its own, as a weighted loss does.
    """
    candidates = {}
    for path, state in checkpoint.state_dicts.items():
        prefixes = _find_key_prefixes(state, expected_keys)
        # A matrix outside the prefixes is a layer that the network lacks, such as an external
        # head. It is kept so that loading reports it.
        outside_matrices = {
            key: tensor
            for key, tensor in state.items()
            if tensor.ndim > 1 and not key.startswith(prefixes)
        }
        for prefix in prefixes:
            longer_prefixes = tuple(other for other in prefixes if len(other) > len(prefix))
            remaining_state = {
                key: tensor for key, tensor in state.items() if not key.startswith(longer_prefixes)
            }
            unwrapped_state = extract_by_prefix(prefix, remaining_state)
            candidates[f"{path}.{prefix}".strip(".")] = unwrapped_state | outside_matrices
    return candidates


def _find_key_prefixes(state: StateDict, expected_keys: set[str]) -> tuple[str, ...]:
    """Return the prefixes under which `state` has the most `expected_keys`."""
    match_counts = Counter(
        key[:offset]
        for key in state
        for offset in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[offset:] in expected_keys
    )
    max_match_count = max(match_counts.values(), default=0)
    return tuple(prefix for prefix, count in match_counts.items() if count == max_match_count)


def _match_output_layer(module: nn.Module, state: StateDict) -> None:
    """If exactly one layer's bias differs from `state` in shape or presence, resize that layer."""
    mismatches = [
        (name, len(weight))
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and (weight := state.get(f"{name}.weight")) is not None
        and (bias := state.get(f"{name}.bias")) is not None
        and (layer.bias is None or layer.bias.shape != bias.shape)
    ]
    if len(mismatches) == 1:
        resize_output_layer(module, *mismatches[0])


def _check_state_matches(state: StateDict, expected_state: StateDict, origin: object) -> None:
    problems = {
        "missing": [key for key in expected_state if key not in state],
        "unexpected": [key for key in state if key not in expected_state],
        "wrong shape": [
            f"{key} {list(state[key].shape)} instead of {list(expected.shape)}"
            for key, expected in expected_state.items()
            if key in state and state[key].shape != expected.shape
        ],
    }
    details = [f"{problem}: {format_list(keys, 1)}" for problem, keys in problems.items() if keys]
    if details:
        raise EdgeAdaptError(
            f"The weights in {origin} do not match the network ({'; '.join(details)}). "
            f"Set {format_option('model')} to the architecture that they were trained with, or "
            "to FILE.py:FUNCTION if you added layers to it."
        )
