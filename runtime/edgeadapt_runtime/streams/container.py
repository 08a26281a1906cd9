"""Open a video file or a URL as a PyAV input container."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from edgeadapt_runtime.errors import StreamError
from edgeadapt_runtime.utils.imports import import_av

# FFmpeg takes a restart of the timestamps for a wraparound, and would add 26.5 hours.
_COMMON_OPTIONS = {"correct_ts_overflow": "0"}
_NETWORK_OPTIONS = {
    # UDP loses packets, which corrupts frames, and needs ports that firewalls block.
    "rtsp_flags": "prefer_tcp",
    "allowed_media_types": "video",
    # By default, FFmpeg probes five seconds of a stream before it returns a frame.
    "analyzeduration": "100000",
    "fpsprobesize": "0",
    # For every scheme, because an http URL can redirect to https.
    "tls_verify": "1",
}
_SECURE_HLS_PATTERN = re.compile(r"https://[^?]*\.m3u8(\?.*)?", re.I)


class UnsupportedSourceError(StreamError):
    """The source's name is invalid or unsupported, so retrying the connection cannot succeed."""


def open_file(path: Path, name: str) -> Any:
    """Open a video file, or raise a StreamError that refers to it by `name`."""
    try:
        # An absolute path, so that FFmpeg cannot parse the start of a file name as a protocol.
        return _open_container(str(path.absolute()), {})
    except import_av().FFmpegError as error:
        reason = describe_ffmpeg_error(error)
    advice = f"For a camera, use camera:{path}" if name.isdecimal() else "Check the file"
    raise StreamError(f"Cannot read {name} as a video: {reason}. {advice}.")


def open_url(url: str, name: str, timeout: float | None, ca_file: str | None) -> Any:
    """Open a network stream.

    Args:
        url: The URL, with a lowercase scheme.
        name: How error messages refer to `url`.
        timeout: The connection and read timeout in seconds.
        ca_file: The PEM certificates to trust instead of the system's.

    Raises:
        StreamError: The stream cannot be opened, or its certificate is not trusted.
    """
    from edgeadapt_runtime.streams import tls  # Imported here, because files do not need ssl.

    av = import_av()
    trusted_file = ca_file or tls.find_system_ca_file()
    # If the URL's host fails verification, a pinned certificate is retried with its own name.
    pinned_name = None
    while True:
        try:
            return _connect(url, timeout, trusted_file, pinned_name)
        except av.error.ProtocolNotFoundError:
            break
        except av.FFmpegError as error:
            reason = describe_ffmpeg_error(error)
            is_timeout = isinstance(error, av.ExitError)
        # The rest is outside the handler: FFmpeg's error has the password, and would be chained.
        advice = f"{reason}. Check the URL and the credentials"
        if not is_timeout and not pinned_name:
            if ca_file and (pinned_name := tls.find_pinned_name(url, ca_file, timeout)):
                continue
            advice = tls.describe_certificate_error(url, trusted_file, timeout) or advice
        raise StreamError(f"Cannot open {name}: {advice}.")
    scheme = url.partition(":")[0]
    raise UnsupportedSourceError(
        f"Cannot open {name}: this build of PyAV lacks the {scheme} protocol. Relay the stream as "
        f"RTSP, or build PyAV against an FFmpeg that has {scheme}."
    )


def describe_ffmpeg_error(error: Any) -> str:
    """Return the cause of an FFmpeg error, without the URL that its message contains."""
    return "it timed out" if isinstance(error, import_av().ExitError) else str(error.strerror)


def _connect(url: str, timeout: float | None, ca_file: str | None, pinned_name: str | None) -> Any:
    if _SECURE_HLS_PATTERN.fullmatch(url):
        from edgeadapt_runtime.streams.hls import HlsDownloader
        from edgeadapt_runtime.streams.tls import create_tls_context

        context = create_tls_context(ca_file, checks_hostname=pinned_name is None)
        # Persistent connections work only with FFmpeg's own HTTP client.
        options = _NETWORK_OPTIONS | {"http_persistent": "0", "http_multiple": "0"}
        downloader = HlsDownloader(context, timeout)
        return _open_container(url, options, timeout=timeout, io_open=downloader, format="hls")
    tls_options = {"ca_file": ca_file, "verifyhost": pinned_name}
    options = _NETWORK_OPTIONS | {key: value for key, value in tls_options.items() if value}
    return _open_container(url, options, timeout=timeout)


def _open_container(location: str, options: dict[str, str], **arguments: Any) -> Any:
    av = import_av()
    # Before PyAV 19, which does not support Python 3.10, a tag that is not UTF-8 is an error.
    if int(av.__version__.partition(".")[0]) < 19:
        arguments["metadata_errors"] = "replace"
    return av.open(location, options=_COMMON_OPTIONS | options, **arguments)
