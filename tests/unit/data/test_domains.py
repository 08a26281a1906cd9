"""Scanning the source domains of `train`."""

from edgeadapt.data.domains import scan_domains
from support.datasets import write_class_directories


def test_scan_domains_merges_classes_across_domains(tmp_path):
    directories = [
        write_class_directories(tmp_path / "day", {"car": 10, "empty": 10}),
        write_class_directories(tmp_path / "night", {"Car": 10}, seed=1),
    ]
    dataset = scan_domains(directories, None, None, seed=0)
    assert dataset.labels == ["car", "empty"]
    assert len(dataset.source) == 27
    assert len(dataset.validation) == 3
