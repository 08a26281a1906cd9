"""Decode a video file or a network stream with PyAV (FFmpeg)."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from edgeadapt_runtime.errors import StreamError, redact_url_credentials
from edgeadapt_runtime.streams.clock import VideoClock
from edgeadapt_runtime.streams.container import describe_ffmpeg_error, open_file
from edgeadapt_runtime.streams.demuxer import Demuxer, VideoPacket
from edgeadapt_runtime.streams.frame_conversion import FrameConverter, Orientation
from edgeadapt_runtime.streams.packet_decoder import PacketDecoder
from edgeadapt_runtime.streams.sampling import FrameSampler, PacketSampler
from edgeadapt_runtime.streams.video_image import VideoImage
from edgeadapt_runtime.utils.imports import import_av

_I_PICTURE_TYPE = 1


@dataclass(frozen=True)
class DecodedFrame:
    """A frame whose pixel conversion is deferred, because most frames of a live source are dropped.

    Attributes:
        image: A `VideoImage`, uint8 BGR of shape (H, W, 3), or an iterable's item unchanged.
        color: "bgr", or None for an item of the application's iterable.
        time: Seconds since the first frame, or None if the source has no timestamps.
        skipped_count: The number of corrupt frames that were skipped since the previous frame.
        unsampled_count: The number of frames that `fps` omitted since the previous frame.
    """

    image: Any
    color: str | None = None
    time: float | None = None
    skipped_count: int = 0
    unsampled_count: int = 0

    def get_pixels(self) -> Any:
        """Return uint8 BGR of shape (H, W, 3), or an iterable's item unchanged."""
        return self.image.to_bgr() if isinstance(self.image, VideoImage) else self.image


@dataclass(frozen=True)
class VideoSummary:
    """The result of `VideoDecoder.scan_packets`. `duration` is in seconds."""

    frame_count: int
    key_frame_count: int
    duration: float


class VideoDecoder:
    """An iterable of the frames of a video file or a network stream.

    Corrupt frames are skipped, up to the next key frame. Iteration raises `StreamError` after the
    last frame of a damaged or truncated file, and when a network stream without a duration ends.

    Args:
        source: A file's `Path`, or an open PyAV container of a stream, which `close` closes.
        name: How messages refer to `source`. The default is the file's path.
        fps: The maximum mean frame rate. None yields every frame.
        should_stop: Called for each packet. When it returns true, the source is taken to end.

    Attributes:
        name: The name, with any credentials redacted.
        live: Initially true for a network stream without a duration.

    Raises:
        StreamError: `source` cannot be opened, or has no decodable video stream.
    """

    def __init__(
        self,
        source: Any,
        name: str | None = None,
        *,
        fps: float | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        av = import_av()
        self._fps = fps
        self._resume_key_frame_index = 0
        self._should_stop = should_stop
        path = source if isinstance(source, Path) else None
        self.name = name or redact_url_credentials(str(path), is_single_url=True)
        self._container: Any = open_file(path, self.name) if path else source
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self._container.close()
            raise StreamError(
                f"{self.name} has no video stream that can be decoded. Specify a playable video."
            )
        self._stream = stream
        self._is_unbounded = path is None and self._container.duration is None
        self.live = self._is_unbounded
        # Frame threading would delay a live stream by one frame per thread.
        stream.codec_context.thread_type = "SLICE" if self.live else "AUTO"
        if self.live and fps:  # Many such streams share a process, and each thread has buffers.
            stream.codec_context.thread_count = 1
        self._demuxer = Demuxer(self._container, stream, path)

    def close(self) -> None:
        """Release the file or the connection."""
        self._container.close()

    def scan_packets(self, max_seconds: float | None) -> VideoSummary:
        """Count a file's frames without decoding them. This consumes the decoder.

        Args:
            max_seconds: Stop at this duration. None scans the whole file.

        Returns:
            The counts and the duration of the part that was scanned.
        """
        clock = VideoClock()
        frame_count = 0
        key_frame_count = 0
        duration = 0.0
        for packet in self._demuxer:
            if duration >= (max_seconds or math.inf):
                break
            frame_count += 1
            key_frame_count += packet.is_key_frame
            start_time = clock.advance(packet.timestamp, packet.duration, packet.is_key_frame)
            duration = start_time + packet.duration
        return VideoSummary(frame_count, key_frame_count, duration)

    def skip_frames(self, frame_type: Literal["NONKEY", "NONREF"]) -> None:
        """Skip all but key frames ("NONKEY"), or all but reference frames ("NONREF").

        This has no effect on formats where a frame's time depends on the frames before it.
        """
        if self._demuxer.has_all_timestamps:
            self._stream.codec_context.skip_frame = frame_type

    def skip_to_key_frame(self, index: int) -> None:
        """Leave the frames from key frame 1 up to key frame `index` undecoded.

        Those before key frame 1 are decoded, because they define time 0. Like `skip_frames`, this
        has no effect on formats without a timestamp for every frame.
        """
        if self._demuxer.has_all_timestamps:
            self._resume_key_frame_index = index

    def _read_packets(self) -> Iterator[VideoPacket]:
        key_frame_index = -1
        for packet in self._demuxer:
            key_frame_index += packet.is_key_frame
            is_skipped = 0 < key_frame_index < self._resume_key_frame_index
            yield replace(packet, is_skipped=True) if is_skipped else packet

    def __iter__(self) -> Iterator[DecodedFrame]:
        decoder = PacketDecoder(
            self._stream,
            holds_b_frames=not self._is_unbounded,
            uses_decoding_times=self._demuxer.has_only_decoding_times,
        )
        converter = FrameConverter()
        sampler = FrameSampler(self._fps)
        is_intra_only = self._stream.codec_context.codec.intra_only
        packet_sampler = PacketSampler(sampler, is_intra_only=is_intra_only)
        packets: Iterable[VideoPacket] = itertools.takewhile(
            lambda _: not self._should_stop(), self._read_packets()
        )
        # FFmpeg assumes 25 frames per second for a live stream without timestamps, such as MJPEG.
        has_timestamps = self._demuxer.has_all_timestamps
        if self._is_unbounded and is_intra_only:
            packets = (replace(packet, timestamp=time.monotonic()) for packet in packets)
            has_timestamps = True
        uses_arrival_time = self._is_unbounded and not has_timestamps
        skips_packets = bool(self._fps) and has_timestamps
        if skips_packets:
            packets = packet_sampler.mark_packets(packets)
        frame_count = 0
        reported_skipped_count = 0
        reported_intact_count = 0
        orientation = None
        for frame, frame_time, timestamp in decoder.decode_packets(packets):
            if self._is_unbounded and not frame_count:
                # A live stream is joined between key frames, which is not a loss.
                reported_skipped_count = decoder.skipped_count
            frame_count += 1
            orientation = orientation or Orientation.from_frame(frame)
            packet_sampler.record_frame(timestamp, frame_time, frame.pict_type == _I_PICTURE_TYPE)
            is_preferred = skips_packets and frame.key_frame and not is_intra_only
            sample_time = time.monotonic() if uses_arrival_time else frame_time
            if not sampler.select_frame(sample_time, is_preferred):
                continue
            intact_count = frame_count + decoder.undecoded_count
            yield DecodedFrame(
                VideoImage(frame, orientation, converter),
                "bgr",
                frame_time,
                skipped_count=decoder.skipped_count - reported_skipped_count,
                unsampled_count=intact_count - reported_intact_count - 1,
            )
            reported_skipped_count = decoder.skipped_count
            reported_intact_count = intact_count
        self._check_end(frame_count + decoder.undecoded_count, decoder.skipped_count)

    def _check_end(self, frame_count: int, skipped_count: int) -> None:
        """Raise StreamError unless the source was finite, and was read whole."""
        reason = describe_ffmpeg_error(self._demuxer.error) if self._demuxer.error else None
        if self._is_unbounded:
            raise StreamError(f"{self.name} stopped: {reason or 'the stream ended'}.")
        total_count = frame_count + skipped_count
        if not reason and (not total_count or self._demuxer.is_truncated()):
            reason = "it is truncated"
        messages = (
            [f"Cannot read {self.name} past frame {total_count}: {reason}."] if reason else []
        )
        if skipped_count:
            messages.append(
                f"{self.name} is damaged: {skipped_count} of {total_count} frames were skipped."
            )
        if messages:
            raise StreamError(" ".join(messages))
