"""Writes docs/findings.md, its plots, and what other pages take from results.tar.xz: `make
findings`.

The prose is in template.md, which begins with the README's summary. Every figure in it is filled in
from the results.
"""

import re
import tempfile
from pathlib import Path

import archive
import zoo_figures
from figures import Study
from pretrained_figures import PretrainedModels
from smallnorb_figures import SmallNorb
from viewpoint_figures import Viewpoints

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def render(folder: Path) -> tuple[dict[Path, str], dict[Path, bytes]]:
    """The text of each page and the bytes of each plot, from the unpacked archive."""
    pretrained, viewpoints = (
        PretrainedModels(folder / "pretrained"),
        Viewpoints(folder / "viewpoints_mnist"),
    )
    study = Study(
        folder / "robustness", {score["weights"]: score for score in pretrained.scores.values()}
    )
    norb = SmallNorb(folder / "viewpoints_smallnorb")
    page = (
        (HERE / "template.md")
        .read_text(encoding="utf-8")
        .format(
            **study.quotable(),
            **viewpoints.quotable(),
            **pretrained.quotable(),
            **norb.quotable(),
            smallnorb=norb.table(),
            smallnorb_gaps=norb.gaps_table(),
            smallnorb_picking=norb.picking_table(),
            smallnorb_checks=norb.checks_table(),
            models=study.models_table(),
            untargeted=study.pairs_table("untargeted"),
            targeted=study.pairs_table("targeted"),
            audits=study.audits_table(),
            viewpoints=viewpoints.table(),
        )
    )
    summary = (
        page.split("\n\n", 1)[1]
        .split("\n\n## ")[0]
        .replace("](smallnorb.png)", "](docs/smallnorb.png)")
    )
    tables = f"{pretrained.table()}\n\n{pretrained.attacks_table()}"
    parts = {
        ROOT / "README.md": [summary],
        ROOT / "docs/pretrained.md": [tables],
        ROOT / "docs/zoo.md": [
            zoo_figures.networks_table(folder / "zoo"),
            zoo_figures.routings_table(folder / "routings"),
        ],
    }
    plotted = {"findings": study, "viewpoints": viewpoints, "smallnorb": norb}
    return (
        {
            ROOT / "docs/findings.md": page,
            **{file: _filled(file, some) for file, some in parts.items()},
        },
        {ROOT / f"docs/{name}.png": source.plot() for name, source in plotted.items()},
    )


def _filled(file: Path, parts: list[str]) -> str:
    """The file's text, with one of `parts` between each pair of markers."""
    text, waiting = file.read_text(encoding="utf-8"), iter(parts)
    return re.sub(
        r"(?s)(<!-- finding -->\n).*?(?=<!-- end -->)",
        lambda m: f"{m[1]}\n{next(waiting)}\n\n",
        text,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as unpacked:
        archive.unpack(Path(unpacked))
        pages, plots = render(Path(unpacked))
    for path, content in pages.items():
        path.write_text(content, encoding="utf-8")
    for path, picture in plots.items():
        path.write_bytes(picture)
