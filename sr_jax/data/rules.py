"""The rules by which files become a run's images and splits."""

from typing import NamedTuple


class Rules(NamedTuple):
    """Which rules are on. For a new run, all are.

    A stored run keeps the rules that it began with, and so its images and splits.

    Attributes:
      version: is recorded as `DataInfo.split_rule`.
      follows_tags: follow ICC profiles, a TIFF's tags, Parquet's column of splits, and EMNIST's
          layout.
      keeps_copies_together: an image's exact copies and its group stay in one split, and none is
          held out if the initial weights trained on it.
      keeps_variants_together: so do its near copies, the files that are named as its variants, and
          groups that are only spelt differently.
      follows_hub_tables: a `metadata.csv` or the like gives the labels without being named.
      takes_typical_size: where no size of image is common, the default is the median size.
    """

    version: int = 3
    follows_tags: bool = True
    keeps_copies_together: bool = True
    keeps_variants_together: bool = True
    follows_hub_tables: bool = True
    takes_typical_size: bool = True


CURRENT = Rules()
