"""Reads an audio file in blocks, as consecutive windows of a model's input tensor."""

import io
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nnjit import InputError, TensorInfo
from nnjit.ir import Array, get_value_range
from nnjit.tools.io.arrays import check_size_limits, is_quantized, quantize
from nnjit.tools.io.errors import PreprocessingError
from nnjit.tools.io.extras import import_extra
from nnjit.tools.io.files import InMemoryFile
from nnjit.tools.io.formatting import format_count, format_shape
from nnjit.tools.options import FilePath

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64")

_SAMPLE_RATES = range(1_000, 768_001)
# Most models take 16 kHz or less, while recorders write 44.1 or 48 kHz.
_MAX_ASSUMED_SAMPLE_RATE = 16_000
_BLOCK_SAMPLE_COUNT = 2**16  # per read, over all channels


class AudioWindow(NamedTuple):
    tensor: Array
    start: float  # in seconds
    end: float  # of the recorded samples, excluding padding


class _TensorLayout(NamedTuple):
    frame_count: int | None  # samples per channel in one window; None if the input takes any length
    channel_count: int
    is_planar: bool  # the channel axis precedes the time axis; otherwise channels are interleaved
    shape: tuple[int, ...]  # with -1 for a dynamic time axis


class AudioReader:
    """Converts a recording to the sample rate, channel count and dtype of the input `info`."""

    def __init__(
        self,
        source: FilePath | InMemoryFile,
        info: TensorInfo,
        sample_rate: int | None,
        channel_count: int | None,
        allow_any_rate: bool,
    ) -> None:
        """`sample_rate` and `channel_count` are the model's, if known.

        Without `sample_rate`, a file at a high rate is rejected unless `allow_any_rate` is set.
        """
        self._is_rate_required = sample_rate is None and not allow_any_rate
        self._info, self._layout = info, _infer_layout(info, channel_count)
        self._soundfile = import_extra("soundfile", "audio", "reading audio")
        self._file = self._open(source)
        self._is_rate_known, self._sample_rate = sample_rate is not None, sample_rate or self._file.samplerate

    @property
    def description(self) -> str:
        layout = self._layout
        channels = "mono" if layout.channel_count == 1 else format_count(layout.channel_count, "channel")
        text = f"{channels} at {self._sample_rate} Hz"
        if not self._is_rate_known:
            text += " (the file's rate; pass --sample-rate if the model's differs)"
        if layout.frame_count:
            text += f", in windows of {layout.frame_count / self._sample_rate:g} s, the last padded with silence"
        return text

    def read_windows(self) -> Iterator[AudioWindow]:
        """Yield at least one window, and close the file. An input of dynamic length takes the recording as one."""
        window_size = self._layout.frame_count
        pending: list[Array] = []
        pending_count = start = 0
        for block in self._read_converted_blocks():
            pending.append(block)
            pending_count += len(block)
            if window_size is None:
                check_size_limits(self._info.dtype, (pending_count, self._layout.channel_count))
            elif pending_count >= window_size:
                frames = np.concatenate(pending)
                while len(frames) >= window_size:
                    yield self._make_window(frames[:window_size], start)
                    frames, start = frames[window_size:], start + window_size
                pending, pending_count = [frames], len(frames)
        if pending_count:
            yield self._make_window(np.concatenate(pending), start)
        elif not start:
            raise InputError("the audio file has no samples")

    def _open(self, source: FilePath | InMemoryFile) -> Any:
        class SequentialSoundFile(self._soundfile.SoundFile):  # type: ignore[name-defined, misc]
            def seekable(self) -> bool:
                return False  # soundfile seeks after each read otherwise, which fails in a FLAC of unknown length

        try:
            return SequentialSoundFile(
                io.BytesIO(source.content) if isinstance(source, InMemoryFile) else os.fsencode(source)
            )
        except self._soundfile.LibsndfileError as error:
            raise InputError(f"cannot decode the audio file: {error.error_string}") from error

    def _read_converted_blocks(self) -> Iterator[Array]:
        """Yield float32 blocks of [frames, channels], with the model's sample rate and channel count."""
        with self._file as file:
            channel_count = self._layout.channel_count
            if self._sample_rate not in _SAMPLE_RATES or file.samplerate not in _SAMPLE_RATES:
                rates = f"the file's sample rate is {file.samplerate} Hz and the model's is {self._sample_rate} Hz"
                raise InputError(f"{rates}; both must be between 1 and 768 kHz")
            if self._is_rate_required and file.samplerate > _MAX_ASSUMED_SAMPLE_RATE:
                raise PreprocessingError(
                    f"the model does not specify its sample rate, and the file's is {file.samplerate} Hz; "
                    f"pass the model's rate, such as --sample-rate 16000 or --sample-rate {file.samplerate}"
                )
            if channel_count != 1 and file.channels not in (1, channel_count):
                raise InputError(f"the file has {file.channels} channels, but the input takes {channel_count}")
            resampler = None
            if self._sample_rate != file.samplerate:
                soxr = import_extra("soxr", "audio", "resampling audio")
                resampler = soxr.ResampleStream(file.samplerate, self._sample_rate, channel_count)
            is_last = False
            while not is_last:
                block = self._read_block()
                is_last = not len(block)
                if file.channels != channel_count:
                    block = block.mean(axis=1, keepdims=True).repeat(channel_count, axis=1)
                yield resampler.resample_chunk(block, last=is_last) if resampler else block

    def _read_block(self) -> Array:
        try:
            block: Array = self._file.read(_BLOCK_SAMPLE_COUNT // self._file.channels, "float32", always_2d=True)
        except self._soundfile.LibsndfileError as error:
            raise InputError(f"cannot decode the audio file: {error.error_string}") from error
        return block

    def _make_window(self, frames: Array, start: int) -> AudioWindow:
        layout, info = self._layout, self._info
        samples = np.pad(frames, [(0, (layout.frame_count or len(frames)) - len(frames)), (0, 0)])
        if info.dtype.kind in "iu" and not is_quantized(info):  # PCM, in which silence is the middle of the range
            minimum, maximum = get_value_range(info.dtype)
            amplitude = (maximum + 1 - minimum) / 2
            samples = samples.astype(np.float64) * amplitude + (minimum + amplitude)
        tensor = quantize((samples.T if layout.is_planar else samples).reshape(layout.shape), info)
        return AudioWindow(tensor, start / self._sample_rate, (start + len(frames)) / self._sample_rate)


def _infer_layout(info: TensorInfo, channel_count: int | None) -> _TensorLayout:
    """Find the time and channel axes. Unless `channel_count` is known, a second axis of size 2 means stereo."""
    shape: list[int | None] = [None] if info.shape is None else list(info.shape)
    channel_axis_size = channel_count or 2
    if shape[:1] == [None] and any(size not in (1, channel_axis_size) for size in shape[1:]):
        shape[0] = 1  # the batch dimension
    sizes = [size for size in shape if size != 1]
    tensor_shape = tuple(-1 if size is None else size for size in shape)
    is_mono = channel_count in (None, 1)
    match sizes:
        case [None]:
            return _TensorLayout(None, channel_count or 1, False, tensor_shape)
        case [int(size)] if size and size % (channel_count or 1) == 0:
            return _TensorLayout(size // (channel_count or 1), channel_count or 1, False, tensor_shape)
        case [frame_count, size] if size == channel_axis_size and frame_count != 0:
            return _TensorLayout(frame_count, channel_axis_size, False, tensor_shape)
        case [size, frame_count] if size == channel_axis_size and frame_count != 0:
            return _TensorLayout(frame_count, channel_axis_size, True, tensor_shape)
        case [int(batch_size), int(size)] if shape[0] == batch_size and 0 < batch_size < size and is_mono:
            return _TensorLayout(math.prod(tensor_shape), 1, False, tensor_shape)  # a batch of consecutive clips
    raise InputError(f"audio samples do not fit the shape {format_shape(info.shape)}; the input may be a spectrogram")
