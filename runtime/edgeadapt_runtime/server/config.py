"""The server's configuration file: its keys, their defaults and their validation."""

import codecs
import contextlib
import ipaddress
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import SplitResult, urlsplit

from edgeadapt_runtime.backends.registry import BACKEND_CHOICES
from edgeadapt_runtime.bundle.schema import PRECISIONS
from edgeadapt_runtime.errors import EdgeAdaptError, format_os_error
from edgeadapt_runtime.image.regions import Regions
from edgeadapt_runtime.server.toml_schema import (
    InvalidKeyError,
    Parser,
    create_choice_parser,
    create_mapping_parser,
    create_number_parser,
    create_table_parser,
    parse_boolean,
    parse_path,
    parse_string,
    parse_table,
)
from edgeadapt_runtime.streams.sources import check_source_name, is_camera_or_url
from edgeadapt_runtime.streams.tls import check_ca_file
from edgeadapt_runtime.utils.imports import import_extra

# The name of the only camera of `serve BUNDLE`.
DEFAULT_CAMERA_NAME = "default"
_MAX_FILE_BYTES = 16 << 20
_MAX_NAME_LENGTH = 100
_SECONDS_PER_DAY = 86_400
# A URL whose first /, # or ? follows a colon and text that is not a port, and precedes an @.
_SPLIT_PASSWORD_PATTERN = re.compile(r"\w+://[^:/#?@\[]*:(?!\d*[/?])[^/#?@]*[/#?].*@")
_DEFAULT_QUEUE_DIRECTORY = Path(".queue")
_PASSWORD_HINT = "In a password, write /, #, ? and a space as %2F, %23, %3F and %20."
_parse_score = create_number_parser(0, 1)


@contextlib.contextmanager
def _report_as_invalid_value() -> Iterator[None]:
    try:
        yield
    except (EdgeAdaptError, OSError) as error:
        raise ValueError(f"is invalid: {describe_error(error)}") from None


def _parse_regions(value: Any, directory: Path) -> Regions:
    with _report_as_invalid_value():
        return Regions.load(parse_path(value, directory))


def _parse_ca_file(value: Any, directory: Path) -> Path:
    path = parse_path(value, directory)
    with _report_as_invalid_value():
        check_ca_file(path)
    return path


def _parse_source(value: Any, directory: Path) -> str:
    source = f"camera:{value}" if type(value) is int else parse_string(value, directory)
    with _report_as_invalid_value():
        if is_camera_or_url(source):
            check_source_name(source)
            if _SPLIT_PASSWORD_PATTERN.match(source):
                raise ValueError(f"has an unescaped character in its password. {_PASSWORD_HINT}")
            return source
        path = parse_path(source, directory)
        if not path.is_file():
            # The value is omitted, because a malformed URL would not be redacted.
            raise ValueError(f"must be a URL, a camera, or a video file relative to {directory}.")
    return str(path)


def _parse_threshold(value: Any, directory: Path) -> float | dict[str, float]:
    parser = create_mapping_parser(_parse_score) if isinstance(value, dict) else _parse_score
    return parser(value, directory)


def _parse_token(value: Any, directory: Path) -> str:
    if not re.fullmatch(r"[!-~]+", parse_string(value, directory)):
        raise ValueError("must consist of printable ASCII characters, without spaces.")
    return value


def _parse_topic(value: Any, directory: Path) -> str:
    if not re.fullmatch(r"[\w-]+(/[\w-]+)*", parse_string(value, directory), re.ASCII):
        raise ValueError(f"must consist of letters, digits, _ and -, joined by /, got {value!r}.")
    return value


def _create_url_parser(*schemes: str) -> Parser:
    def parse(value: Any, directory: Path) -> SplitResult:
        text = parse_string(value, directory)
        with contextlib.suppress(ValueError):
            url = urlsplit(text)
            # An unescaped / or ? in a password would make the user name the host.
            is_login_split = not url.username and url.port is not None and "@" in text
            is_complete = url.hostname and url.port != 0 and not is_login_split
            if url.scheme in schemes and is_complete and re.fullmatch(r"[!-~]+", text):
                return url
        raise ValueError(
            # The form is separate from the scheme, or it would be redacted as a URL's login.
            f"must have the form [USER:PASSWORD@]HOST[:PORT], after {schemes[0]}:// or, for TLS, "
            f"{schemes[1]}://. {_PASSWORD_HINT}"
        )

    return parse


def _check_tls_scheme(url: SplitResult, ca_file: Path | None, tls_scheme: str) -> None:
    if ca_file and url.scheme != tls_scheme:
        raise InvalidKeyError(
            f"must have the scheme {tls_scheme}, because ca_file is set. With {url.scheme}, the "
            "credentials and the events would be sent unencrypted.",
            "url",
        )


@dataclass(frozen=True)
class HttpConfig:
    """The `[http]` table. docs/server.md describes the keys of every table."""

    host: Annotated[str, parse_string] = "127.0.0.1"
    port: Annotated[int, create_number_parser(0, 65535, integer=True)] = 8080
    token: Annotated[str | None, _parse_token] = field(default=None, repr=False)
    max_request_mb: Annotated[float, create_number_parser(0.001, 1000)] = 16
    max_requests_per_second: Annotated[float, create_number_parser(1, 1_000_000)] = 1000

    def __post_init__(self) -> None:
        if self.token is None and not is_loopback_host(self.host):
            raise InvalidKeyError(f"is required, because {self.host} is not loopback.", "token")


@dataclass(frozen=True)
class MqttConfig:
    """The `[mqtt]` table."""

    url: Annotated[SplitResult, _create_url_parser("mqtt", "mqtts")] = field(repr=False)
    ca_file: Annotated[Path | None, _parse_ca_file] = None
    topic_prefix: Annotated[str, _parse_topic] = "edgeadapt"
    discovery: Annotated[bool, parse_boolean] = True
    discovery_prefix: Annotated[str, _parse_topic] = "homeassistant"

    def __post_init__(self) -> None:
        _check_tls_scheme(self.url, self.ca_file, "mqtts")


@dataclass(frozen=True)
class WebhookConfig:
    """The `[webhook]` table."""

    url: Annotated[SplitResult, _create_url_parser("http", "https")] = field(repr=False)
    ca_file: Annotated[Path | None, _parse_ca_file] = None
    token: Annotated[str | None, _parse_token] = field(default=None, repr=False)

    def __post_init__(self) -> None:
        _check_tls_scheme(self.url, self.ca_file, "https")


@dataclass(frozen=True)
class QueueConfig:
    """The `[queue]` table."""

    max_events: Annotated[int, create_number_parser(1, 1_000_000, integer=True)] = 10_000
    directory: Annotated[Path, parse_path] = _DEFAULT_QUEUE_DIRECTORY


@dataclass(frozen=True)
class InferenceConfig:
    """The `[inference]` table."""

    backend: Annotated[str, create_choice_parser(BACKEND_CHOICES)] = "auto"
    precision: Annotated[str, create_choice_parser(PRECISIONS)] = "auto"
    threads: Annotated[int | None, create_number_parser(1, 1024, integer=True)] = None


@dataclass(frozen=True)
class CameraConfig:
    """A `[cameras.NAME]` table. A camera without a `source` receives its frames over HTTP."""

    bundle: Annotated[Path, parse_path]
    source: Annotated[str | None, _parse_source] = field(default=None, repr=False)
    regions: Annotated[Regions | None, _parse_regions] = None
    fps: Annotated[float, create_number_parser(0.0001, 1000)] = 1
    timeout: Annotated[float, create_number_parser(0.1, 3600)] = 5
    ca_file: Annotated[Path | None, _parse_ca_file] = None
    event_frames: Annotated[int, create_number_parser(1, 1_000_000, integer=True)] = 3
    event_seconds: Annotated[float, create_number_parser(0, _SECONDS_PER_DAY)] = 0
    threshold: Annotated[float | Mapping[str, float], _parse_threshold] = 0
    detect_covered: Annotated[bool, parse_boolean] = True
    workspace: Annotated[Path | None, parse_path] = None
    save_below: Annotated[float, _parse_score] = 0.8
    save_interval: Annotated[float, create_number_parser(0, _SECONDS_PER_DAY)] = 60
    save_quota_mb: Annotated[float, create_number_parser(0.001, 1_000_000)] = 200

    @property
    def region_names(self) -> list[str | None]:
        """The keys of a frame's results: the region names, or None for the whole frame."""
        return [*self.regions.boxes] if self.regions else [None]


@dataclass(frozen=True)
class ServerConfig:
    """The whole file."""

    cameras: Annotated[
        Mapping[str, CameraConfig], create_mapping_parser(create_table_parser(CameraConfig))
    ]
    http: Annotated[HttpConfig, create_table_parser(HttpConfig)] = field(default_factory=HttpConfig)
    mqtt: Annotated[MqttConfig | None, create_table_parser(MqttConfig)] = None
    webhook: Annotated[WebhookConfig | None, create_table_parser(WebhookConfig)] = None
    queue: Annotated[QueueConfig, create_table_parser(QueueConfig)] = QueueConfig()
    inference: Annotated[InferenceConfig, create_table_parser(InferenceConfig)] = InferenceConfig()

    def __post_init__(self) -> None:
        if not self.cameras:
            raise InvalidKeyError("must have at least one [cameras.NAME] table.", "cameras")
        for name in self.cameras:
            # HTTP clients remove the path segments . and .. from a URL.
            if not name.strip(". ") or len(name) > _MAX_NAME_LENGTH:
                requirement = f"must be 1 to {_MAX_NAME_LENGTH} characters long, and not only dots."
                raise InvalidKeyError(requirement, "cameras", name)


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def describe_error(error: Exception) -> str:
    """Return the one-line message of an `EdgeAdaptError` or an `OSError`."""
    return format_os_error(error) if isinstance(error, OSError) else str(error)


def is_bundle_path(path: Path) -> bool:
    """Return whether the argument of `serve` is a bundle, and not a configuration file."""
    return path.is_dir() or path.suffix.lower() == ".onnx"


def load_config(path: Path) -> ServerConfig:
    """Read a configuration file, or create the configuration that serves the bundle at `path`.

    Raises:
        EdgeAdaptError: The file is missing or invalid. The message names the key.
    """
    if is_bundle_path(path):
        return ServerConfig({DEFAULT_CAMERA_NAME: CameraConfig(path)})
    try:
        config = parse_table(ServerConfig, read_toml_file(path), path.absolute().parent)
    except InvalidKeyError as error:
        raise EdgeAdaptError(f"{path}: {error}") from None
    # Servers whose files are in one directory must not share a queue.
    queue_directory = path.absolute().parent / config.queue.directory / path.stem
    return replace(config, queue=replace(config.queue, directory=queue_directory))


def read_toml_file(path: Path) -> dict[str, Any]:
    """Parse a TOML file in UTF-8, or in UTF-16 with a byte order mark, or raise EdgeAdaptError."""
    toml = import_extra("tomllib" if sys.version_info >= (3, 11) else "tomli", "server")
    if not path.exists():
        raise EdgeAdaptError(f"There is no configuration file or bundle at {path}. Check the path.")
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise EdgeAdaptError(f"{path} exceeds the limit of {_MAX_FILE_BYTES >> 20} MB.")
    try:
        return toml.loads(content.decode(detect_encoding(content)))
    except UnicodeDecodeError:
        raise EdgeAdaptError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise EdgeAdaptError(
            f"{path} is not valid TOML: {error}. A string, and a camera name with a space, need "
            "quotes: single quotes if there is a backslash."
        ) from None


def detect_encoding(content: bytes) -> str:
    """Return the codec that decodes a configuration file and removes its byte order mark."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_utf16 else "utf-8-sig"
