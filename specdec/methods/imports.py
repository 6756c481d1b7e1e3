"""Finds the source files of which a user's plug-in consists."""

import ast
import contextlib
import importlib.util
import site
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path


def own_files(path: Path, package: str | None) -> list[Path]:
    """`path`, and all that it imports, directly or not, but for specdec and installed libraries."""
    files, waiting = [path], [(path, package)]
    while waiting:
        for name in _imported(*waiting.pop()):
            # Looking for a submodule imports its parents, so a library is ruled out first.
            spec = _own_module(name.partition(".")[0]) and _own_module(name)
            if spec and spec.origin and (file := Path(spec.origin)) not in files:
                files.append(file)
                waiting.append((file, spec.parent))
    return files


def _imported(path: Path, package: str | None) -> Iterator[str]:
    """The names that may be modules, inside functions too."""
    with contextlib.suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _own_module(name: str) -> ModuleSpec | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError, AttributeError):
        return None
    if spec is None or name == "specdec" or (spec.origin and not spec.has_location):
        return None
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    libraries = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return None if any(map(place.is_relative_to, libraries)) else spec
