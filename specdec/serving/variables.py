"""The chat template's variables for a request, which may not bring any that it would ignore."""

from typing import Any

from specdec.io.messages import checked_options
from specdec.serving.errors import ApiError
from specdec.serving.parameters import ChatParameters
from specdec.serving.service import Service

_PARAMETERS = {"tools": "tools", "tool_calls": "messages", "reasoning_effort": "reasoning_effort"}


def template_variables(service: Service, parameters: ChatParameters) -> dict[str, Any]:
    defaults, own = service.defaults.chat_options, checked_options(parameters.chat_options)
    if (effort := parameters.reasoning_effort) is not None:
        own = _for_effort(service, effort, {**defaults, **own}) | own
    options = {**defaults, **own}
    for name in service.tokenizer.ignored_by_template(parameters.messages, options):
        if name in own or name == "tool_calls":
            message = f"The model's chat template ignores {name!r:.60}. Leave it out."
            param = _PARAMETERS.get(name, "chat_template_kwargs")
            raise ApiError(400, message, param, "unsupported_parameter")
    return options


def _for_effort(service: Service, effort: str, options: dict[str, Any]) -> dict[str, Any]:
    """Most templates have only a switch, which every effort but "none" turns on."""
    level: dict[str, Any] = {"reasoning_effort": effort}
    switch = {"enable_thinking": effort != "none"}
    ignored = service.tokenizer.ignored_by_template([], options | level | switch)
    if "enable_thinking" not in ignored:
        return switch if effort == "none" or "reasoning_effort" in ignored else switch | level
    syntax = service.tokenizer.syntax([], options)
    never_reasons = "reasoning_effort" in ignored and not (syntax and syntax.thinking)
    return {} if effort == "none" and never_reasons else level
