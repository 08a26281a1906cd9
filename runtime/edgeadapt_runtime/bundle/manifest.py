"""Read and write `manifest.json`, which lists a bundle's model variants."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgeadapt_runtime.bundle.checksum import read_stored_checksum, read_verified_metadata
from edgeadapt_runtime.bundle.metadata import ModelMetadata
from edgeadapt_runtime.bundle.schema import (
    FORMAT_KEY,
    FORMAT_VERSION,
    MANIFEST_FILE,
    MODEL_FILES,
    check_format_version,
    create_damaged_bundle_error,
)
from edgeadapt_runtime.errors import BundleError

# Deployed runtimes reject a variant that has any other key, so a new key needs a new format.
_VARIANT_KEYS = {"seal", "check", "engine"}


@dataclass(frozen=True)
class Variant:
    """One model file of a bundle, with its manifest entry.

    Attributes:
        name: A key of `MODEL_FILES`.
        path: The ONNX file.
        checksum: The hexadecimal SHA-256 that the file must have.
        check: The stored result of the parity check or accuracy gate that the variant passed.
        engine: The stored checksum and build target of its TensorRT engine, if it has one.
    """

    name: str
    path: Path
    checksum: str
    check: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] | None = None

    def verify(self) -> ModelMetadata:
        """Hash the whole file and return its metadata.

        Raises:
            BundleError: The file is missing, corrupt, or not the one in the manifest.
        """
        self.check_stored_checksum()
        return ModelMetadata.from_json(read_verified_metadata(self.path, self.checksum), self.path)

    def check_stored_checksum(self) -> None:
        """Raise `BundleError` unless the file's trailer has `checksum`. Nothing is hashed."""
        if read_stored_checksum(self.path) != self.checksum:
            raise create_damaged_bundle_error(
                self.path, "is not the file that the manifest records"
            )

    def to_json(self) -> dict[str, Any]:
        """Return the variant's manifest entry."""
        return {"seal": self.checksum, "check": self.check, "engine": self.engine}

    @classmethod
    def from_json(cls, entry: Any, name: str, path: Path) -> Variant:
        """Parse the manifest `entry` of the variant `name`, whose model file is `path`.

        Raises:
            KeyError: The entry has no checksum.
            TypeError: The entry has an unknown key, or a value of the wrong type.
        """
        if not isinstance(entry, dict) or not entry.keys() <= _VARIANT_KEYS:
            raise TypeError(f"variant {name} must be an object with keys {sorted(_VARIANT_KEYS)}")
        checksum = entry["seal"]
        check = entry.get("check", {})
        engine = entry.get("engine")
        if not (
            isinstance(checksum, str)
            and isinstance(check, dict)
            and isinstance(engine, dict | None)
        ):
            raise TypeError(f"variant {name} has a value of the wrong type")
        return cls(name, path, checksum, check, engine)


def read_variants(bundle: str | os.PathLike[str]) -> dict[str, Variant]:
    """Return the variants of a bundle by name.

    Args:
        bundle: A bundle directory, or one model file. Without a manifest there is one variant.

    Raises:
        BundleError: `bundle` is missing, damaged, not a bundle, or of a newer format.
    """
    path = Path(bundle)
    if not path.exists():
        raise BundleError(f"There is no bundle at {path}. Check the path, or run `edgeadapt fit`.")
    if (path / MANIFEST_FILE).is_file():
        return _read_manifest(path)
    if path.is_dir():
        path = path / MODEL_FILES["fp32"]
        if not path.exists():
            raise BundleError(
                f"{bundle} is not a bundle: it has no {path.name}. "
                "Specify the directory that `edgeadapt fit` wrote."
            )
    elif path.suffix != ".onnx":
        raise BundleError(
            f"{path} is not a bundle. "
            "Pass the bundle directory or its model.onnx as the first argument."
        )
    checksum = read_stored_checksum(path)
    name = ModelMetadata.from_json(read_verified_metadata(path, checksum), path).variant
    return {name: Variant(name, path, checksum)}


def write_manifest(bundle_directory: Path, variants: Mapping[str, Variant]) -> None:
    """Write `manifest.json` in `bundle_directory`, listing `variants` by name."""
    entries = {name: variant.to_json() for name, variant in sorted(variants.items())}
    text = json.dumps({FORMAT_KEY: FORMAT_VERSION, "variants": entries}, indent=2)
    (bundle_directory / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")


def _read_manifest(bundle_directory: Path) -> dict[str, Variant]:
    manifest_path = bundle_directory / MANIFEST_FILE
    try:
        manifest = json.loads(manifest_path.read_bytes())
        check_format_version(manifest[FORMAT_KEY], bundle_directory)
        entries = manifest["variants"]
        # File names never come from the manifest, so it cannot point outside the bundle.
        variants = {
            name: Variant.from_json(entries[name], name, bundle_directory / file_name)
            for name, file_name in MODEL_FILES.items()
            if name in entries
        }
        fp32_variant = variants["fp32"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise create_damaged_bundle_error(manifest_path, "is not a valid manifest") from error
    # The other variants derive from the fp32 file, so they are stale if it was replaced.
    fp32_variant.check_stored_checksum()
    return variants
