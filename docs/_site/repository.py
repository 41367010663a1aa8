"""A MkDocs hook that brings in what the manual links to outside docs/.

That is the README, cards, notebooks and source files. So a link is written once, and works both in
the repository and on the site.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page
from nbconvert import MarkdownExporter

ROOT = Path(__file__).resolve().parents[2]
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")
_origins: dict[str, str] = {}
"""A page's place on the site -> its path in the repository."""


def place(path: str) -> str:
    """Where a file of the repository lies on the site."""
    if path == "README.md":
        return "index.md"
    return (
        path.removeprefix("docs/")
        if path.startswith("docs/")
        else f"{posixpath.splitext(path)[0]}.md"
    )


def _target(origin: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(origin), link))


def _converted(path: str) -> dict[str, str | bytes]:
    """The Markdown of a file, and a notebook's pictures, by their places on the site."""
    file = ROOT / path
    if file.suffix == ".ipynb":
        text, resources = MarkdownExporter().from_filename(str(file), {"unique_key": file.stem})
        return {
            place(path): text,
            **{_target(path, name): data for name, data in resources["outputs"].items()},
        }
    text = file.read_text(encoding="utf-8")
    return {
        place(path): text
        if file.suffix == ".md"
        else f"# `{path}`\n\n````{file.suffix[1:]}\n{text}````\n"
    }


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the README, and every file that can be reached from a page.

    A dead link is left for MkDocs to report.
    """
    _origins.clear()
    _origins.update({file.src_uri: f"docs/{file.src_uri}" for file in files.documentation_pages()})
    wanted = ["README.md", *_origins.values()]
    for path in wanted:
        if place(path) not in _origins:
            _origins[place(path)] = path
            inclusion = (
                InclusionLevel.INCLUDED
                if path.endswith((".md", ".ipynb"))
                else InclusionLevel.NOT_IN_NAV
            )
            for uri, content in _converted(path).items():
                files.append(File.generated(config, uri, content=content, inclusion=inclusion))
        if path.endswith((".md", ".ipynb")):
            targets = {
                _target(path, link)
                for link in LINK.findall(files.src_uris[place(path)].content_string)
            }
            outside = {
                target
                for target in targets
                if not target.startswith("docs/") and (ROOT / target).is_file()
            }
            wanted += sorted(outside - set(wanted))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Points each link to a file of the repository at that file's place on the site."""
    origin = _origins[page.file.src_uri]

    def moved(link: re.Match[str]) -> str:
        target = _target(origin, link[0])
        here = posixpath.dirname(page.file.src_uri) or "."
        return posixpath.relpath(place(target), here) if (ROOT / target).is_file() else link[0]

    return LINK.sub(moved, markdown)
