"""Audio as a prompt: reading it, resampling it, and cutting it into windows."""

import dataclasses
import io
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from specdec.errors import SpecdecError, check_integer, check_type

_LOUDEST = 100
"""Mixing and lossy codecs overshoot 1, but not by this much."""
_SEARCHED_SHARE = 6
"""A window ends at the quietest moment of its last sixth."""
_MOMENTS = 25
"""In that sixth. With windows of 30 s each lasts 0.2 s, longer than a gap within a word."""
_METADATA = re.compile(rb"(?!RIFF)[\w ]{4}...\0|TAG|ID3", re.DOTALL)
"""The start of what may follow the samples of a WAV file: a chunk, or a tag."""


@dataclasses.dataclass(frozen=True, eq=False)
class Audio:
    """A prompt for Whisper. A path, or a tuple of samples and their rate, also counts as one.

    Attributes:
        data: The path of a file that FFmpeg reads, such as WAV, MP3, M4A or WebM. Or an array
            of floats from -1 to 1, or of int16 or int32. Several channels are averaged.
        rate: An array's samples per second.
        language: A code such as "de". By default, the checkpoint's, or else it is detected.
        task: "transcribe", or "translate" into English. By default, the checkpoint's.
    """

    data: Any
    rate: int | None = None
    language: str | None = None
    task: str | None = None

    def __post_init__(self) -> None:
        check_type("language", self.language, str | None, "a code such as 'de'")
        check_type("task", self.task, str | None, "'transcribe' or 'translate'")
        if self.is_file != (self.rate is None):
            raise SpecdecError(
                "An array of audio needs its sampling rate, as in specdec.Audio(samples, 16000). "
                "A file has its own."
            )

    @property
    def is_file(self) -> bool:
        return isinstance(self.data, str | os.PathLike)

    def samples(self, rate: int) -> np.ndarray:
        """One channel of float32 at that rate."""
        name = f"The audio in {os.fspath(self.data)!r:.200}" if self.is_file else "The audio"
        if self.is_file:
            values, own_rate = _read(self.data, rate)[:, None], rate
        else:
            check_integer("The audio's sampling rate", self.rate, 1000, 768_000)
            values, own_rate = _floats(self.data), self.rate or rate
        if not values.size:
            raise SpecdecError(f"{name} has no samples. Check the recording.")
        if not np.isfinite(values).all():
            raise SpecdecError(f"{name} has samples that are NaN or infinite. Check the recording.")
        if (peak := np.abs(values).max()) > _LOUDEST:
            raise SpecdecError(
                f"{name} has samples as large as {peak:.3g}, but floats go from -1 to 1. Scale "
                "them, as by dividing 16-bit values by 32768."
            )
        mono = values.mean(axis=1)
        if own_rate == rate:
            return mono
        from scipy.signal import resample_poly

        return resample_poly(mono, rate, own_rate).astype(np.float32)


def as_audio(prompt: Any) -> Audio | None:
    """The prompt as `Audio`, if it has one of the forms that only audio has."""
    if isinstance(prompt, os.PathLike):
        return Audio(prompt)
    is_pair = isinstance(prompt, tuple) and len(prompt) == 2
    if is_pair and getattr(prompt[0], "shape", None) and isinstance(prompt[1], int | np.integer):
        return Audio(prompt[0], int(prompt[1]))
    return prompt if isinstance(prompt, Audio) else None


def cut_into_windows(samples: np.ndarray, size: int) -> list[np.ndarray]:
    """Parts of at most `size` samples that add up to the whole, cut between words if possible."""
    moment, windows = size // _SEARCHED_SHARE // _MOMENTS, []
    while len(samples) > size:
        first = size - moment * _MOMENTS
        energies = np.square(samples[first:size]).reshape(_MOMENTS, moment).sum(axis=1)
        end = size - moment * int(energies[::-1].argmin()) - moment // 2
        windows.append(samples[:end])
        samples = samples[end:]
    return [*windows, samples]


def _read(path: str | os.PathLike[str], rate: int) -> np.ndarray:
    """All the sound that a file holds, whatever length its header gives."""
    try:
        import av
    except ImportError as error:
        raise SpecdecError(
            f"Reading an audio file needs av ({error}). Install specdec[audio]."
        ) from error
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SpecdecError(
            f"Cannot open the audio file {os.fspath(path)!r:.200}: {reason}. Whisper's prompt is "
            "the path of a recording, or an array with its sampling rate."
        ) from error
    try:
        # From memory, so that a pipe works too, and the content tells the format, not the name.
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
        options = {"protocol_whitelist": "none", "ignore_length": str(int(_outlasts(content)))}
        with av.open(io.BytesIO(content), options=options) as container:
            if not container.streams.audio:
                raise SpecdecError(f"{os.fspath(path)!r:.200} has no sound track. Check the file.")
            return np.concatenate([np.zeros(0, np.float32), *_decoded(container, rate)])
    except (av.FFmpegError, OSError) as error:
        raise SpecdecError(
            f"Cannot read {os.fspath(path)!r:.200} as audio: {error.strerror}. Check that it is a "
            "whole recording."
        ) from error


def _decoded(container: Any, rate: int) -> Iterator[np.ndarray]:
    import av

    # Joined files may change their rate or channels on the way.
    runs = itertools.groupby(
        _frames(container), lambda x: (x.sample_rate, x.layout.name, x.format.name)
    )
    for _, frames in runs:
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(frames, [None]):
            for part in resampler.resample(frame):
                yield part.to_ndarray().reshape(part.samples, -1).mean(axis=1)


def _frames(container: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(audio=0):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # Tags lie between the frames of joined MP3s. Elsewhere this is damage.
            if container.format.name != "mp3":
                raise


def _outlasts(content: bytes) -> bool:
    """Whether this is a WAV file in which more sound follows the size that its header gives."""
    place = 12 if content.startswith(b"RIFF") else len(content)
    while place < len(content):
        name, size = content[place : place + 4], content[place + 4 : place + 8]
        place += 8 + (int.from_bytes(size, "little") + 1) // 2 * 2
        if name == b"data":
            return place < len(content) and not _METADATA.match(content, place)
    return False


def _floats(data: Any) -> np.ndarray:
    """`[samples, channels]`, from -1 to 1."""
    try:
        values = np.asarray(data)
    except (TypeError, ValueError):
        raise SpecdecError("The channels of the audio must have one length.") from None
    is_integer = values.dtype in (np.int16, np.int32)
    if values.ndim not in (1, 2) or not (is_integer or values.dtype.kind == "f"):
        raise SpecdecError(
            "Audio must be an array of floats, int16 or int32, with an axis of samples and perhaps "
            f"one of channels, not {values.dtype}{list(values.shape)}."
        )
    scale = -np.iinfo(values.dtype).min if is_integer else 1
    values = values.astype(np.float32) / scale
    # Libraries differ in which axis comes first, but there are more samples than channels.
    return values[:, None] if values.ndim == 1 else max(values, values.T, key=len)
