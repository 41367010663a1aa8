"""Matplotlib figures, drawn without pyplot, and so without global state.

Users' names are never parsed as maths.
"""

import collections
import io
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sr_jax.attacks.norms import NORMS
from sr_jax.types import Json

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#777777")
MARKERS = "osD^vP*X<>h"
_NO_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_SETTINGS: Any = {"pdf.fonttype": 42, "svg.hashsalt": "sr_jax"}
"""Conferences refuse Type 3 fonts, so PDFs get TrueType. The salt fixes the ids in an SVG."""
_EXPLANATION_TITLE = "An explanation by sr_jax"
_drawing = threading.Lock()  # Matplotlib's font cache is not safe to share.


def render(figure: Figure, kind: str = "png", title: str | None = None) -> bytes:
    """A figure as `png`, `svg` or `pdf`, with a `title` in its metadata.

    The same figure gives the same bytes.
    """
    buffer = io.BytesIO()
    metadata: dict[str, Any] = dict(_NO_DATE.get(kind, {}))
    if title:
        metadata["Title"] = title
    with _drawing, matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        # Such as in the name of a user's folder.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        warnings.filterwarnings("ignore", "constrained_layout not applied")
        figure.savefig(buffer, format=kind, dpi=110, metadata=metadata)
    return buffer.getvalue()


def class_captions(classes: Sequence[str], width: int = 16) -> list[str]:
    """A caption of at most `width` characters for each class, such that a reader can tell them all
    apart.

    A name that the font cannot draw, such as one in Chinese, becomes `class 3`. Names that would
    look the same once they are shortened start with the number of their class.
    """
    drawable = font_manager.get_font(
        font_manager.findfont(font_manager.FontProperties())
    ).get_charmap()
    names = [
        name if all(ord(c) in drawable for c in name) else f"class {n}"
        for n, name in enumerate(classes)
    ]
    uses = collections.Counter(_shortened(name, width) for name in names)
    return [
        _shortened(name if uses[_shortened(name, width)] == 1 else f"{n}: {name}", width)
        for n, name in enumerate(names)
    ]


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def show(axes: Axes, image: np.ndarray, caption: str = "", is_wrong: bool = False) -> None:
    """Draws an image [H, W, C] in [0, 1], with a caption under it."""
    axes.imshow(
        np.clip(image if image.shape[-1] == 3 else image.mean(axis=-1), 0, 1),
        cmap="gray",
        vmin=0,
        vmax=1,
    )
    axes.set(xticks=[], yticks=[])
    axes.set_xlabel(
        _shortened(caption, 16),
        fontsize=9,
        parse_math=False,
        color=COLOURS[1] if is_wrong else "black",
        weight="bold" if is_wrong else None,
    )


def perturbations(arrays: Mapping[str, np.ndarray], classes: Sequence[str], title: str) -> bytes:
    """The paper's picture, as a PNG: clean images, perturbations and adversarial images, with the
    labels given.
    """
    clean, adversarial = arrays["shown_clean"], arrays["shown_adversarial"]
    change, captions = adversarial - clean, class_captions(classes, 12)
    figure = Figure((max(1.15 * len(clean) + 0.5, 6.0), 4.8), layout="constrained")
    grid = figure.subplots(3, len(clean), squeeze=False)
    for index, column in enumerate(grid.T):
        label, before, after = (
            arrays[key][arrays["shown"][index]]
            for key in ("labels", "clean_predictions", "adversarial_predictions")
        )
        most = float(np.abs(change[index]).max())
        column[0].set_title(f"true: {captions[label]}", fontsize=9, parse_math=False)
        show(column[0], clean[index], captions[before], before != label)
        show(column[1], 0.5 + change[index] / (2 * most or 1), f"±{255 * most:.1f}/255")
        show(column[2], adversarial[index], captions[after], after != label)
    for axes, name in zip(grid[:, 0], ("clean", "perturbation", "adversarial"), strict=True):
        axes.set_ylabel(name)
    figure.suptitle(
        f"{title}\nUnder each image is the model's label, in bold where it is wrong", fontsize=10
    )
    return render(figure)


def is_explanation(png: bytes) -> bool:
    """Whether a file's content is a picture that `explanation` drew."""
    return _EXPLANATION_TITLE.encode() in png[:1000]


def explanation(
    image: np.ndarray,
    caption: str,
    probability: float,
    shares: np.ndarray,
    method: str,
    gradient: np.ndarray,
) -> bytes:
    """An image, the share of each position drawn over it, and the size of the input gradient, as a
    PNG.
    """
    figure = Figure((9.6, 4.3), layout="constrained")
    plain, routed, steep = figure.subplots(1, 3)
    show(plain, image)
    plain.set_anchor("S")  # As a colour bar does for the other two.
    show(routed, image.mean(axis=-1, keepdims=True))
    heat = routed.imshow(
        100 * shares,
        cmap="inferno",
        vmin=0,
        alpha=0.65,
        extent=routed.images[0].get_extent(),
        interpolation="nearest",
    )
    size = np.abs(gradient).max(axis=-1)
    # Otherwise a few pixels would leave all the others dark.
    top = float(np.percentile(size, 99)) or None
    slopes = steep.imshow(size, cmap="inferno", vmin=0, vmax=top)
    steep.set(xticks=[], yticks=[])
    figure.colorbar(
        heat, ax=routed, location="bottom", shrink=0.8, label="share in the predicted class, %"
    )
    figure.colorbar(
        slopes,
        ax=steep,
        location="bottom",
        shrink=0.8,
        label="|d log-odds / d pixel|",
        extend="max",
    )
    plain.set_title(f"{caption}, p = {probability:.2f}", parse_math=False)
    routed.set_title(method)
    steep.set_title("input gradient")
    return render(figure, title=_EXPLANATION_TITLE)


def accuracy_against_eps(results: Sequence[Json]) -> bytes:
    """An audit's accuracy after each attack, as a PNG."""
    results = sorted(results, key=lambda result: result["eps"])
    norm = NORMS[results[0]["norm"]]
    sizes = [0, *(norm.scale * result["eps"] for result in results)]
    start = 100 * results[0]["clean_accuracy"]
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    *earlier, last = results[0]["attacks"]
    for index, name in enumerate(earlier):
        after = [start, *(100 * result["attacks"][name] for result in results)]
        colour, marker = COLOURS[index % len(COLOURS)], MARKERS[(index + 1) % len(MARKERS)]
        axes.plot(
            sizes, after, ":", color=colour, marker=marker, fillstyle="none", label=f"after {name}"
        )
    robust = np.array([100 * result["robust_accuracy"] for result in results])
    axes.plot(sizes, [start, *robust], "k-o", label=f"after {last}: robust accuracy")
    ends = 100 * np.array([result["interval"] for result in results]).T
    axes.errorbar(sizes[1:], robust, np.abs(ends - robust), fmt="none", ecolor="k", capsize=3)
    axes.set(xlabel=f"ε, {norm.unit}", ylabel="accuracy, %", ylim=(-2, 102))
    axes.set_title(f"Audit of {results[0]['examples']:,} images, with 95% intervals", fontsize=10)
    axes.legend(fontsize=8, frameon=False)
    axes.grid(alpha=0.25)
    return render(figure)


def accuracy_curve(result: Json) -> bytes:
    """The accuracy at every ε, from each image's least perturbation, as a PNG."""
    norm, curve = NORMS[result["norm"]], result["curve"]
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    sizes, accuracy = norm.scale * np.array(curve["eps"]), 100 * np.array(curve["accuracy"])
    axes.step(
        [*sizes, 1.05 * sizes[-1] or 1], [*accuracy, accuracy[-1]], where="post", color=COLOURS[0]
    )
    if result["median"]:
        axes.axvline(norm.scale * result["median"], color="k", linestyle=":", label="median")
        axes.legend(fontsize=8, frameon=False)
    axes.set(xlabel=f"ε, {norm.unit}", ylabel="accuracy, %", ylim=(-2, 102))
    axes.set_xlim(left=0)
    axes.set_title(f"Least perturbations of {result['examples']:,} images", fontsize=10)
    axes.grid(alpha=0.25)
    return render(figure)
