"""specdec serve --target=NAME [--draft=NAME] [--host=127.0.0.1] [--port=8000]

Serves OpenAI's /v1/chat/completions and /v1/completions. The flags for sampling, limits and text
are the defaults of a request. It needs the extra `serve`.
"""

import importlib.util
import ipaddress
import os
import signal
from typing import Any

from absl import flags

from specdec.cli import engines, options
from specdec.errors import SpecdecError, check_integer, check_number

_KEY_VARIABLE = "SPECDEC_API_KEY"


def define(values: flags.FlagValues) -> None:
    engines.define(values, batch_size=8, temperature=None)
    values["temperature"].help = "0 is greedy. Default: 1, as in OpenAI's API."
    options.define(values, "text", "host", "The address to listen on.", "127.0.0.1")
    options.define(values, "integer", "port", "The port. 0 takes a free one.", 8000)
    about = f"What clients must send. Repeat it for several. Default: ${_KEY_VARIABLE}, one a line."
    options.define(values, "texts", "api_key", about)
    options.define(values, "text", "model_name", "What clients give as model. Default: the target.")
    options.define(values, "integer", "max_queue", "The most answers waiting or running.", 256)
    options.define(values, "number", "grace", "Seconds for open requests after SIGTERM.", 5.0)
    about = "A web page's origin that may call it, such as http://localhost:5173. Repeatable."
    options.define(values, "texts", "allow_origin", about)
    about = "A name under which a proxy reaches it on loopback. Repeatable."
    options.define(values, "texts", "allow_host", about)


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise SpecdecError(
            "serve needs FastAPI, prometheus-client and uvicorn. Run pip install 'specdec[serve]'"
        )
    from specdec.serving import server
    from specdec.serving.access import Access
    from specdec.serving.service import Defaults, Service
    from specdec.storage.memory import keep_scratch

    fields = options.setup_fields(values)
    if fields["temperature"] is None and fields["sampling"] is None:
        fields["temperature"] = 1.0
    setup, api_keys = engines.setup_of(values, fields), _api_keys(values)
    given: dict[str, Any] = values.flag_values_dict()
    max_queue, grace = given["max_queue"], given["grace"]
    check_number("grace", grace, 0, 1e6)
    check_integer("max_queue", max_queue, 1)
    # The port comes first, so that one in use is refused before the models load.
    with server.listen(given["host"], given["port"]) as listener:
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        hosts = (given["host"], *(given["allow_host"] or ())) if is_local else None
        if given["allow_host"] and not is_local:
            raise SpecdecError("--allow_host is for loopback. Elsewhere, every name is served.")
        access = Access(hosts, tuple(given["allow_origin"] or ()))
        target, setup = engines.load_target(values, setup)
        engine, settings, exact = engines.load(values, setup, target)
        with engine:
            name, defaults = given["model_name"] or setup.target, Defaults(**settings)
            service = Service(engine, name, defaults, exact=exact, max_queue=max_queue)
            engine.warm_up()
            keep_scratch()
            running = server.Server(service, api_keys, grace, access)
            # uvicorn raises the signal again after its shutdown. By default, that would kill.
            signal.signal(signal.SIGTERM, lambda *_: setattr(running, "should_exit", True))
            if not api_keys and not is_local:
                options.note(f"Anyone who can reach this address can use it. Set {_KEY_VARIABLE}.")
            options.note(f"Serving {name} at {server.url_of(listener)}/v1")
            running.run([listener])


def _api_keys(values: flags.FlagValues) -> list[str]:
    keys = values["api_key"].value
    if keys is None and (listed := os.environ.get(_KEY_VARIABLE)) is not None:
        keys = [line for line in listed.splitlines() if line.strip()] or [""]
    keys = [key.strip() for key in keys or ()]  # A key from a file ends with a newline.
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise SpecdecError(
            f"The API key must be printable ASCII, and not empty. To serve without one, give "
            f"neither --api_key nor {_KEY_VARIABLE}."
        )
    return keys
