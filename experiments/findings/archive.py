"""Packs a folder of results as results.tar.xz, or unpacks that.

    python archive.py pack|unpack FOLDER

The archive holds only the files' names and bytes, in sorted order, so the same files always give
the same archive.
"""

import argparse
import io
import sys
import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).resolve().parent / "results.tar.xz"


def pack(folder: Path, archive: Path = ARCHIVE) -> int:
    """Replaces `archive` with the files of `folder`, less hidden ones and a report.

    Returns their number.
    """
    files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    names = sorted(file.as_posix() for file in files if _is_result(file))
    if not any(name.endswith("config.json") for name in names):
        sys.exit(f"There are no runs in {folder}.")
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:xz", format=tarfile.PAX_FORMAT, preset=9) as tar:
        for name in names:
            content = (folder / name).read_bytes()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    archive.write_bytes(buffer.getvalue())
    return len(names)


def _is_result(file: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in file.parts)
    return not is_hidden and file.parts[0] != "report"


def unpack(folder: Path, archive: Path = ARCHIVE) -> int:
    """Writes the files of `archive` to `folder`, which must be new or empty.

    Returns their number.
    """
    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} is not empty. Give a new folder.")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
        return len(tar.getmembers())


if __name__ == "__main__":
    actions = {"pack": pack, "unpack": unpack}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    count = actions[arguments.action](arguments.folder)
    print(f"{arguments.action.capitalize()}ed {count} files.")
