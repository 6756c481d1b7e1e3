"""The prompts of encoder-decoder models: the user gives the source, not the decoder's ids."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from specdec.contracts import Model, Source
from specdec.contracts.model import ModelWrapper
from specdec.errors import SpecdecError
from specdec.io.audio import Audio, as_audio, cut_into_windows
from specdec.models import spectrogram
from specdec.models.encoder import T5, EncoderDecoder
from specdec.models.whisper import Whisper


class Sourced(list[int]):
    """The ids with which the decoder starts, together with what the encoder reads.

    Attributes:
        parts: One array of token ids, or each window of a recording.
        window: The samples to which audio is padded. A text is padded to the history's capacity.
    """

    def __init__(
        self, tokens: Iterable[int], parts: Sequence[np.ndarray] = (), window: int | None = None
    ) -> None:
        # `parts` has a default because `dataclasses.asdict` rebuilds a list from its items alone.
        super().__init__(tokens)
        self.parts, self.window = parts, window

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # A stored result holds only the ids.


def encode(model: Model, prompt: Any, label: str, ids_of: Callable[[Any], list[int]]) -> list[int]:
    """One prompt of any model. `ids_of` tokenizes a text, and checks ids."""
    if isinstance(whisper := _family(model), Whisper) and not isinstance(prompt, Sourced):
        audio = Audio(prompt) if isinstance(prompt, str) else as_audio(prompt)
        if audio is None:
            raise SpecdecError(
                f"{label} must be audio for {model.info.name}: the path of a file, or "
                f"specdec.Audio(samples, rate). Got {type(prompt).__name__}."
            )
        if model.info.tokenizer is None:
            raise SpecdecError(
                f"{model.info.name} has no tokenizer.json, so it cannot write a transcript. Copy "
                "that file from the model that it was tuned from, or save its tokenizer again "
                "with transformers."
            )
        tokens = whisper.tokens.prompt(audio.language, audio.task)
        windows = cut_into_windows(audio.samples(spectrogram.RATE), whisper.window)
        return Sourced(tokens, windows, whisper.window)
    if as_audio(prompt) is not None:
        raise SpecdecError(
            f"{label} is audio or a path, but {model.info.name} reads text. Pass the text itself, "
            "or use a Whisper model."
        )
    if not model.has_encoder:
        return ids_of(prompt)
    if isinstance(prompt, Sourced):
        return Sourced(ids_of(prompt), prompt.parts, prompt.window)
    if not isinstance(t5 := _family(model), T5):
        raise SpecdecError(
            f"specdec does not know what the encoder of {type(model).__name__} reads. Call "
            "specdec.decode, with source=."
        )
    # SentencePiece, with which T5 was trained, drops the space around a text.
    source = ids_of(prompt.strip() if isinstance(prompt, str) else prompt)
    return Sourced([t5.start], [np.array(source, np.int32)])


def continued(prompt: Sequence[int], tokens: Sequence[int]) -> list[int]:
    """The prompt and the tokens after it, with the same source."""
    text = [*prompt, *tokens]
    return Sourced(text, prompt.parts, prompt.window) if isinstance(prompt, Sourced) else text


def blank(model: Model, length: int) -> Any:
    """A prompt of the kind that the model takes, for compiling its programs."""
    return Audio(np.zeros(length), spectrogram.RATE) if reads_audio(model) else [0] * length


def reads_audio(model: Model) -> bool:
    return isinstance(_family(model), Whisper)


def _family(model: Model) -> Model:
    while isinstance(model, ModelWrapper) and not isinstance(model, EncoderDecoder):
        model = model.model
    return model


def windows_of(prompt: Sequence[int]) -> list[Sourced]:
    """A prompt for each window of a recording, and none for a text."""
    if not (isinstance(prompt, Sourced) and prompt.window):
        return []
    return [Sourced(prompt, [part], prompt.window) for part in prompt.parts]


def check_one_window(prompt: Sequence[int], label: str = "The prompt") -> None:
    if isinstance(prompt, Sourced) and prompt.window and len(prompt.parts) > 1:
        seconds = sum(map(len, prompt.parts)) / spectrogram.RATE
        raise SpecdecError(
            f"{label} lasts {seconds:,.1f} s, and measuring or stepping takes at most one window "
            f"of {prompt.window / spectrogram.RATE:g} s. Use a shorter clip, or generate."
        )


def text_length(prompt: Sequence[int]) -> int:
    """The tokens of the source, if that is a text. The history's capacity must hold them."""
    return len(prompt.parts[0]) if isinstance(prompt, Sourced) and not prompt.window else 0


def stack(prompts: Sequence[Sequence[int]], capacity: int) -> Source | None:
    """The sources of a batch, if it has any."""
    sourced = [prompt for prompt in prompts if isinstance(prompt, Sourced)]
    if not sourced:
        return None
    values = np.zeros((len(sourced), sourced[0].window or capacity), sourced[0].parts[0].dtype)
    lengths = np.zeros(len(sourced), np.int32)
    for row, prompt in enumerate(sourced):
        check_one_window(prompt)
        lengths[row] = len(prompt.parts[0])
        values[row, : lengths[row]] = prompt.parts[0]
    return Source(values, lengths)  # type: ignore[arg-type]
