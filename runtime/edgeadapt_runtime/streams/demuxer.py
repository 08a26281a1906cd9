"""Read a container's video packets, and detect the data loss that the container reveals."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgeadapt_runtime.utils.imports import import_av

# A header's duration can be slightly too long, for example after a cut between key frames.
_DURATION_TOLERANCE_SECONDS = 1.0
_DEFAULT_FRAME_RATE = 25
# A longer gap before a key frame is taken as a pause between recordings.
_MAX_LOSS_SECONDS = 1.0
# An upper bound on the headers between two packets of a Matroska or FLV file.
_MAX_FRAMING_BYTES = 256


@dataclass(frozen=True)
class VideoPacket:
    """The compressed data of one frame or field.

    Attributes:
        data: The PyAV packet, or None if its data is corrupt or lost.
        timestamp: The presentation time in seconds, or None if the container has no reliable one.
        duration: The duration in seconds.
        is_key_frame: Whether the container marks the packet as a point where decoding can start.
        is_skipped: Whether the frame rate limit leaves the packet undecoded.
    """

    data: Any
    timestamp: float | None
    duration: float
    is_key_frame: bool = False
    is_skipped: bool = False


class Demuxer:
    """An iterable of the packets of one video stream, in decoding order.

    Args:
        container: A PyAV input container.
        stream: One of its video streams.
        path: The container's file, or None for a network stream.

    Attributes:
        has_only_decoding_times: Whether the timestamps are decoding times, as in AVI.
        has_all_timestamps: Whether the format stores the presentation time of every frame.
        error: The FFmpeg error that ended the iteration, if any.
    """

    def __init__(self, container: Any, stream: Any, path: Path | None) -> None:
        self._format_name: str = container.format.name.partition(",")[0]
        self.has_only_decoding_times = self._format_name == "avi"
        # A raw H.264 or HEVC stream has no timestamps, and FFmpeg's guesses are out of order.
        self._is_raw = bool(container.format.flags & import_av().format.Flags.no_timestamps.value)
        self.has_all_timestamps = not self._is_raw and self._format_name not in ("avi", "mpeg")
        self.error: Exception | None = None
        self._container = container
        self._stream = stream
        self._path = path
        # The latest end time of any packet so far, audio included.
        self._demuxed_seconds = 0.0

    def __iter__(self) -> Iterator[VideoPacket]:
        packets = self._read_packets()
        if self._format_name in ("mpegts", "hls"):
            return _discard_packets_at_continuity_errors(packets)
        packets = (_discard_data(item) if _is_flagged(item) else item for item in packets)
        return _clear_shared_timestamps(packets) if self._format_name == "mpeg" else packets

    def is_truncated(self) -> bool:
        """Return whether the file ended earlier than its headers state. Call it after iterating.

        Only some containers store a duration. FFmpeg estimates the others, so they are not checked.
        """
        if self._format_name == "mov" and self._path and _has_incomplete_box(self._path):
            return True
        header_seconds = 0.0
        if self._format_name in ("mov", "matroska", "flv"):
            header_seconds = (self._container.duration or 0) / 1e6
        elif self._format_name == "avi":
            header_seconds = float(self._stream.frames * (self._stream.time_base or 0))
        return self._demuxed_seconds + _DURATION_TOLERANCE_SECONDS < header_seconds

    def _read_packets(self) -> Iterator[VideoPacket]:
        av = import_av()
        default_duration = 1 / float(self._stream.guessed_rate or _DEFAULT_FRAME_RATE)
        gap_detector = _GapDetector() if self._format_name in ("matroska", "flv") else None
        try:
            for data in self._container.demux():
                if not data.size:  # An empty packet would flush the decoder.
                    continue
                time_base = data.time_base or 0
                duration = float((data.duration or 0) * time_base)
                ticks = data.dts if data.pts is None else data.pts
                if ticks is not None:
                    end_time = float(ticks * time_base) + duration
                    self._demuxed_seconds = max(self._demuxed_seconds, end_time)
                if gap_detector:
                    gap_detector.record_bytes(data)
                if data.stream.index != self._stream.index:
                    continue
                ticks = data.dts if self.has_only_decoding_times else data.pts
                timestamp = (
                    float(ticks * time_base) if ticks is not None and not self._is_raw else None
                )
                packet = VideoPacket(
                    data, timestamp, duration or default_duration, data.is_keyframe
                )
                if gap_detector and gap_detector.is_after_gap(packet):
                    yield VideoPacket(None, None, packet.duration)
                yield packet
        except av.FFmpegError as error:
            self.error = error


class _GapDetector:
    """Detects where FFmpeg skipped an unparsable range of a file, which it reports only in its log.

    A gap in time alone is a variable frame rate, and a gap in bytes alone is padding.
    """

    def __init__(self) -> None:
        self._end_position: int | None = None
        self._max_skipped_bytes = 0
        self._end_time: float | None = None

    def record_bytes(self, data: Any) -> None:
        """Record the byte range of a PyAV packet of any stream."""
        position = data.pos or 0
        end_position = position if self._end_position is None else self._end_position
        self._max_skipped_bytes = max(self._max_skipped_bytes, position - end_position)
        # Packets of one laced block share a position, and an alpha plane is stored as side data.
        size = data.size + sum(side_data.data_size for side_data in data.iter_sidedata())
        self._end_position = max(position, end_position) + size

    def is_after_gap(self, packet: VideoPacket) -> bool:
        """Return whether both bytes and time are missing since the previous video packet."""
        has_byte_gap = self._max_skipped_bytes > _MAX_FRAMING_BYTES
        self._max_skipped_bytes = 0
        if packet.timestamp is None:
            return False
        end_time = packet.timestamp if self._end_time is None else self._end_time
        self._end_time = max(end_time, packet.timestamp + packet.duration)
        return has_byte_gap and packet.timestamp - end_time > packet.duration / 2


def _is_flagged(packet: VideoPacket) -> bool:
    return packet.data is not None and bool(packet.data.is_corrupt)


def _discard_data(packet: VideoPacket) -> VideoPacket:
    return replace(packet, data=None)


def _discard_packets_at_continuity_errors(packets: Iterator[VideoPacket]) -> Iterator[VideoPacket]:
    """Discard the packets of a transport stream in which its continuity counter jumps.

    FFmpeg's parser is one packet behind the demuxer, so it flags the packet before the affected
    one.
    """
    affected_packet = None
    is_affected = False
    for packet in packets:
        if affected_packet:
            is_intact = _is_segment_boundary(affected_packet, packet)
            yield affected_packet if is_intact else _discard_data(affected_packet)
        affected_packet = packet if is_affected else None
        is_affected = _is_flagged(packet)
        if not affected_packet:
            yield packet
    if affected_packet:
        yield _discard_data(affected_packet)


def _is_segment_boundary(packet: VideoPacket, next_packet: VideoPacket) -> bool:
    """Return whether a continuity error between two packets can be due to concatenation alone.

    A segment starts with a key frame. Its clock continues the previous one's or is unrelated to it,
    whereas lost frames leave a short gap.
    """
    ticks = (next_packet.data.dts or 0) - (packet.data.dts or 0)
    gap = float(ticks * packet.data.time_base) - packet.duration
    return next_packet.is_key_frame and not packet.duration / 2 < gap < _MAX_LOSS_SECONDS


def _clear_shared_timestamps(packets: Iterator[VideoPacket]) -> Iterator[VideoPacket]:
    """Clear each timestamp that FFmpeg assigned to consecutive packets of a program stream.

    It is correct for only one of them.
    """
    previous_timestamp = None
    for packet, next_packet in itertools.pairwise(itertools.chain(packets, [None])):
        assert packet is not None
        is_shared = packet.timestamp in (previous_timestamp, next_packet and next_packet.timestamp)
        previous_timestamp = packet.timestamp
        yield replace(packet, timestamp=None) if is_shared else packet


def _has_incomplete_box(path: Path) -> bool:
    """Return whether an MP4 file ends inside its media data, or before a fragment's data.

    A fragmented file has no total duration to compare with.
    """
    if not path.is_file():  # A named pipe cannot be read again.
        return False
    with path.open("rb") as file:
        file_size = file.seek(0, os.SEEK_END)
        position = 0
        box_type = b""
        while position + 8 <= file_size:
            file.seek(position)
            header = file.read(16)
            box_type = header[4:8]
            box_size = int.from_bytes(header[:4], "big")
            if box_size == 1:  # A 64-bit size follows the type.
                box_size = int.from_bytes(header[8:], "big")
            if box_size < 8:  # A size of 0 means that the box extends to the end of the file.
                return False
            position += box_size
    return box_type == b"moof" or (box_type == b"mdat" and position > file_size)
