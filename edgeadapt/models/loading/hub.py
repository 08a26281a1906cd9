"""Locate pretrained models on Hugging Face, without the client's slow retries."""

from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from timm.models import PretrainedCfg

from edgeadapt.models.loading.model_spec import CONFIG_FILE, PROCESSOR_FILES, WEIGHT_FILES
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.text import summarize_error

# HF_HUB_ETAG_TIMEOUT is sometimes set to years, which overflows a socket's timeout.
_MAX_TIMEOUT_SECONDS = 60


class DownloadError(EdgeAdaptError):
    """Pretrained weights cannot be downloaded. `cause` summarizes the underlying error."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def download_config(name: str) -> Path:
    """Download the `config.json` of OWNER/NAME[@REVISION], unless it is cached.

    Returns:
        The cache directory of the repository's commit.

    Raises:
        DownloadError: If the hub cannot be reached.
        EdgeAdaptError: If there is no such repository, or it has no config.
    """
    repository, _, revision = name.partition("@")
    path = _download_first_file(repository, revision or None, [CONFIG_FILE])
    if path is None:
        raise EdgeAdaptError(
            f"The repository {name} has no {CONFIG_FILE}. Choose a transformers or timm model."
        )
    return path.parent


def download_model_files(name: str, directory: Path, *, needs_processor: bool) -> None:
    """Add the weights and the image processor's config to the result of `download_config`."""
    repository = name.partition("@")[0]
    commit = directory.name
    if needs_processor:
        _download_first_file(repository, commit, PROCESSOR_FILES)
    if _download_first_file(repository, commit, WEIGHT_FILES) is None:
        raise EdgeAdaptError(
            f"The repository {name} has neither {' nor '.join(WEIGHT_FILES)}. Choose one with "
            "PyTorch weights in a single file."
        )


def _download_first_file(
    repository: str, revision: str | None, file_names: Sequence[str]
) -> Path | None:
    """Return the first of `file_names` that is cached, or else that the repository has."""
    try:
        unknown_names = []
        for file_name in file_names:
            path = huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision)
            if isinstance(path, str):
                return Path(path)
            if path is None:  # Any other value records that the file does not exist.
                unknown_names.append(file_name)
        for file_name in unknown_names:
            _check_reachable(repository, revision, file_name)
            try:
                return Path(
                    huggingface_hub.hf_hub_download(repository, file_name, revision=revision)
                )
            except hub_errors.EntryNotFoundError as error:
                if isinstance(error, hub_errors.LocalEntryNotFoundError):  # A connection error.
                    raise
    except (
        hub_errors.RepositoryNotFoundError,
        hub_errors.RevisionNotFoundError,
        hub_errors.HFValidationError,
    ) as error:
        raise EdgeAdaptError(
            f"{repository!r} is neither an existing path nor a Hugging Face model that you can "
            f"access ({summarize_error(error)}). Check the name, or log in: hf auth login"
        ) from error
    except Exception as error:  # The HTTP client's exceptions share no narrower base.
        cause = summarize_error(error)
        raise DownloadError(
            f"{repository!r} is not an existing path, and cannot be downloaded: {cause}. Check the "
            "name and the network, or download the repository on another machine and pass its "
            f"directory as {format_option('model')}.",
            cause,
        ) from error
    return None


def locate_weights(config: PretrainedCfg) -> dict[str, Any]:
    """Return the `pretrained_cfg_overlay` that loads cached weights with no network request.

    If the weights are not cached, the overlay is empty, and one request checks that the hub can be
    reached. timm would otherwise retry each of two file names for more than 20 seconds.

    Raises:
        Exception: The HTTP client's error, if the weights are neither cached nor reachable.
    """
    if not config.hf_hub_id or config.hf_hub_filename:
        return {}
    repository, _, revision = config.hf_hub_id.partition("@")
    for file_name in WEIGHT_FILES:
        path = huggingface_hub.try_to_load_from_cache(
            repository, file_name, revision=revision or None
        )
        if isinstance(path, str):
            # `config.custom_load` applies to the file at `config.url`, not to the hub's copy.
            return {"file": path, "custom_load": False}
    _check_reachable(repository, revision or None, WEIGHT_FILES[0])
    return {}


def _check_reachable(repository: str, revision: str | None, file_name: str) -> None:
    """Send one request for a file's metadata, and raise the client's error if that fails."""
    url = huggingface_hub.hf_hub_url(repository, file_name, revision=revision)
    timeout = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=timeout)
    except hub_errors.HfHubHTTPError as error:
        # The download reports a missing file, and waits out a rate limit.
        if error.response.status_code not in (HTTPStatus.NOT_FOUND, HTTPStatus.TOO_MANY_REQUESTS):
            raise
