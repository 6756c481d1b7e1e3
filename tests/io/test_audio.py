"""Audio in the forms that people have it, and its windows."""

import io
import types

import av
import numpy as np
import pytest
import soundfile

from specdec import SpecdecError
from specdec.io.audio import Audio, as_audio, cut_into_windows


def tone(rate, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)


def assert_is_the_tone(samples, tolerance=2e-3):
    assert samples.dtype == np.float32 and samples.shape == (8000,)
    np.testing.assert_allclose(samples[200:-200], tone(16_000)[200:-200], atol=tolerance)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "tolerance"),
    [
        ("a.wav", 16_000, "PCM_16", 1e-4),
        ("a.wav", 8000, "PCM_U8", 0.02),
        ("a b é.wav", 44_100, "FLOAT", 2e-3),
        ("a.flac", 48_000, "PCM_24", 2e-3),
        ("a.ogg", 22_050, "VORBIS", 0.05),
        ("a.mp3", 44_100, "MPEG_LAYER_III", 0.05),
    ],
)
def test_a_stereo_file_gives_its_sound_at_the_wanted_rate(tmp_path, name, rate, subtype, tolerance):
    channels = np.stack([1.5 * tone(rate), 0.5 * tone(rate)], axis=1)
    soundfile.write(tmp_path / name, channels, rate, subtype)
    samples = as_audio(tmp_path / name).samples(16_000)
    if name == "a.ogg":  # FFmpeg misjudges the end of a stream of one page by up to a block.
        assert abs(len(samples) - 8000) < 200
        samples = np.resize(samples, 8000)
    assert_is_the_tone(samples, tolerance)


def encoded(container, codec, rate=48_000, layout="mono", piped=False):
    """Half a second. An encoder that writes to a pipe cannot fill in the length."""
    file = io.BytesIO()
    with av.open(types.SimpleNamespace(write=file.write) if piped else file, "w", container) as out:
        stream = out.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.float32([tone(rate)]), "flt", "mono")
        frame.sample_rate = rate
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def wav_of_size(size):
    before, _, after = encoded("wav", "pcm_s16le").partition(b"data")
    return before + b"data" + size.to_bytes(4, "little") + after[4:]


RECORDINGS = {
    "m4a": (lambda: encoded("ipod", "aac"), 0.5),
    "webm": (lambda: encoded("webm", "libopus", piped=True), 0.5),
    "piped mp3": (lambda: encoded("mp3", "mp3", piped=True), 0.5),
    "piped flac": (lambda: encoded("flac", "flac", piped=True), 0.5),
    "joined mp3": (lambda: encoded("mp3", "mp3") + encoded("mp3", "mp3", 32_000, "stereo"), 1),
    "joined wav": (lambda: encoded("wav", "pcm_s16le") * 2, 1),
    "wav of size 0": (lambda: wav_of_size(0), 0.5),
    "wav that outlasts its size": (lambda: wav_of_size(4800), 0.5),
    "tagged wav": (lambda: wav_of_size(48_000) + b"id3 \0\0\1\0" + bytes(2**16), 0.5),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_is_heard_to_its_end(name, tmp_path):
    make, seconds = RECORDINGS[name]
    (tmp_path / "sound").write_bytes(make())
    samples = Audio(tmp_path / "sound").samples(16_000)
    assert seconds - 0.02 < len(samples) / 16_000 < seconds * 1.15
    assert np.fft.rfftfreq(4000, 1 / 16_000)[abs(np.fft.rfft(samples[-4000:])).argmax()] == 440


def test_an_array_may_have_integers_and_its_channels_on_either_axis():
    stereo = np.stack([tone(48_000)] * 2)
    for values in (stereo, stereo.T, np.int16(stereo[0] * 2**15), np.int32(stereo * 2**31)):
        assert_is_the_tone(as_audio((values, 48_000)).samples(16_000))


def test_what_the_new_rate_cannot_hold_does_not_fold_back():
    mixed = tone(48_000) + tone(48_000, hertz=15_000)
    assert_is_the_tone(Audio(mixed, 48_000).samples(16_000))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(9),), "needs its sampling rate"),
        ((np.zeros(9), 16), "sampling rate"),
        ((np.zeros(0), 16_000), "no samples"),
        ((np.full(9, np.nan), 16_000), "NaN"),
        ((np.full(9, 9000.0), 16_000), "floats go from -1 to 1"),
        (("cut.flac",), "Check that it is a whole recording"),
        (("list.wav",), "Cannot read 'list.wav' as audio"),
        ((np.zeros(9, np.int64), 16_000), "floats, int16 or int32"),
        (("missing.wav",), "Cannot open the audio file 'missing.wav': No such file"),
        ((".",), "Cannot open the audio file"),
        (("text.wav",), "Cannot read 'text.wav' as audio"),
        (("text.raw",), "Cannot read 'text.raw' as audio"),
        (("nothing.wav",), "Cannot read 'nothing.wav' as audio"),
        (("empty.wav",), "in 'empty.wav' has no samples"),
    ],
)
def test_bad_audio_is_refused_with_its_cause(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("text.wav", "text.raw"):
        (tmp_path / name).write_text("This is not sound. " * 9)
    (tmp_path / "nothing.wav").touch()
    soundfile.write("empty.wav", np.zeros(0), 16_000)
    (tmp_path / "cut.flac").write_bytes(encoded("flac", "flac")[:-2000])
    (tmp_path / "other.wav").write_bytes(encoded("wav", "pcm_s16le"))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(SpecdecError, match=message):
        Audio(*arguments).samples(16_000)


def test_windows_hold_every_sample_and_end_in_pauses():
    samples = np.random.default_rng(0).uniform(0.5, 1, 14_000)
    samples[5400:5500] = samples[10_800:10_900] = 0
    windows = cut_into_windows(samples, 6000)
    np.testing.assert_array_equal(np.concatenate(windows), samples)
    assert [window[-1] for window in windows[:-1]] == [0, 0]
    assert max(map(len, windows)) <= 6000
    assert len(cut_into_windows(samples[:6000], 6000)) == 1
