"""Decodes the pictures of files or of a table's rows, and names all the broken ones at once."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sr_jax.data import decoding_jobs, image_cache, picture_files, resizing
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.survey import Survey, listed, text
from sr_jax.data.decoding_jobs import Decoded, Job, Origins, Row
from sr_jax.data.picture_files import Picture, Reading
from sr_jax.data.types import DataInfo
from sr_jax.errors import UserError
from sr_jax.runtime import storage

Named = tuple[object, Picture]
"""What messages call a picture, and the picture."""

_HEADER = np.dtype([("height", "<u4"), ("width", "<u4"), ("is_grey", "?")])
_LEAST_16_BIT_PEAK = 16384
"""Cameras store 10 to 14 bits in 16, so a lower peak leaves the value of white unclear."""
_LEAST_16_BIT_PEAK_OF_FEW = 4096
"""Once other pictures have shown the scale, one picture or a held-out set may just be dark."""
_FAULTS = {
    "has_more_frames": (
        "is a stack or an animation, and a model takes one picture. Save the frame that you want "
        "by itself"
    ),
    "is_blank": (
        "is blank: it is drawn in white, and its transparency is filled with white too. Save it "
        "on a dark background"
    ),
}
"""For each fact that makes a picture unusable, the end of a message about it."""


class File(NamedTuple):
    """One labelled image file."""

    path: Path
    label: str
    split: str
    group: str = ""


class Pictures(NamedTuple):
    """One split's encoded pictures.

    Attributes:
      origin: where the split is, for messages.
      origins: gives the keys by which the cache knows the pictures.
      named: gives each picture, with what messages call it.
    """

    origin: str
    origins: Callable[[], Origins]
    named: Callable[[], Iterable[Named]]

    @classmethod
    def of_files(cls, origin: str, paths: Sequence[Path]) -> "Pictures":
        """The pictures of files that hold one each."""
        origins = functools.cache(lambda: Origins.of_files(paths))
        return cls(origin, origins, lambda: zip(paths, paths, strict=True))


def read_pictures(files: Sequence[storage.PathLike], info: DataInfo) -> np.ndarray:
    """Image files, prepared as a run's test images were.

    They are scaled, resized, and cropped or put on the run's canvas.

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
    missing = [path for path in paths if not path.is_file()]
    if missing:
        raise UserError(f"There is no file {listed(missing)}.")
    images, broken, peaks = read_unchecked(paths, info)
    broken = unclear_scales(peaks, paths) | broken
    _refuse_broken([broken[index] for index in sorted(broken)])
    return images


def read_unchecked(
    paths: Sequence[Path], info: DataInfo
) -> tuple[np.ndarray, dict[int, str], dict[int, float]]:
    """As `read_pictures`, but it refuses no file.

    Returns:
      The images; a message for each broken file, whose image means nothing; and for
      `unclear_scales`, the peak of each 16-bit file whose white is not known. Both are by index.
    """
    reading = Reading(info.stored_shape, info.pixel_max, info.resize)
    # Nothing is cached, so the files' states do not matter, and one that has just vanished is only
    # broken.
    unknown = np.zeros(len(paths), np.uint64)
    pictures = Pictures(
        "",
        lambda: Origins(unknown, unknown, len(paths) << 16),
        lambda: zip(paths, paths, strict=True),
    )
    decoded = decoding_jobs.in_memory(_job(pictures, reading))

    broken = _faults(decoded.facts, pictures) | decoded.broken
    peaks = {}
    if not info.pixel_max:
        with_16_bits = np.flatnonzero(decoded.facts["bits"] == 16).tolist()
        peaks = {index: float(decoded.facts["peak"][index]) for index in with_16_bits}
    images = resizing.centre_crop(decoded.read(np.arange(len(paths))), info.shape)
    return images, broken, peaks


def unclear_scales(peaks: Mapping[int, float], paths: Sequence[Path]) -> dict[int, str]:
    """A message for each 16-bit picture that is too dark to show its scale, by its index.

    A dark picture is believed only beside one that shows the scale. So `peaks` must be those of all
    the files that the user gave, and not of one batch.
    """
    is_scale_shown = any(peak >= _LEAST_16_BIT_PEAK for peak in peaks.values())
    least_peak = _LEAST_16_BIT_PEAK_OF_FEW if is_scale_shown else _LEAST_16_BIT_PEAK
    messages = {}
    for index, peak in peaks.items():
        if peak < least_peak:
            messages[index] = (
                f"{text(paths[index])} has 16 bits and reaches only {peak:g} of 65535, so its "
                "scale is unclear. Set data.pixel_max to the value of white, such as 4095 for 12 "
                "bits, or 65535."
            )
    return messages


@dataclasses.dataclass
class Decoder:
    """Gives the `shape` and `decode` of `FoundImages` whose pictures are encoded.

    Attributes:
      splits: the pictures of each split.
      check: is given the splits that were decoded, the facts about their pictures, and a survey for
          any problems.
    """

    splits: dict[str, Pictures]
    options: Options
    survey: Survey
    check: Callable[[Sequence[str], np.ndarray, Survey], None] | None = None

    def __post_init__(self) -> None:
        if self.options.layout:
            self.survey.problem(
                f"data.layout={self.options.layout} would have no effect: it is for arrays, and "
                "these are images."
            )

    def shape(self) -> tuple[int, ...]:
        """The (H, W, C) to train at, from the pictures' headers."""
        headers = {}
        for split, pictures in self.splits.items():
            headers[split] = self._cached(_header_job(pictures), "headers")
        if any(result.broken for result in headers.values()):
            # Decoding also finds the files that are cut short, so that the user learns of all at
            # once.
            jobs = [_job(pictures, self._reading((1, 1, 1))) for pictures in self.splits.values()]
            messages: list[str] = []
            for job in jobs:
                messages += decoding_jobs.in_memory(job).broken.values()
            _refuse_broken(messages)

        train = headers["train"].facts
        sizes = list(zip(train["height"].tolist(), train["width"].tolist(), strict=True))
        size = self.options.image_size or resizing.default_size(sizes, self.options.rules)
        channels = 1 if train["is_grey"].all() else 3
        return (*size, channels)

    def decode(
        self, splits: Sequence[str], shape: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The images of some splits, one after the other, and the facts about them."""
        results = []
        with Survey(self.survey.root, strict=self.survey.strict) as survey:
            for split in splits:
                pictures = self.splits[split]
                reading = self._reading(shape)
                result = self._cached(_job(pictures, reading), reading)
                if not result.broken:
                    is_first = split == splits[0]
                    self._check_scale(pictures.origin, result.facts, is_first, survey)
                    faults = list(_faults(result.facts, pictures).values())
                    if faults:
                        survey.problem(_with_advice(faults))
                # Grey pictures are often saved in colour. The model then gets one channel, for
                # every split.
                if split == "train" and not self.options.run and result.facts["is_grey"].all():
                    result = _first_channel(result)
                    shape = (*shape[:2], 1)
                results.append(result)

            _refuse_broken([message for result in results for message in result.broken.values()])
            pixels, facts = decoding_jobs.joined(results)
            if self.check:
                self.check(splits, facts, survey)
        return pixels, facts

    def _reading(self, shape: tuple[int, ...]) -> Reading:
        options = self.options
        pixel_max = options.pixel_max or options.pixel_max_of_run
        return Reading(shape, pixel_max, options.resize, options.rules.follows_tags)

    def _cached(self, job: Job, how: object) -> Decoded:
        return image_cache.decoded(job, (self.survey.root.resolve(), how), self.options.cache)

    def _check_scale(self, origin: str, facts: np.ndarray, is_first: bool, survey: Survey) -> None:
        """Refuses an unclear value of white."""
        given = self.options.pixel_max
        is_white_known = bool(given or self.options.pixel_max_of_run)
        peaks = {}
        for bits in set(facts["bits"].tolist()):
            peaks[bits] = float(facts["peak"][facts["bits"] == bits].max())
        least_peak = _LEAST_16_BIT_PEAK if is_first else _LEAST_16_BIT_PEAK_OF_FEW
        if not is_white_known and 16 in peaks and peaks[16] < least_peak:
            survey.problem(
                f"The 16-bit images in {origin} reach only {peaks[16]:g} of 65535, so their scale "
                "is unclear. Set data.pixel_max to the value of white, such as 4095 for 12 bits, "
                "or 65535."
            )
        if given and peaks.get(8, 0) > given:
            survey.problem(
                f"The images in {origin} reach {peaks[8]:g}, which is more than "
                f"data.pixel_max={given:g}."
            )
        if given and given > 255 and is_first and set(peaks) == {8}:
            survey.problem(
                f"data.pixel_max={given:g} would have no effect: the images in {origin} have 8 "
                "bits."
            )


def _header_job(pictures: Pictures) -> Job:
    """A job that gives each picture's header as its facts, and no pixels."""

    def header(picture: Picture) -> Row:
        return np.zeros(0, np.uint8), tuple(picture_files.header(picture))

    decode = _or_why_not(header)
    return Job(pictures.origins(), pictures.named, decode, (0,), _HEADER, "opening images")


def _job(pictures: Pictures, reading: Reading) -> Job:
    channels = reading.shape[2]
    if channels not in (1, 3):
        raise UserError(f"The model takes {channels} channels, and an image file gives 1 or 3.")
    decode = _or_why_not(lambda picture: picture_files.decode(picture, reading))
    return Job(pictures.origins(), pictures.named, decode, reading.shape, picture_files.FACTS)


def _or_why_not(read: Callable[[Picture], Row]) -> Callable[[Named], Row | str]:
    """Wraps `read`, so that a broken picture gives a message and does not raise."""

    def attempt(named: Named) -> Row | str:
        name, picture = named
        try:
            return read(picture)
        except picture_files.Unreadable as error:
            return f"{text(name)} cannot be read as an image: {error.reason}."

    return attempt


def _first_channel(decoded: Decoded) -> Decoded:
    return decoded._replace(read=lambda rows: decoded.read(rows)[..., :1])


def _faults(facts: np.ndarray, pictures: Pictures) -> dict[int, str]:
    """A message for each picture that was decoded, but cannot be used, by its index."""
    faults = {}
    for fact, fault in _FAULTS.items():
        for index in np.flatnonzero(facts[fact]).tolist():
            faults[index] = fault
    if not faults:
        return {}
    messages = {}
    for index, (name, _) in enumerate(pictures.named()):
        if index in faults:
            messages[index] = f"{text(name)} {faults[index]}."
    return messages


def _with_advice(messages: Sequence[str]) -> str:
    them = "it" if len(messages) == 1 else f"these {len(messages):,}"
    advice = f"Fix or remove {them}. In training, data.exclude also leaves files out."
    return "\n".join([*messages, advice])


def _refuse_broken(messages: Sequence[str]) -> None:
    if messages:
        raise UserError(_with_advice(messages))
