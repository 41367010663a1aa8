"""Reads the user's own images.

Every entry under `data.path` is used, or is named with the reason why it is not.

`reading` picks a reader: `folders`, `label_table`, `parquet`, or `arrays` for `npz` and IDX files.
Every reader gives a `Listing`, with one row for each image. `columns` chooses a table's columns,
`listing` checks labels and split names, and `pictures` decodes image files. The `Inventory`
collects what is left out, and the reasons to refuse the data.
"""
