"""The random T5 and Whisper of quick runs. Neither ends an answer by itself."""

from pathlib import Path

from common import tiny_model

WINDOW = 6400
"""The samples that the Whisper reads."""

_SHARED = {"vocab_size": 128, "d_model": 32, "pad_token_id": 0, "eos_token_id": 127}


def write_t5(folder: Path) -> None:
    import transformers

    transformers.set_seed(0)
    sizes = {"d_kv": 16, "d_ff": 32, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(**_SHARED, **sizes, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    tiny_model.word_tokenizer(tiny_model.SOURCES).save(folder)


def write_whisper(folder: Path) -> None:
    import transformers

    transformers.set_seed(0)
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in each.items()}
    sizes |= {"max_source_positions": WINDOW // 320, "decoder_start_token_id": 120}
    config = transformers.WhisperConfig(**_SHARED, **sizes, bos_token_id=127)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=120,
        eos_token_id=127,
        pad_token_id=127,
        lang_to_id={"<|en|>": 121},
        task_to_id={"transcribe": 122},
        no_timestamps_token_id=126,
        suppress_tokens=list(range(120, 128)),
    )
    model.save_pretrained(folder)
    tiny_model.word_tokenizer(tiny_model.SOURCES).save(folder)
