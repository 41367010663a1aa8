"""Writes docs/findings.md, its plots, and the tables of other pages, from results.tar.xz.

`make findings` runs it. The prose is in template.md, whose figures are filled in from the results.
"""

import re
import tempfile
from pathlib import Path

import archive
import zoo_figures
from headline_figures import Headline
from pretrained_figures import PretrainedModels
from smallnorb_figures import SmallNorb

HERE = Path(__file__).resolve().parent
DOCS = HERE.parents[1] / "docs"
_BETWEEN_MARKERS = re.compile(r"(?s)(?<=<!-- finding -->\n).*?(?=<!-- end -->)")


def render(folder: Path) -> tuple[dict[Path, str], dict[Path, bytes]]:
    """The text of each page and the bytes of each plot, from the unpacked archive."""
    pretrained = PretrainedModels(folder / "pretrained")
    headline = Headline(folder / "headline")
    norb = SmallNorb(folder / "viewpoints_smallnorb")

    template = (HERE / "template.md").read_text(encoding="utf-8")
    findings = template.format(
        **headline.quotable(),
        **pretrained.quotable(),
        **norb.quotable(),
        smallnorb=norb.table(),
        smallnorb_novel_gaps=norb.novel_gaps_table(),
        smallnorb_matched_gaps=norb.matched_gaps_table(),
        smallnorb_picking=norb.picking_table(),
        smallnorb_checks=norb.checks_table(),
        summary=headline.summary_table(),
        errors=headline.errors_table(),
        cells=headline.cells_table(),
        audits=headline.audits_table(),
        transfer=headline.transfer_table(),
        modern_gaps=headline.gaps_table("modern"),
    )
    pretrained_tables = [f"{pretrained.table()}\n\n{pretrained.attacks_table()}"]
    zoo_tables = [
        zoo_figures.networks_table(folder / "zoo"),
        zoo_figures.routings_table(folder / "routings"),
    ]
    pages = {
        DOCS / "findings.md": findings,
        DOCS / "pretrained.md": _filled(DOCS / "pretrained.md", pretrained_tables),
        DOCS / "zoo.md": _filled(DOCS / "zoo.md", zoo_tables),
    }
    plots = {DOCS / "headline.png": headline.plot(), DOCS / "smallnorb.png": norb.plot()}
    return pages, plots


def _filled(file: Path, tables: list[str]) -> str:
    """The file's text, with one of `tables` between each pair of markers."""
    text, *pieces = _BETWEEN_MARKERS.split(file.read_text(encoding="utf-8"))
    for table, piece in zip(tables, pieces, strict=True):
        text += f"\n{table}\n\n{piece}"
    return text


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as unpacked:
        archive.unpack(Path(unpacked))
        pages, plots = render(Path(unpacked))
    for path, content in pages.items():
        path.write_text(content, encoding="utf-8")
    for path, picture in plots.items():
        path.write_bytes(picture)
