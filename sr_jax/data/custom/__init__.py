"""Reads the user's own images.

Every entry under `data.path` is used, or is named with the reason why it is not.

`own_images` picks a reader: `image_files`, `parquet`, `npz` or `idx_files`. Each gives
`FoundImages`, with one row for each image. A `Survey` collects what is left out, and the reasons to
refuse the data.
"""
