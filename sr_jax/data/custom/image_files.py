"""Labels a folder of image files, by a table or by the folders that they lie in.

One split may be labelled by a table, and another by its folders.
"""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sr_jax.data.custom import (
    class_folders,
    folder_tree,
    groups,
    label_table,
    labels,
    not_examples,
    stray_tables,
)
from sr_jax.data.custom.decoding import Decoder, File, Pictures
from sr_jax.data.custom.folder_tree import Folder
from sr_jax.data.custom.found_images import FoundImages
from sr_jax.data.custom.options import AS_THEY_ARE, Options
from sr_jax.data.custom.split_names import split_name, splits_of_rows
from sr_jax.data.custom.survey import Survey, listed


def find(top: Folder, options: Options, survey: Survey) -> FoundImages:
    """Gives every image under `top` a split and a class."""
    tables = _label_tables(top, options, survey)
    used = {file for file in top.all_others() if _is_one_of(file, tables)}
    folder_tree.leave_out_others(top, survey, used)

    if tables:
        files = _by_tables(top, tables, options, survey)
        origins = dict.fromkeys((file.split for file in files), listed(tables))
    else:
        options.refuse(
            ("file_column", "label_column"),
            "class folders have no table. Give a CSV as data.labels",
        )
        splits = class_folders.find_splits(top, options, survey)
        files = _by_folders(splits, options, survey)
        origins = {name: split.origin for name, split in splits.items()}

    split_lists = []
    if not options.run:
        split_lists = stray_tables.refuse_lists_of_splits(top, used, origins, survey)
    guesses_classes = not tables and options.labels != AS_THEY_ARE
    if guesses_classes:
        stray_tables.refuse_other_labels(top, files, split_lists, survey)
    return _found_images(origins, files, options, survey, checks_content=guesses_classes)


def _is_one_of(file: Path, tables: list[Path]) -> bool:
    return any(file.name == table.name and file.samefile(table) for table in tables)


def _label_tables(top: Folder, options: Options, survey: Survey) -> list[Path]:
    if options.labels == AS_THEY_ARE:
        return []
    if options.labels:
        return label_table.named_tables(options.labels, top.path)
    return stray_tables.hub_tables(top, options, survey) if options.rules.follows_hub_tables else []


def _by_tables(top: Folder, tables: list[Path], options: Options, survey: Survey) -> list[File]:
    """The images that the tables label. A split that they say nothing of may have class folders."""
    # Until the end of this function, a file's `split` holds its role.
    files = label_table.files_of(top, tables, options, survey)
    labelled = {file.path for file in files}
    for folder in class_folders.unwrapped(top, ()).with_images:
        role = split_name(folder.name).role
        inner = class_folders.unwrapped(folder, ())
        if role and len(inner.with_images) > 1 and labelled.isdisjoint(folder.all_images()):
            split = class_folders.classes_in(inner, survey)
            files += _by_folders({role: split}, options, survey)
            labelled.update(folder.all_images())

    unlisted = [path for path in top.all_images() if path not in labelled]
    if unlisted:
        survey.problem(
            f"{len(unlisted):,} image(s) in {top.path} have no row in {listed(tables)}: "
            f"{survey.names(unlisted)}. Add their rows, or leave them out with data.exclude."
        )
    roles = [file.split for file in files]
    splits = splits_of_rows(roles, lambda row: survey.name(files[row].path), survey)
    return [file._replace(split=split) for file, split in zip(files, splits, strict=True)]


def _by_folders(
    splits: dict[str, class_folders.Split], options: Options, survey: Survey
) -> list[File]:
    """The images in the splits' class folders, with the groups that their paths give."""
    files = class_folders.files_of(splits, options, survey)
    if not options.groups:
        return files
    group_names = groups.in_paths(options, (survey.name(file.path) for file in files))
    return [file._replace(group=group) for file, group in zip(files, group_names, strict=True)]


def _found_images(
    origins: dict[str, str],
    files: list[File],
    options: Options,
    survey: Survey,
    checks_content: bool,
) -> FoundImages:
    files = _classes_in_turn(files)
    classes, numbers = labels.numbered([file.label for file in files])
    names = np.array([survey.name(file.path) for file in files], object)
    group_names = groups.checked([file.group for file in files], lambda row: names[row], options)

    in_split = {}
    pictures = {}
    for split, origin in origins.items():
        in_split[split] = [file for file in files if file.split == split]
        pictures[split] = Pictures.of_files(origin, [file.path for file in in_split[split]])

    def check(splits: Sequence[str], facts: np.ndarray, survey: Survey) -> None:
        decoded = [file for split in splits for file in in_split[split]]
        not_examples.refuse_by_content(decoded, facts, survey)

    decoder = Decoder(pictures, options, survey, check if checks_content else None)
    splits = np.array([file.split for file in files])
    return FoundImages(
        origins, splits, classes, numbers, group_names, decoder.shape, decoder.decode, names
    )


def _classes_in_turn(files: list[File]) -> list[File]:
    """Each class's first file, then its second, and so on."""
    counts = collections.Counter[tuple[str, str]]()
    turns = []
    for file in sorted(files, key=lambda file: folder_tree.sort_key(file.path)):
        counts[file.split, file.label] += 1
        turns.append((counts[file.split, file.label], file))
    turns.sort(key=lambda turn: (turn[0], turn[1].label))
    return [file for _, file in turns]
