"""Matplotlib figures, drawn without pyplot, and so without global state.

Users' names are never parsed as maths.
"""

import collections
import functools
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
        # The font may lack a character, such as one in the name of a user's folder.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        warnings.filterwarnings("ignore", "constrained_layout not applied")
        figure.savefig(buffer, format=kind, dpi=110, metadata=metadata)
    return buffer.getvalue()


def class_captions(classes: Sequence[str], width: int = 16) -> list[str]:
    """A caption of at most `width` characters for each class, to tell them all apart.

    A name that the font cannot draw, such as one in Chinese, becomes `class 3`. Names that would
    look the same once they are shortened start with the number of their class.
    """
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    drawable = font.get_charmap()
    names = []
    for number, name in enumerate(classes):
        can_be_drawn = all(ord(character) in drawable for character in name)
        names.append(name if can_be_drawn else f"class {number}")

    captions = [_shortened(name, width) for name in names]
    uses = collections.Counter(captions)
    for number, name in enumerate(names):
        if uses[captions[number]] > 1:
            captions[number] = _shortened(f"{number}: {name}", width)
    return captions


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def show(axes: Axes, image: np.ndarray, caption: str = "", is_wrong: bool = False) -> None:
    """Draws an image [H, W, C] in [0, 1], with a caption under it."""
    pixels = image if image.shape[-1] == 3 else image.mean(axis=-1)
    axes.imshow(np.clip(pixels, 0, 1), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[])
    axes.set_xlabel(
        _shortened(caption, 16),
        fontsize=9,
        parse_math=False,
        color=COLOURS[1] if is_wrong else "black",
        weight="bold" if is_wrong else None,
    )


def perturbations(arrays: Mapping[str, np.ndarray], classes: Sequence[str], title: str) -> bytes:
    """The paper's picture of clean images, perturbations and adversarial images, as a PNG.

    Under each image is the label that the model gives it.
    """
    clean = arrays["shown_clean"]
    adversarial = arrays["shown_adversarial"]
    change = adversarial - clean
    captions = class_captions(classes, width=12)
    figure = Figure((max(1.15 * len(clean) + 0.5, 6.0), 4.8), layout="constrained")
    grid = figure.subplots(3, len(clean), squeeze=False)
    for index, (top, middle, bottom) in enumerate(grid.T):
        row = arrays["shown"][index]
        label = arrays["labels"][row]
        before = arrays["clean_predictions"][row]
        after = arrays["adversarial_predictions"][row]
        largest = float(np.abs(change[index]).max())
        span = 2 * largest if largest else 1
        top.set_title(f"true: {captions[label]}", fontsize=9, parse_math=False)
        show(top, clean[index], captions[before], is_wrong=before != label)
        show(middle, 0.5 + change[index] / span, f"±{255 * largest:.1f}/255")
        show(bottom, adversarial[index], captions[after], is_wrong=after != label)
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
    """A PNG of an image, each position's share drawn over it, and the input gradient's size."""
    figure = Figure((9.6, 4.3), layout="constrained")
    image_axes, share_axes, gradient_axes = figure.subplots(1, 3)

    show(image_axes, image)
    image_axes.set_anchor("S")  # A colour bar does the same to the other two.
    image_axes.set_title(f"{caption}, p = {probability:.2f}", parse_math=False)

    show(share_axes, image.mean(axis=-1, keepdims=True))
    share_map = share_axes.imshow(
        100 * shares,
        cmap="inferno",
        vmin=0,
        alpha=0.65,
        extent=share_axes.images[0].get_extent(),
        interpolation="nearest",
    )
    share_axes.set_title(method)

    size = np.abs(gradient).max(axis=-1)
    # With a scale up to the largest size, a few pixels would leave all the others dark.
    top = float(np.percentile(size, 99))
    gradient_map = gradient_axes.imshow(size, cmap="inferno", vmin=0, vmax=top if top else None)
    gradient_axes.set(xticks=[], yticks=[])
    gradient_axes.set_title("input gradient")

    colour_bar = functools.partial(figure.colorbar, location="bottom", shrink=0.8)
    colour_bar(share_map, ax=share_axes, label="share in the predicted class, %")
    colour_bar(gradient_map, ax=gradient_axes, label="|d log-odds / d pixel|", extend="max")
    return render(figure, title=_EXPLANATION_TITLE)


def accuracy_against_eps(results: Sequence[Json]) -> bytes:
    """An audit's accuracy after each attack, as a PNG."""
    results = sorted(results, key=lambda result: result["eps"])
    norm = NORMS[results[0]["norm"]]
    sizes = [0, *(norm.scale * result["eps"] for result in results)]
    clean = 100 * results[0]["clean_accuracy"]
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    *earlier, last = results[0]["attacks"]
    for index, name in enumerate(earlier):
        after = [clean, *(100 * result["attacks"][name] for result in results)]
        colour = COLOURS[index % len(COLOURS)]
        marker = MARKERS[(index + 1) % len(MARKERS)]
        axes.plot(
            sizes, after, ":", color=colour, marker=marker, fillstyle="none", label=f"after {name}"
        )
    robust = np.array([100 * result["robust_accuracy"] for result in results])
    axes.plot(sizes, [clean, *robust], "k-o", label=f"after {last}: robust accuracy")
    ends = 100 * np.array([result["interval"] for result in results]).T
    axes.errorbar(sizes[1:], robust, np.abs(ends - robust), fmt="none", ecolor="k", capsize=3)
    axes.set(xlabel=f"ε, {norm.unit}", ylabel="accuracy, %", ylim=(-2, 102))
    axes.set_title(f"Audit of {results[0]['examples']:,} images, with 95% intervals", fontsize=10)
    axes.legend(fontsize=8, frameon=False)
    axes.grid(alpha=0.25)
    return render(figure)


def accuracy_curve(result: Json) -> bytes:
    """The accuracy at every ε, from each image's least perturbation, as a PNG."""
    norm = NORMS[result["norm"]]
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    sizes = norm.scale * np.array(result["curve"]["eps"])
    accuracy = 100 * np.array(result["curve"]["accuracy"])
    right_end = 1.05 * sizes[-1] if sizes[-1] else 1
    axes.step([*sizes, right_end], [*accuracy, accuracy[-1]], where="post", color=COLOURS[0])
    if result["median"]:
        axes.axvline(norm.scale * result["median"], color="k", linestyle=":", label="median")
        axes.legend(fontsize=8, frameon=False)
    axes.set(xlabel=f"ε, {norm.unit}", ylabel="accuracy, %", ylim=(-2, 102))
    axes.set_xlim(left=0)
    axes.set_title(f"Least perturbations of {result['examples']:,} images", fontsize=10)
    axes.grid(alpha=0.25)
    return render(figure)
