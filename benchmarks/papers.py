"""Run the RBN and LCCS papers' experiments with `train`, `diagnose` and `compare`.

office:       Office-31, Amazon to webcam, with each training recipe.
rbn-shift:    the estimation shift with and without RBN. Run office first, with the same --work.
office-shots: few-shot adaptation on Office-31. Run office first, with the same --work.
lopsided:     `train --target` on a class-imbalanced target.
weak-source:  `train --target` from a single PACS domain.
speed:        the throughput of `train`, against plain PyTorch training loops.
baselines:    every method of `compare` on PACS.
streams:      test-time adaptation against LCCS, on streams that are sorted by class.
protocol:     the same, on all the streams of the LCCS paper's protocol.
"""

import argparse
import contextlib
import dataclasses
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
from torchvision import datasets
from torchvision.transforms import v2

import edgeadapt
from edgeadapt.config import DEFAULT_RBN_MODEL
from edgeadapt.data.image_folder import scan_image_folder
from edgeadapt.engine.device import supports_bfloat16
from edgeadapt.evaluation.plots import plot_estimation_shift
from edgeadapt.methods import finetune
from edgeadapt.methods.cdan import DomainDiscriminator
from edgeadapt.recipes.baselines.tta import PROTOCOL_STREAMS, StreamConfig
from edgeadapt.workflows.diagnose import SHIFT_THRESHOLD
from measurement import format_mean_and_standard_error
from shared_data import (
    OFFICE_DIRECTORY,
    PACS_DOMAINS,
    PARKING_SOURCE_DIRECTORY,
    get_domain_paths,
    write_image_folder,
)

AMAZON_DIRECTORY = OFFICE_DIRECTORY / "amazon"
WEBCAM_DIRECTORY = OFFICE_DIRECTORY / "webcam"
# The options of `train`. A model is stored in `--work` as NAME-SEED, and is reused if it exists.
OFFICE_RECIPES: dict[str, dict[str, Any]] = {
    "source only": {},
    "target": {"target": WEBCAM_DIRECTORY},
    "target with RBN": {"target": WEBCAM_DIRECTORY, "rbn": True},
    "no teacher": {"target": WEBCAM_DIRECTORY, "teacher": "none"},
    "no adversary": {"target": WEBCAM_DIRECTORY},
}
THROUGHPUT_MODEL = "resnet18.tv_in1k"


@contextlib.contextmanager
def disable_adversarial_loss() -> Iterator[None]:
    """Replace CDAN's adversarial loss with zero, and raise if training never computed it."""
    # Every nn.Module has a `forward`, so a successful patch does not show that it has any effect.
    with mock.patch.object(DomainDiscriminator, "forward", return_value=0) as forward:
        yield
    if not forward.called:
        raise RuntimeError("DomainDiscriminator.forward was never called: the ablation is invalid.")


def override_hyperparameters(module: Any, **values: Any) -> contextlib.AbstractContextManager[Any]:
    """Temporarily replace fields of `module.HYPERPARAMETERS`. An unknown name raises an error."""
    hyperparameters = dataclasses.replace(module.HYPERPARAMETERS, **values)
    return mock.patch.object(module, "HYPERPARAMETERS", hyperparameters)


def measure_accuracy(
    model_directory: Path, source_directory: Path, test_directory: Path, work_directory: Path
) -> float:
    """Return a trained model's accuracy in %, without adaptation."""
    # `compare` requires a support set, although its "source" method does not use it.
    class_paths = {label: paths[:1] for label, paths in scan_image_folder(source_directory).items()}
    support_directory = write_image_folder(class_paths, work_directory / "placeholder-support")
    result = edgeadapt.compare(
        support_directory, test_directory, model_directory, methods="source", draws=1
    )
    return 100 * result.methods[0].accuracy


def format_paired_gain(accuracies: Sequence[float], baseline_accuracies: Sequence[float]) -> str:
    """Return the mean and standard error of the paired differences."""
    pairs = zip(accuracies, baseline_accuracies, strict=True)
    return format_mean_and_standard_error([accuracy - baseline for accuracy, baseline in pairs])


def compare_office_recipes(arguments: argparse.Namespace) -> None:
    """Train with each recipe. As in the papers, webcam is both the target and the test set."""
    accuracies = defaultdict(list)
    for seed in arguments.seeds:
        for name, recipe_options in OFFICE_RECIPES.items():
            model_directory = arguments.work / f"{name}-{seed}"
            if not model_directory.exists():
                is_ablation = name == "no adversary"
                with disable_adversarial_loss() if is_ablation else contextlib.nullcontext():
                    edgeadapt.train(
                        AMAZON_DIRECTORY,
                        "resnet50.tv_in1k",
                        out=model_directory,
                        size=arguments.size,
                        epochs=arguments.epochs,
                        seed=seed,
                        **recipe_options,
                    )
            accuracy = measure_accuracy(
                model_directory, AMAZON_DIRECTORY, WEBCAM_DIRECTORY, arguments.work
            )
            accuracies[name].append(accuracy)
            print(name, seed, f"{accuracy:.1f}%", flush=True)
    for name, values in accuracies.items():
        gain = format_paired_gain(values, accuracies["source only"])
        print(f"{name}: {statistics.fmean(values):.1f}%, {gain} over source only")


def plot_rbn_shift(arguments: argparse.Namespace) -> None:
    """Plot the estimation shift of the Office-31 models with and without RBN."""
    class_paths = {label: paths[:8] for label, paths in scan_image_folder(WEBCAM_DIRECTORY).items()}
    sample_directory = write_image_folder(class_paths, arguments.work / "sample")
    results = {
        title: edgeadapt.diagnose(arguments.work / f"{name}-{arguments.seeds[0]}", sample_directory)
        for title, name in (("BatchNorm", "target"), ("RBN", "target with RBN"))
    }
    deep_layer_names = {layer.name for layer in results["RBN"].layers if layer.name >= "layer3"}
    for title, result in results.items():
        mean_shift = statistics.fmean(
            layer.relative for layer in result.layers if layer.name in deep_layer_names
        )
        print(f"{title}: relative shift {mean_shift:.3f} in the deep layers that both models have")
    series = {
        title: [layer.to_json() for layer in result.layers] for title, result in results.items()
    }
    plot_estimation_shift(
        series, results["BatchNorm"].count, SHIFT_THRESHOLD, arguments.work / "rbn-shift.png"
    )


def measure_imbalanced_target(arguments: argparse.Namespace) -> None:
    """Train from parking camera A to camera B, with each class in turn as 80% of the target."""
    source_directory = PARKING_SOURCE_DIRECTORY
    class_paths = scan_image_folder(get_domain_paths("parking").test)
    source_only_model = arguments.work / "source-only"
    adapted_model = arguments.work / "with-target"
    gains = []
    for seed in arguments.seeds:
        options: dict[str, Any] = {"size": 112, "epochs": arguments.epochs, "seed": seed}
        edgeadapt.train(source_directory, DEFAULT_RBN_MODEL, out=source_only_model, **options)
        for majority_label, majority_paths in class_paths.items():
            target_paths = {
                label: random.Random(seed).sample(paths, len(majority_paths) // 4)
                for label, paths in class_paths.items()
            }
            target_paths[majority_label] = majority_paths
            target_directory = write_image_folder(target_paths, arguments.work / "target")
            edgeadapt.train(
                source_directory,
                DEFAULT_RBN_MODEL,
                target=target_directory,
                out=adapted_model,
                **options,
            )
            directories = (source_directory, target_directory, arguments.work)
            accuracy_before = measure_accuracy(source_only_model, *directories)
            accuracy_after = measure_accuracy(adapted_model, *directories)
            gains.append(accuracy_after - accuracy_before)
            print(
                f"majority class {majority_label}, seed {seed}: "
                f"{accuracy_before:.1f}% to {accuracy_after:.1f}%",
                flush=True,
            )
    print(f"{format_mean_and_standard_error(gains)} over source only")


def measure_single_source_domain(arguments: argparse.Namespace) -> None:
    """Train from each PACS domain to the next one's `train` split, and evaluate on its `test`."""
    model_directory = arguments.work / "trained"
    target_domains = [*PACS_DOMAINS[1:], PACS_DOMAINS[0]]
    gains = defaultdict(list)
    for seed in arguments.seeds:
        for source_domain, target_domain in zip(PACS_DOMAINS, target_domains, strict=True):
            source_directory = get_domain_paths(source_domain).train
            _, target_directory, test_directory = get_domain_paths(target_domain)
            recipes: dict[str, dict[str, Any]] = {
                "source only": {},
                "target": {"target": target_directory},
                "no teacher": {"target": target_directory, "teacher": "none"},
            }
            accuracies = {}
            for name, recipe_options in recipes.items():
                edgeadapt.train(
                    source_directory,
                    DEFAULT_RBN_MODEL,
                    out=model_directory,
                    size=112,
                    epochs=arguments.epochs,
                    seed=seed,
                    **recipe_options,
                )
                accuracy = measure_accuracy(
                    model_directory, source_directory, test_directory, arguments.work
                )
                accuracies[name] = round(accuracy, 1)
                gains[name].append(accuracies[name] - accuracies["source only"])
            print(f"{source_domain} to {target_domain}, seed {seed}: {accuracies}", flush=True)
    for name in ("target", "no teacher"):
        print(f"{name}: {format_mean_and_standard_error(gains[name])} over source only")


def measure_office_few_shot(arguments: argparse.Namespace) -> None:
    """Adapt the source-only models with 5 random webcam images per class, and test on the rest."""
    bundle = arguments.work / "adapted"
    for seed in arguments.seeds:
        rng = random.Random(seed)
        support_paths = {}
        test_paths = {}
        for label, paths in scan_image_folder(WEBCAM_DIRECTORY).items():
            shuffled_paths = rng.sample(paths, len(paths))
            support_paths[label] = shuffled_paths[:5]
            test_paths[label] = shuffled_paths[5:]
        support_directory = write_image_folder(support_paths, arguments.work / "shots")
        test_directory = write_image_folder(test_paths, arguments.work / "test")
        model_directory = arguments.work / f"source only-{seed}"
        for method in arguments.methods or ["auto"]:
            result = edgeadapt.fit(
                support_directory, model_directory, out=bundle, method=method, seed=seed
            )
            evaluation = edgeadapt.evaluate(bundle, data=test_directory, backend="cpu")
            print(
                f"{seed} {method} balanced accuracy {evaluation.balanced_accuracy:.1%}, "
                f"{result.seconds:.0f} s",
                flush=True,
            )


def compare_methods_on_pacs(arguments: argparse.Namespace, streams: Sequence[StreamConfig]) -> None:
    """Run `compare` with 5 shots per class on each domain, and print each method's mean."""
    methods = arguments.methods or ("test-time-bn,tent,lccs" if streams else "all")
    accuracies: dict[str, list[float]] = defaultdict(list)
    durations = defaultdict(list)
    for domain in arguments.domains:
        paths = get_domain_paths(domain)
        result = edgeadapt.compare(
            paths.train,
            paths.test,
            paths.model,
            methods=methods,
            shots=5,
            draws=len(arguments.seeds),
            streams=streams,
        )
        for score in result.methods:
            accuracies[score.method] += [100 * accuracy for accuracy in score.draws]
            durations[score.method].append(score.seconds)
        summaries = [f"{score.method} {score.accuracy:.1%}" for score in result.methods]
        print(domain, ", ".join(summaries), flush=True)
        for stream_score in result.streams:
            print(domain, stream_score, flush=True)
    for method, values in accuracies.items():
        mean_seconds = statistics.fmean(durations[method])
        line = f"{method}: {statistics.fmean(values):.1f}%, {mean_seconds:.0f} s"
        if method != "lccs" and "lccs" in accuracies:
            line += f", {format_paired_gain(values, accuracies['lccs'])} over LCCS"
        print(line)


def measure_pytorch_throughput(data_directory: Path, worker_count: int, is_tuned: bool) -> float:
    """Return the images per second of one epoch, as in PyTorch's transfer learning tutorial.

    Args:
        data_directory: One subdirectory of images per class.
        worker_count: Number of data loader processes.
        is_tuned: Whether to use channels-last memory, and bfloat16 if the CPU supports it.
    """
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.45] * 3, [0.225] * 3),
        ]
    )
    dataset = datasets.ImageFolder(data_directory, transform)
    model = timm.create_model(THROUGHPUT_MODEL, pretrained=True, num_classes=len(dataset.classes))
    memory_format = torch.channels_last if is_tuned else torch.contiguous_format
    model.to(memory_format=memory_format)
    use_bfloat16 = is_tuned and supports_bfloat16(torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    start_time = time.perf_counter()
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=16,
        shuffle=True,
        num_workers=worker_count,
        # With any other start method, each worker would spend seconds importing torch.
        multiprocessing_context="fork" if worker_count else None,
    )
    for images, targets in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=use_bfloat16):
            logits = model(images.contiguous(memory_format=memory_format))
        torch.nn.functional.cross_entropy(logits.float(), targets).backward()
        optimizer.step()
    return len(dataset) / (time.perf_counter() - start_time)


def compare_training_throughput(arguments: argparse.Namespace) -> None:
    """Print the throughput of `train`, with and without progressive resizing."""
    class_paths = scan_image_folder(get_domain_paths("cartoon").train)
    data_directory = write_image_folder(
        {label: paths[:30] for label, paths in class_paths.items()}, arguments.work / "data"
    )

    def measure_best_throughput(is_tuned: bool) -> float:
        return max(
            measure_pytorch_throughput(data_directory, worker_count, is_tuned)
            for worker_count in (0, 2)
        )

    plain_throughput = measure_best_throughput(is_tuned=False)
    tuned_throughput = measure_best_throughput(is_tuned=True)
    print(f"images/s: {plain_throughput:.1f} in a plain loop, {tuned_throughput:.1f} when tuned")
    overrides = {"by default": {}, "all at full size": {"reduced_step_fraction": 0}}
    for name, values in overrides.items():
        with override_hyperparameters(finetune, **values):
            result = edgeadapt.train(
                data_directory, THROUGHPUT_MODEL, out=arguments.work / "trained", epochs=1
            )
        throughput = result.images_per_second
        assert throughput is not None
        print(
            f"{name}: {throughput:.1f} images/s, {throughput / plain_throughput:.2f}x the plain "
            f"loop and {throughput / tuned_throughput:.2f}x the tuned one"
        )


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "office": compare_office_recipes,
    "rbn-shift": plot_rbn_shift,
    "office-shots": measure_office_few_shot,
    "lopsided": measure_imbalanced_target,
    "weak-source": measure_single_source_domain,
    "speed": compare_training_throughput,
    "baselines": partial(compare_methods_on_pacs, streams=[]),
    "streams": partial(
        compare_methods_on_pacs,
        streams=[StreamConfig(32, by_class=True), StreamConfig(128, by_class=True)],
    ),
    "protocol": partial(compare_methods_on_pacs, streams=PROTOCOL_STREAMS),
}


def main() -> None:
    """Run the requested part."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--work", type=Path, help="A directory that keeps the trained models.")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--domains", nargs="+", default=PACS_DOMAINS)
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--size", type=int, default=224, help="The input size, for office.")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments.work = arguments.work or Path(temporary_directory)
        PARTS[arguments.part](arguments)


if __name__ == "__main__":
    main()
