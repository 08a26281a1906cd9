"""The manual agrees with the code: its links, options, API reference and model example."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

import edgeadapt
import edgeadapt_runtime
from edgeadapt.cli import main as edgeadapt_group
from edgeadapt_runtime.cli import main as runtime_group
from runtime_fixtures import REPOSITORY_ROOT, generate_images
from support.datasets import normalize_images, write_class_directories

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = [
    *(REPOSITORY_ROOT / name for name in ("README.md", "CHANGELOG.md", "runtime/README.md")),
    *sorted(DOCS_DIRECTORY.rglob("*.md")),
]
COMMANDS = {
    f"{program} {name}": command
    for program, group in (("edgeadapt", edgeadapt_group), ("edgeadapt-runtime", runtime_group))
    for name, command in group.commands.items()
}


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), flags=re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_flags(command):
    return {flag for option in command.params for flag in option.opts if flag.startswith("--")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = read_prose(REPOSITORY_ROOT / "README.md")
    page_names = [page.name for page in DOCS_DIRECTORY.glob("*.md")]
    assert [name for name in page_names if f"(docs/{name})" not in readme] == []


def test_example_commands_use_existing_options():
    pattern = r"(?:^    |&& )(edgeadapt(?:-runtime)? \w+)([^&#\n]*)"
    examples = [match for page in PAGES for match in re.findall(pattern, read_prose(page), re.M)]
    assert examples
    for name, arguments in examples:
        assert set(re.findall(r"--[\w-]+", arguments)) <= list_flags(COMMANDS[name]), name


def test_manual_mentions_every_option():
    manual = "\n".join(read_prose(page) for page in PAGES if page.name != "CHANGELOG.md")
    flags = set().union(*map(list_flags, COMMANDS.values()))
    assert flags - set(re.findall(r"--[\w-]+", manual)) == set()


def test_api_reference_is_current():
    script = runpy.run_path(str(REPOSITORY_ROOT / "scripts" / "generate_api_reference.py"))
    actual = (DOCS_DIRECTORY / "api.md").read_text("utf-8")
    assert actual == script["generate_reference"](), "Run scripts/generate_api_reference.py."


def test_api_reference_has_one_entry_per_public_name():
    entries = re.findall(r"^### `(\w+)`$", read_prose(DOCS_DIRECTORY / "api.md"), flags=re.M)
    assert len(entries) == len({entry.lower() for entry in entries})  # Anchors ignore case.
    assert {*edgeadapt.__all__, *edgeadapt_runtime.__all__} - set(entries) == {"__version__"}


def test_model_directory_example_reproduces_source_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source_model = torchvision.models.resnet18(num_classes=2).eval()
    torch.save(source_model.state_dict(), "best.pt")
    page = (DOCS_DIRECTORY / "models.md").read_text("utf-8")
    example = re.search(r"## Making a model directory.*?```python\n(.*?)```", page, re.S)[1]
    namespace = {}
    exec(example, namespace)

    # Shots of a single class adapt nothing, so the bundle must match the source model.
    support = write_class_directories(Path("shots"), {"busy": 2})
    result = edgeadapt.fit(support, "my-model", method="lccs", device="cpu")

    assert result.labels == ["busy", "free"]
    assert result.assumed == []
    input_config = namespace["config"]["pretrained_cfg"]
    images = generate_images(0, 2, 1, input_config["input_size"][-1])
    with torch.no_grad():
        logits = source_model(normalize_images(images, input_config["mean"], input_config["std"]))
    with edgeadapt_runtime.Classifier(result.bundle, color="rgb", backend="cpu") as classifier:
        scores = [prediction.scores for prediction in classifier.predict_batch(images)]
    np.testing.assert_allclose(scores, logits.softmax(1).numpy(), atol=1e-4)
