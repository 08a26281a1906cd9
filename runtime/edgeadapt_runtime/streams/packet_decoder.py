"""Decode packets to frames, skipping those that are corrupt or are predicted from corrupt data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from edgeadapt_runtime.streams.clock import VideoClock
from edgeadapt_runtime.streams.demuxer import VideoPacket
from edgeadapt_runtime.utils.imports import import_av

# The most frames that H.264 and HEVC can reorder.
_MAX_REORDER_DEPTH = 16
_B_PICTURE_TYPE = 3


class TimedFrame(NamedTuple):
    """A PyAV frame, its time since the first frame, and its packet's timestamp, in seconds."""

    frame: Any
    time: float
    timestamp: float | None


@dataclass
class _PendingPacket:
    """A packet whose frame the decoder has not returned yet.

    Attributes:
        is_suspect: Whether the packet is corrupt if it produces no frame. An error makes every
            pending packet suspect, because frame threading delays it by several packets.
    """

    timestamp: float | None
    duration: float
    is_recovery_point: bool
    is_lost: bool
    is_suspect: bool = False


class PacketDecoder:
    """Decodes one video stream. After corrupt data, it resumes at the next key frame.

    A decoder flags only the frame in which it found an error, and not the frames predicted from it.
    B-frames are returned before the frame that they are predicted from, so they are held until that
    frame is known to be intact. Such a run of frames, with the one that ends it, is a mini-GOP.

    Args:
        stream: A PyAV video stream.
        holds_b_frames: False returns every frame at once, which avoids latency in a live stream.
        uses_decoding_times: Whether the packets' timestamps are decoding times, as in AVI.

    Attributes:
        skipped_count: The number of frames skipped so far because of damage.
        undecoded_count: The number of frames omitted so far because of `VideoPacket.is_skipped`.
    """

    def __init__(self, stream: Any, *, holds_b_frames: bool, uses_decoding_times: bool) -> None:
        self.skipped_count = 0
        self.undecoded_count = 0
        self._stream = stream
        self._max_group_size = _MAX_REORDER_DEPTH if holds_b_frames else 1
        self._uses_decoding_times = uses_decoding_times
        self._clock = VideoClock()
        # By index in decoding order, which is also the insertion order.
        self._pending_packets: dict[int, _PendingPacket] = {}
        # The indices of the last corrupt packet, and of the last key frame that ended the damage.
        self._damage_index = -1
        self._recovery_index = 0
        self._has_decoded_frame = False
        self._packet_indices = itertools.count()
        self._has_restarted = False

    @property
    def _is_damaged(self) -> bool:
        return self._damage_index >= self._recovery_index

    def decode_packets(self, packets: Iterable[VideoPacket]) -> Iterator[TimedFrame]:
        """Yield each intact frame in presentation order. Skipped packets end at a key frame."""
        for is_skipped, run in itertools.groupby(packets, lambda packet: packet.is_skipped):
            if not is_skipped:
                yield from self._decode_run(run)
                continue
            for packet in run:
                self.undecoded_count += 1
                self._clock.skip(packet.duration)
            self._stream.codec_context.flush_buffers()
            self._has_restarted = True

    def _decode_run(self, packets: Iterable[VideoPacket]) -> Iterator[TimedFrame]:
        """Decode consecutive packets, and then drain the decoder."""
        group: list[tuple[Any, _PendingPacket]] = []
        packet_info = _PendingPacket(None, 0, False, False)
        max_index = 0
        for frame in self._decode_frames(packets):
            if frame.pts is None:
                frame.pts = max_index
            # A second frame from one packet has no timestamp of its own.
            fallback_info = _PendingPacket(None, packet_info.duration, False, False)
            packet_info = self._pending_packets.pop(frame.pts, fallback_info)
            group.append((frame, packet_info))
            max_index = max(max_index, frame.pts)
            is_complete = (
                frame.pict_type != _B_PICTURE_TYPE
                or next(iter(self._pending_packets), max_index) >= max_index
            )
            if is_complete or len(group) == self._max_group_size:
                overdue_index = max_index if is_complete else max_index - _MAX_REORDER_DEPTH
                self._expire_packets(max_index, overdue_index)
                yield from self._release_group(group)
                group = []
        end_index = max(self._pending_packets, default=0) + 1
        self._expire_packets(end_index, end_index)
        yield from self._release_group(group)

    def _decode_frames(self, packets: Iterable[VideoPacket]) -> Iterator[Any]:
        """Yield the decoder's frames, each with the index of its packet as its `pts`."""
        codec = self._stream.codec_context
        # FFmpeg's HEVC decoder drops an invalid frame without raising an error.
        drops_silently = codec.name == "hevc" and codec.skip_frame == "DEFAULT"
        key_timestamp = math.inf
        follows_key_frame = False
        key_frame_count = 0
        for packet, index in zip(packets, self._packet_indices, strict=False):
            # An intra-refresh stream has key packets but no key frames. A file without an index
            # of key frames marks every packet as one.
            is_recovery_point = packet.is_key_frame and not follows_key_frame
            follows_key_frame = packet.is_key_frame
            if packet.is_key_frame and packet.timestamp is not None:
                key_timestamp = packet.timestamp
                key_frame_count += 1
            # Frames that are shown before their key frame are dropped after an ordinary cut.
            is_trailing = (packet.timestamp or 0) >= key_timestamp
            is_leading = packet.timestamp is not None and not is_trailing
            if is_leading and self._has_restarted and key_frame_count == 1:
                self.undecoded_count += 1
                continue
            packet_info = _PendingPacket(
                packet.timestamp, packet.duration, is_recovery_point, is_lost=packet.data is None
            )
            self._pending_packets[index] = packet_info
            if packet.data is not None:
                packet_info.is_suspect = (
                    drops_silently and is_trailing and not packet.data.is_discard
                )
                packet.data.pts = index
                yield from self._decode_data(packet.data)
        yield from self._decode_data(None)

    def _decode_data(self, data: Any) -> list[Any]:
        try:
            return self._stream.decode(data)
        except import_av().FFmpegError:
            for packet_info in self._pending_packets.values():
                packet_info.is_suspect = True
            return []

    def _expire_packets(self, max_index: int, overdue_index: int) -> None:
        """Remove the packets that will not produce a frame, and count those that are damaged.

        An intact packet also produces no frame if it holds a second field, or if `skip_frame` or an
        edit list excludes it.

        Args:
            max_index: Lost packets before this index are removed.
            overdue_index: All packets before this index are removed.
        """
        for index, packet_info in list(self._pending_packets.items()):
            if index >= (max_index if packet_info.is_lost else overdue_index):
                continue
            del self._pending_packets[index]
            if packet_info.is_lost or packet_info.is_suspect:
                self._damage_index = max(self._damage_index, index)
            self.skipped_count += self._is_damaged
            self.undecoded_count += self._has_restarted and not self._is_damaged
            if self._is_damaged or self._has_decoded_frame:
                self._clock.skip(packet_info.duration)

    def _release_group(self, group: list[tuple[Any, _PendingPacket]]) -> Iterator[TimedFrame]:
        corrupt_indices = (frame.pts for frame, _ in group if frame.is_corrupt)
        self._damage_index = max([self._damage_index, *corrupt_indices])
        for frame, packet_info in group:
            self._has_decoded_frame = True
            is_key_frame = frame.key_frame or packet_info.is_recovery_point
            if self._is_damaged and is_key_frame and frame.pts > self._damage_index:
                self._recovery_index = frame.pts
            # After damage, a decoder can return a frame later than the key frame that follows it.
            if self._is_damaged or frame.pts < self._recovery_index:
                self.skipped_count += 1
                self._clock.skip(packet_info.duration)
                continue
            timestamp = packet_info.timestamp
            if self._uses_decoding_times:
                # This is the time of the packet that made the decoder return the frame.
                timestamp = None if frame.dts is None else float(frame.dts * self._stream.time_base)
            time = self._clock.advance(timestamp, packet_info.duration, is_key_frame)
            yield TimedFrame(frame, time, timestamp)
