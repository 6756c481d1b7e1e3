"""The bodies of the two completion routes. What is not implemented is refused, never ignored."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from specdec import processors
from specdec.contracts import Sampling
from specdec.prompting import inputs
from specdec.serving.errors import ApiError, unsupported

MOST_SAMPLES = 16
MOST_TOP_LOGPROBS = 20
_MOST_STOPS, _LONGEST_STOP = 16, 256
_MOST_MESSAGES, _MOST_TOOLS = 10_000, 512
_TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")
_LOWEST_TOP_P = 1e-9

_ROLES = ("system", "developer", "user", "assistant", "tool")

_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
_Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]],
    Field(max_length=_MOST_STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
_Biases = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]


class _Object(pydantic.BaseModel):
    """A JSON object in which null means that a key is absent."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    NEUTRAL: ClassVar[Mapping[str, Any]] = {}
    """Keys that are not implemented, each with the value that asks for nothing."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_neutral_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, neutral in cls.NEUTRAL.items():
            if given.get(name) not in (None, neutral):
                raise unsupported(name, f"{name}, other than as {json.dumps(neutral)}")
        absent = {*cls.NEUTRAL, *(name for name, value in given.items() if value is None)}
        return {name: value for name, value in given.items() if name not in absent}


class _StreamOptions(_Object):
    NEUTRAL = {"include_obfuscation": False}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _NamedSchema(_Object):
    name: str = ""
    description: str = ""
    strict: bool = False  # A schema is always enforced.
    schema_: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class _Prediction(_Object):
    type: Literal["content"]
    content: Annotated[
        list[_TextPart],
        BeforeValidator(lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x),
    ]


class Parameters(_Object):
    """What both routes take. None stands for the server's own setting."""

    model: str | None = None
    n: int = Field(default=1, ge=1, le=MOST_SAMPLES)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: _Stops | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: _Count | None = None
    min_tokens: _Count = 0
    ignore_eos: bool = False
    temperature: float | None = Field(default=None, ge=0, le=1e6)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=1e-6, le=1e6)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: _Biases = Field(default_factory=dict)
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    prediction: _Prediction | None = None
    speculate: bool = True
    prompt_cache_key: str = ""
    cache_salt: str = ""
    user: str = ""
    safety_identifier: str = ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not JSON: {error!s:.200}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        try:
            parameters = cls.model_validate({k: v for k, v in given.items() if k != "metadata"})
        except pydantic.ValidationError as error:
            fault = error.errors(include_url=False, include_input=False)[0]
            name = ".".join(map(str, fault["loc"]))[:100]
            if fault["type"] == "extra_forbidden":
                raise unsupported(name, f"the parameter {name!r}") from None
            raise ApiError(400, f"{name}: {fault['msg']}.", name) from None
        parameters._check()
        return parameters

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def labels(self) -> tuple[bytes, ...]:
        """Only requests with equal ones share cached text. Digests, since they are kept."""
        given = self.prompt_cache_key, self.cache_salt, self.user, self.safety_identifier
        return tuple(hashlib.sha256(ascii(x).encode()).digest() if x else b"" for x in given)

    @property
    def limit(self) -> int | None:
        return self.max_tokens

    @property
    def top_count(self) -> int | None:
        """How many top log-probabilities each token gets. None asks for no log-probabilities."""
        raise NotImplementedError

    @property
    def echoes(self) -> bool:
        return False

    @property
    def predicted(self) -> str | None:
        return "".join(part.text for part in self.prediction.content) if self.prediction else None

    @property
    def is_constrained(self) -> bool:
        return self.response_format.type != "text"

    def sampling(self, base: Sampling) -> Sampling:
        names = (field.name for field in dataclasses.fields(Sampling))
        given = {name: value for name in names if (value := getattr(self, name, None)) is not None}
        if self.top_k == -1:  # How vLLM's clients switch it off.
            given["top_k"] = 0
        if self.top_p is not None:
            given["top_p"] = max(self.top_p, _LOWEST_TOP_P)
        return dataclasses.replace(base, **given)

    def processors(self) -> list[Any]:
        chosen: list[Any] = []
        if self.logit_bias:
            chosen.append(processors.LogitBias({int(k): v for k, v in self.logit_bias.items()}))
        if self.presence_penalty or self.frequency_penalty:
            chosen.append(processors.Penalties(self.presence_penalty, self.frequency_penalty))
        if self.min_tokens:
            chosen.append(processors.MinTokens(self.min_tokens))
        if self.response_format.type != "text":
            named = self.response_format.json_schema
            chosen.append(processors.JsonSchema(named.schema_ if named else {"type": "object"}))
        return chosen

    def _check(self) -> None:
        wanted = self.response_format
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            message = "response_format has a json_schema if its type is json_schema, and only then."
            raise ApiError(400, message, "response_format")


class CompletionParameters(Parameters):
    NEUTRAL = {"suffix": ""}
    prompt: Any
    echo: bool = False
    logprobs: _TopCount | None = None
    best_of: int | None = None

    def prompts(self) -> list[Any]:
        return inputs.as_list(self.prompt)[0]

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo

    def _check(self) -> None:
        super()._check()
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "best_of, other than as 1 or n")

        def is_prompt(value: Any) -> bool:  # The ids are checked when the prompt is encoded.
            has_items = isinstance(value, list) and len(value) > 0
            return isinstance(value, str) or (has_items and isinstance(value[0], int))

        listed = self.prompt if isinstance(self.prompt, list) else []
        if not (is_prompt(self.prompt) or (listed and all(map(is_prompt, listed)))):
            message = "prompt must be a string, a list of token ids, or a list of either."
            raise ApiError(400, message, "prompt")


class ChatParameters(Parameters):
    NEUTRAL = {"store": False, "modalities": ["text"], "verbosity": "medium"}
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=_MOST_MESSAGES)
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=_MOST_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    thinking_token_budget: _Count | None = None
    service_tier: Literal["auto", "default"] = "auto"
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def processors(self) -> list[Any]:
        budget = self.thinking_token_budget
        return super().processors() + (
            [] if budget is None else [processors.ThinkingBudget(budget)]
        )

    @property
    def chat_options(self) -> dict[str, Any]:
        return self.chat_template_kwargs | ({"tools": self.tools} if self.offers_tools else {})

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def named_tool(self) -> str | None:
        match self.tool_choice:
            case {"type": "function", "function": {"name": str(name)}}:
                return name
        return None

    @property
    def tool_demand(self) -> str | None:
        """A parameter that asks more of the calls than a model keeps to by itself."""
        demands = {
            "tool_choice": self.tool_choice != "auto",
            "strict": any(tool["function"].get("strict") for tool in self.tools),
            "parallel_tool_calls": not self.parallel_tool_calls,
        }
        return next(
            (name for name, is_made in demands.items() if is_made and self.offers_tools), None
        )

    @property
    def is_constrained(self) -> bool:
        return super().is_constrained or self.tool_demand is not None

    def _check(self) -> None:
        super()._check()
        if self.max_tokens not in (None, self.limit):
            raise ApiError(400, "Give max_tokens or max_completion_tokens, not both.", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        for index, message in enumerate(self.messages):
            if message.get("role") not in _ROLES:
                name = f"messages.{index}.role"
                raise ApiError(400, f"{name} must be one of {', '.join(_ROLES)}.", name)
            for name in ("audio", "function_call", "refusal"):
                if message.get(name):
                    raise unsupported(f"messages.{index}.{name}", f"{name} in a message")
        self._check_tools()

    def _check_tools(self) -> None:
        names = set()
        for index, tool in enumerate(self.tools):
            if tool.get("type") != "function" or not isinstance(tool.get("function"), dict):
                raise unsupported(f"tools.{index}", "tools other than functions")
            name, param = tool["function"].get("name"), f"tools.{index}.function"
            if not (isinstance(name, str) and _TOOL_NAME.fullmatch(name)) or name in names:
                message = "A function needs a name of its own, of letters, digits and _.:/-."
                raise ApiError(400, message, f"{param}.name")
            if not isinstance(tool["function"].get("parameters"), dict | None):
                message = "A function's parameters must be a JSON schema, as an object."
                raise ApiError(400, message, f"{param}.parameters")
            names.add(name)
        if self.tool_choice not in ("auto", "none", "required") and self.named_tool is None:
            what = 'tool_choice, other than as "auto", "none", "required" or a function'
            raise unsupported("tool_choice", what)
        is_missing = self.named_tool not in (None, *names) or not names
        if is_missing and self.tool_choice not in ("auto", "none"):
            raise ApiError(400, "tool_choice asks for a function that tools lacks.", "tool_choice")
