"""Limit a source's frame rate, and skip the packets that no sampled frame is predicted from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from edgeadapt_runtime.streams.demuxer import VideoPacket

# Bounds the memory, and the decoding delay, of a stream that has few key frames.
_MAX_DEFERRED_PACKETS = 300
# Absorbs the rounding of timestamps to milliseconds.
_TIME_TOLERANCE_SECONDS = 0.001


class FrameSampler:
    """Selects one frame in every `1 / fps` seconds.

    A key frame is accepted up to half a period early, because it is the cheapest to decode. The
    schedule does not move with it, so the mean rate remains `fps`.

    Attributes:
        period: The mean number of seconds between selected frames. It is 0 if `fps` is None.
        due_time: The time at which the next frame is due.
    """

    def __init__(self, fps: float | None) -> None:
        self.period = 1 / fps if fps else 0.0
        self.due_time = -math.inf

    def select_frame(self, time: float, is_key_frame: bool = False) -> bool:
        """Return whether to keep the frame at `time` seconds, which must not decrease."""
        if time < self.due_time - self.get_tolerance(is_key_frame):
            return False
        # After a gap in the source, the schedule restarts instead of catching up.
        is_after_gap = time >= self.due_time + self.period
        self.due_time = (time if is_after_gap else self.due_time) + self.period
        return True

    def get_tolerance(self, is_key_frame: bool) -> float:
        """Return the number of seconds before `due_time` from which a frame is accepted."""
        return (self.period / 2 if is_key_frame else 0) + _TIME_TOLERANCE_SECONDS


class PacketSampler:
    """Defers packets until a frame is due, and skips them if a key frame arrives first.

    With a key frame in every period, only key frames are decoded. If an expected key frame does not
    arrive, the deferred packets are decoded, so the rate does not depend on the camera's settings.

    Args:
        frame_sampler: The sampler that receives the decoded frames.
        is_intra_only: Whether the codec has only key frames, as Motion JPEG does.
    """

    def __init__(self, frame_sampler: FrameSampler, *, is_intra_only: bool) -> None:
        self._frame_sampler = frame_sampler
        self._is_intra_only = is_intra_only
        # A packet's timestamp minus its frame's time. None while packets must not be deferred.
        self._time_offset: float | None = None
        self._key_timestamp = -math.inf
        self._key_interval = math.inf
        self._is_key_packet_unverified = False
        self._has_intra_key_frames = False
        self._requested_due_time: float | None = None

    def record_frame(self, timestamp: float | None, time: float, is_intra: bool) -> None:
        """Record a decoded frame, with its packet's `timestamp` and its `time` in the stream."""
        is_after_key_packet = timestamp is not None and timestamp >= self._key_timestamp
        if self._is_key_packet_unverified and is_after_key_packet:
            # The key packets of an intra-refresh stream do not decode to a whole frame.
            self._has_intra_key_frames = is_intra
            self._is_key_packet_unverified = False
        self._time_offset = None if timestamp is None else timestamp - time

    def mark_packets(self, packets: Iterable[VideoPacket]) -> Iterator[VideoPacket]:
        """Yield every packet in order, with `is_skipped` set on those that need no decoding."""
        deferred_packets: list[VideoPacket] = []
        follows_key_packet = False
        for packet in packets:
            # A file without an index of key frames marks every packet as one.
            is_key = packet.is_key_frame and (self._is_intra_only or not follows_key_packet)
            follows_key_packet = packet.is_key_frame
            if is_key and packet.data is not None and packet.timestamp is not None:
                yield from (replace(item, is_skipped=True) for item in deferred_packets)
                deferred_packets.clear()
                self._record_key_packet(packet.timestamp)
            deferred_packets.append(packet)
            if len(deferred_packets) > _MAX_DEFERRED_PACKETS or not self._can_defer(packet, is_key):
                yield from deferred_packets
                deferred_packets.clear()
        yield from (replace(item, is_skipped=True) for item in deferred_packets)

    def _record_key_packet(self, timestamp: float) -> None:
        if timestamp < self._key_timestamp:  # The timestamps restarted.
            self._time_offset = None
        self._key_interval = abs(timestamp - self._key_timestamp)
        self._key_timestamp = timestamp
        self._is_key_packet_unverified = True

    def _can_defer(self, packet: VideoPacket, is_key: bool) -> bool:
        sampler = self._frame_sampler
        # A decoder that reorders frames needs further packets before it returns the due frame.
        if not self._has_intra_key_frames or self._requested_due_time == sampler.due_time:
            return False
        if packet.data is None or packet.timestamp is None or self._time_offset is None:
            return False
        due_timestamp = sampler.due_time + self._time_offset
        tolerance = sampler.get_tolerance(is_key and not self._is_intra_only)
        next_key_timestamp = max(packet.timestamp, self._key_timestamp + self._key_interval)
        awaits_key_frame = not is_key and next_key_timestamp < due_timestamp + sampler.period / 2
        if packet.timestamp < due_timestamp - tolerance or awaits_key_frame:
            return True
        self._requested_due_time = sampler.due_time
        return False
