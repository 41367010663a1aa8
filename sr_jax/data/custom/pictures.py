"""Decodes many pictures, from files or from a table's rows, and names all the broken ones at once."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sr_jax.data import cache, images
from sr_jax.data.custom.inventory import Inventory, listed, text
from sr_jax.data.custom.listing import Listing, Options, numbered, numbered_groups
from sr_jax.data.types import DataInfo, is_grey
from sr_jax.errors import UserError
from sr_jax.runtime import console, storage

Named = tuple[object, images.Picture]
"""What messages call a picture, and the picture."""
_RECORD = np.dtype(
    [
        ("key", "<u8"),
        ("bits", "u1"),
        ("peak", "<f8"),
        ("blank", "?"),
        ("animated", "?"),
        ("grey", "?"),
    ]
)


class File(NamedTuple):
    """One row of a listing of image files."""

    path: Path
    label: str
    split: str
    group: str


def read_pictures(files: Sequence[storage.PathLike], info: DataInfo) -> np.ndarray:
    """Image files, prepared as a run's test images were: scaled, resized, and cropped or put on its
    canvas.

    Args:
      files: N paths.
      info: of the run's data.

    Returns:
      uint8 [N, H, W, C], of `info.shape`.

    Example:
      >>> from sr_jax.data import DataInfo, read_pictures
      >>> read_pictures([], DataInfo((8, 8, 1), ("a", "b"))).shape
      (0, 8, 8, 1)
    """
    paths = [Path(file).expanduser() for file in files]
    if missing := [path for path in paths if not path.is_file()]:
        raise UserError(f"There is no file {listed(missing)}.")
    named = list(zip(paths, paths, strict=True))
    result = cache.in_memory(_decoding(paths, len(paths), named, info.stored_shape, info.pixel_max))
    _report([result], named)
    peaks = _peaks(result.columns[1])
    if not info.pixel_max and peaks.get(16, 65535) < 4096:
        console.warn(
            f"the 16-bit images reach only {peaks[16]:g} of 65535, so they are almost black. "
            "If they have 10 or 12 bits, scale them to 8 or 16 bits first."
        )
    return images.centre_crop(result.columns[0], info.shape)


def sort_key(path: Path) -> tuple[str, str]:
    """Sorts files so that neither their suffixes nor the way that accents are stored changes their
    order.
    """
    return text(path.with_suffix("")), path.suffix.lower()


def of_files(
    origins: dict[str, str], files: Iterable[File], options: Options, inventory: Inventory
) -> Listing:
    """The listing of image files.

    The classes take turns: first each class's first file, then its second, and so on.
    """
    turns, counts = [], collections.Counter[tuple[str, str]]()
    for file in sorted(files, key=lambda file: sort_key(file.path)):
        counts[file.split, file.label] += 1
        turns.append((counts[file.split, file.label], file))
    rows = [file for _, file in sorted(turns, key=lambda turn: (turn[0], turn[1].label))]
    splits, (classes, labels) = (
        np.array([row.split for row in rows]),
        numbered([row.label for row in rows]),
    )
    names = np.array([inventory.name(row.path) for row in rows], object)
    groups = numbered_groups([row.group for row in rows], lambda index: names[index], options)

    paths = {split: [row.path for row in rows if row.split == split] for split in origins}
    counts_by_split = {split: len(some) for split, some in paths.items()}
    # The files' paths are all that the cache needs to know of the rows.
    options = options._replace(groups=None)
    found = Pictures(
        origins,
        counts_by_split,
        paths,
        lambda split: ((x, x) for x in paths[split]),
        options,
        inventory,
    )
    return Listing(origins, splits, classes, labels, groups, found.shape, found.decode, names)


@dataclasses.dataclass
class Pictures:
    """The `shape` and `decode` of a listing of encoded pictures.

    `of_split` gives `counts[split]` pictures, in order, which it reads from `files[split]`.
    """

    origins: dict[str, str]
    counts: dict[str, int]
    files: dict[str, list[Path]]
    of_split: Callable[[str], Iterator[Named]]
    options: Options
    inventory: Inventory

    def __post_init__(self) -> None:
        if layout := self.options.layout:
            self.inventory.problem(
                f"data.layout={layout} would have no effect: it is for arrays, and these are "
                "images."
            )

    def shape(self) -> tuple[int, ...]:
        def header(picture: images.Picture) -> list[tuple[int, ...]]:
            found = images.header(picture)
            return [(*found.size, found.is_grey)]

        results, columns = {}, [np.dtype(("<u4", 3))]
        for split in self.origins:
            rows = self.files[split], self.counts[split], self.of_split(split)
            results[split] = self._decoded(
                split, cache.Job(*rows, _or_why_not(header), columns, "opening images")
            )
        if any(result.broken for result in results.values()):
            # It finds the other broken files too, such as those cut short.
            self.decode(list(self.origins), (1, 1, 1))
            _report(list(results.values()), ())
        headers = [
            images.Header((height, width), grey)
            for height, width, grey in results["train"].columns[0].tolist()
        ]
        size = self.options.image_size or images.usual_size(headers)
        return (*size, 1 if all(header.is_grey for header in headers) else 3)

    def decode(
        self, splits: Sequence[str], shape: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        options, results = self.options, []
        reading = options.pixel_max or options.pixel_max_of_run, not options.earlier_release
        with Inventory(self.inventory.root, strict=self.inventory.strict) as inventory:
            for split in splits:
                job = _decoding(
                    self.files[split], self.counts[split], self.of_split(split), shape, *reading
                )
                results.append(self._decoded(split, job))
                if any(result.broken for result in results):
                    continue
                pixels, records = results[-1].columns
                _check_scale(
                    self.origins[split], _peaks(records), split == splits[0], options, inventory
                )
                if split == splits[0] and records["blank"].all():
                    inventory.problem(
                        f"All images in {self.origins[split]} are the same plain white. They are "
                        "drawn in white, and their transparency is filled with white too. Save "
                        "them on a dark background."
                    )
                if split == "train" and not options.run and records["grey"].all():
                    # Some were saved as colour.
                    results[-1].columns[0], shape = pixels[..., :1], (*shape[:2], 1)
            _report(results, (named for split in splits for named in self.of_split(split)))
        pixels, records = cache.joined(results)
        return pixels, records["key"]

    def _decoded(self, split: str, job: cache.Job) -> cache.Result:
        return cache.decoded(
            job, (self.inventory.root.resolve(), split, self.options.for_cache), self.options.cache
        )


def _check_scale(
    origin: str, peaks: dict[int, float], is_first: bool, options: Options, inventory: Inventory
) -> None:
    """Refuses an unclear value of white.

    `peaks` has a split's highest value for each depth in bits.
    """
    given, of_run = options.pixel_max, options.pixel_max_of_run
    # Cameras store 10 to 14 bits in 16. A small held-out set may just be dark, so it may have a
    # lower peak.
    if (
        not (given or of_run)
        and 16 in peaks
        and peaks[16] < (16384 if is_first and not options.run else 4096)
    ):
        inventory.problem(
            f"The 16-bit images in {origin} reach only {peaks[16]:g} of 65535, so their scale is "
            "unclear. Set data.pixel_max to the value of white, such as 4095 for 12 bits, or "
            "65535."
        )
    if given and peaks.get(8, 0) > given:
        inventory.problem(
            f"The images in {origin} reach {peaks[8]:g}, which is more than "
            f"data.pixel_max={given:g}."
        )
    if given and given > 255 and is_first and set(peaks) == {8}:
        inventory.problem(
            f"data.pixel_max={given:g} would have no effect: the images in {origin} have 8 bits."
        )


def _decoding(
    files: Sequence[Path],
    count: int,
    pictures: Iterable[Named],
    shape: tuple[int, ...],
    white: float | None,
    follow_tags: bool = True,
) -> cache.Job:
    """The job that gives each picture's pixels and `_RECORD`.

    The last three arguments are those of `images.decode`.
    """
    if shape[2] not in (1, 3):
        raise UserError(f"The model takes {shape[2]} channels, and an image file gives 1 or 3.")

    def decode(picture: images.Picture) -> tuple[np.ndarray, tuple[object, ...]]:
        pixels, key, bits, peak, is_transparent, is_animated = images.decode(
            picture, shape, white, follow_tags
        )
        return pixels, (
            key,
            bits,
            peak,
            is_transparent and pixels.min() == 255,
            is_animated,
            is_grey(pixels),
        )

    return cache.Job(
        files, count, pictures, _or_why_not(decode), (np.dtype((np.uint8, shape)), _RECORD)
    )


def _or_why_not(
    read: Callable[[images.Picture], Sequence[object]],
) -> Callable[[Named], Sequence[object] | str]:
    """`read`, which gives a message for a broken picture."""

    def attempt(named: Named) -> Sequence[object] | str:
        try:
            return read(named[1])
        except images.Unreadable as error:
            return f"{text(named[0])} cannot be read as an image: {error.reason}."

    return attempt


def _peaks(records: np.ndarray) -> dict[int, float]:
    """The highest value for each depth in bits."""
    return {
        bits: float(records["peak"][records["bits"] == bits].max())
        for bits in set(records["bits"].tolist())
    }


def _report(results: Sequence[cache.Result], pictures: Iterable[Named]) -> None:
    """Raises if any of the results' `pictures` was broken, and warns of those that were read only
    in part.
    """
    if broken := [message for result in results for message in result.broken]:
        advice = f"Fix or remove {'it' if len(broken) == 1 else f'these {len(broken):,}'}"
        raise UserError(
            "\n".join([*broken, f"{advice}. In training, data.exclude also leaves files out."])
        )
    records = np.concatenate([result.columns[1] for result in results])
    names = [name for name, _ in pictures] if (records["animated"] | records["blank"]).any() else []
    animated, blank = (
        [names[row] for row in np.flatnonzero(records[flag])] for flag in ("animated", "blank")
    )
    if animated:
        console.warn(f"only the first frame or page is read of {listed(animated)}.")
    if blank:
        console.warn(
            f"{len(blank):,} transparent image(s) are blank on white: {listed(blank[:5])}."
        )
