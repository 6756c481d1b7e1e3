"""MkDocs hooks that add to the site what lies outside `docs/`.

Pages link to each other by their paths in the repository, so that they can be read there. Here the
READMEs, the notebooks and every linked source file or folder become pages too, and those links are
pointed at them. A link to a missing file is left as it is, and fails the strict build.
"""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
READMES = {ROOT / "README.md": "index.md", ROOT / "experiments" / "README.md": "experiments.md"}
NOTEBOOKS = sorted(ROOT.glob("colabs/*.ipynb"))
# Code is matched too, so that what only looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(r"(`+).*?\1|\]\((?!\w+:|#)(?P<path>[^)#]+)", re.DOTALL)


def on_config(config: MkDocsConfig) -> None:
    config.nav += [
        {"Notebooks": [address(path) for path in NOTEBOOKS]},
        {"API reference": [{module.path: reference_address(module)} for module in public()]},
    ]


def on_files(files: Files, config: MkDocsConfig) -> None:
    waiting = [*READMES, *NOTEBOOKS, *DOCS.rglob("*.md")]
    done = set()
    while waiting:
        path = waiting.pop()
        if path in done:
            continue
        done.add(path)
        text, linked = relink(as_markdown(path), path)
        waiting += [each for each in linked if not each.is_relative_to(DOCS)]
        if page := files.get_file_from_path(address(path)):
            page.content_string = text
        else:
            files.append(File.generated(config, address(path), content=text))
    for module in public():
        files.append(File.generated(config, reference_address(module), content=reference(module)))


def address(path: Path) -> str:
    """Where a file of the repository lies in the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    if path in NOTEBOOKS:
        return f"notebooks/{path.stem}.md"
    return READMES.get(path, f"source/{path.relative_to(ROOT).as_posix()}.md")


def relink(text: str, page: Path) -> tuple[str, list[Path]]:
    """Points a page's links at their addresses in the site, and lists the files they name."""
    linked = []

    def replace(match: re.Match[str]) -> str:
        path = Path(os.path.normpath(page.parent / (match["path"] or "")))
        if not (match["path"] and path.exists() and path.is_relative_to(ROOT)):
            return match[0]
        linked.append(path)
        return "](" + posixpath.relpath(address(path), posixpath.dirname(address(page)) or ".")

    return CODE_OR_LINK.sub(replace, text), linked


def as_markdown(path: Path) -> str:
    if path.is_dir():
        files = sorted(each.name for each in path.glob("[!._]*") if each.is_file())
        links = [f"- [{name}]({path.name}/{name})" for name in files]
        return "\n".join([f"# `{path.relative_to(ROOT).as_posix()}/`", "", *links])
    text = path.read_text("utf-8")
    if path.suffix == ".md":
        return text
    if path in NOTEBOOKS:
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
        parts = [fenced(source, "py") if kind == "code" else source for kind, source in cells]
        return "\n\n".join([*parts, f"To run this notebook, open `colabs/{path.name}`."])
    title = path.relative_to(ROOT).as_posix()
    # Whole source files would crowd the manual out of the search results.
    return f"---\nsearch: {{exclude: true}}\n---\n# `{title}`\n\n{fenced(text, path.suffix[1:])}"


def fenced(code: str, language: str) -> str:
    return f"`````{language}\n{code.rstrip()}\n`````"


def public() -> list[griffe.Module]:
    """Every module of the package that has an `__all__`."""

    def below(module: griffe.Module) -> Iterator[griffe.Module]:
        if module.exports:
            yield module
        for member in module.members.values():
            if isinstance(member, griffe.Module):
                yield from below(member)

    package = griffe.load("specdec", search_paths=[ROOT], allow_inspection=False)
    return sorted(below(package), key=lambda module: module.path)


def reference_address(module: griffe.Module) -> str:
    return f"reference/{module.path}.md"


def reference(module: griffe.Module) -> str:
    """A page with every name of the module's `__all__`, in that order."""
    parts = [f"# `{module.path}`", module.docstring.value if module.docstring else ""]
    for name in map(str, module.exports):
        member = module[name]
        if member.is_module and member.exports:
            parts.append(f"## `{name}`\n\nSee [`{member.path}`]({member.path}.md).")
        else:
            options = json.dumps({"inherited_members": inherited_fields(member)})
            parts.append(f"::: {module.path}.{name}\n    options: {options}")
    return "\n\n".join(parts)


def inherited_fields(member: griffe.Object | griffe.Alias) -> list[str]:
    """A plug-in's inherited fields are arguments of its constructor, so its entry shows them."""
    inherited = member.inherited_members if member.is_class else {}
    return [
        name
        for name, each in inherited.items()
        if each.is_attribute and "property" not in each.labels and not each.is_private
    ]
