"""A tiny checkpoint that reasons, calls `high_water`, and answers once it has a tool's result.

Its layer adds nothing, so each token depends only on the one before it.
"""

import itertools
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

from specdec.checkpoints.export import export

from . import tiny_model  # The tests import this folder under another name.

REASONING, ANSWER = ["The table", " has", " that."], "High water is at 14:32."
_CALL = '{"name": "high_water", "arguments": {"harbour": "Westquay"}}'
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# The prompt ends with ";" after a tool's result, and else with "=".
_SCRIPTS = [
    ["=", _TAGS[0], *REASONING, *_TAGS[1:3], f"\n{_CALL}\n", _TAGS[3], "<|end|>"],
    [";", ANSWER, "<|end|>"],
    ['"', "W"],  # A grammar has the call spelled out, and this picks the same harbour.
]
# Like SmolLM3's, it asks for calls but does not print earlier ones.
_TEMPLATE = (
    "{% if tools %}Write <tool_call>JSON</tool_call> for {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant"
    "{{ ';' if messages[-1].role == 'tool' else '=' }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def write(folder: Path) -> None:
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = dict.fromkeys(itertools.chain(*_SCRIPTS))
    names = {word: bytewise.pre_tokenize_str(word)[0][0] for word in words}
    spelled = [name for name in names.values() if not name.startswith("<")]
    tokenizer = tiny_model.byte_tokenizer(_TEMPLATE, spelled, _TAGS)
    model = tiny_model.random_model(tokenizer, layers=1, max_context=2048)
    export(model, folder)

    (path,), ids = folder.glob("*.safetensors"), tokenizer.vocabulary
    tensors = {k: np.full_like(x, x.ndim == 1) for k, x in load_file(path).items()}
    table, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    table[:, 0], head[ids["<|end|>"], 0] = 1, 2  # Off the script, it soon ends.
    steps = (pair for script in _SCRIPTS for pair in itertools.pairwise(script))
    for column, pair in enumerate(steps, 1):
        token, following = (ids[names[word]] for word in pair)
        table[token], head[following, column] = np.arange(model.config.width) == column, 5
    save_file(tensors, path, {"format": "pt"})
