"""How the CPU time and the memory for reading and splitting one's own images grow with their
number.

python experiments/benchmark/data_growth.py [--images=2000] [--repeats=3] [--json]
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from sr_jax import config, data
from sr_jax.data import disk_images


def write(root: Path, count: int) -> dict[str, dict[str, Path]]:
    """Random 32×32 colour images in ten classes, in each form.

    Returns the config fields that read each.
    """
    images, labels = (
        np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8),
        np.arange(count) % 10,
    )
    files = [root / f"images/{label}/{index}.bmp" for index, label in enumerate(labels)]
    for file, image in zip(files, images, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    (root / "labels.csv").write_text("".join(f"{file.name},{file.parent.name}\n" for file in files))
    np.savez(root / "all.npz", images=images, labels=labels)
    cells = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    pq.write_table(
        pa.table({"image": cells, "label": labels}), root / "all.parquet", row_group_size=100
    )
    return {
        "folders": {"data.path": root / "images"},
        "csv": {"data.path": root / "images", "data.labels": root / "labels.csv"},
        "npz": {"data.path": root / "all.npz"},
        "parquet": {"data.path": root / "all.parquet"},
    }


def measure(fields: dict[str, Path], repeats: int) -> dict[str, float]:
    """The least CPU seconds of `data.load`, and the peak memory of Python and NumPy.

    Arrow's memory is not counted.
    """
    settings, seconds = config.load("custom_sr", fields), []
    with contextlib.redirect_stderr(io.StringIO()):
        for _ in range(repeats):
            start = time.process_time()
            data.load(settings)
            seconds.append(time.process_time() - start)
        tracemalloc.start()
        data.load(settings)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return {"seconds": min(seconds), "peak_mb": peak / 1e6}


def growth(images: int = 2_000, repeats: int = 3) -> dict[str, dict[int, dict[str, float]]]:
    """{form: {count: figures}}, for `images` and for ten times as many."""
    figures: dict[str, dict[int, dict[str, float]]] = {}
    for count in (images, 10 * images):
        with tempfile.TemporaryDirectory() as folder:
            for form, fields in write(Path(folder), count).items():
                figures.setdefault(form, {})[count] = measure(fields, repeats)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2_000, help="the smaller count")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    disk_images.MOST_IN_MEMORY = 1 << 60  # Otherwise a repeat would find the images in the cache.
    figures = growth(flags.images, flags.repeats)
    if flags.json:
        print(json.dumps(figures))
        return
    print(
        f"| form | CPU seconds, {flags.images:,} → {10 * flags.images:,} images | peak MB |\n"
        "|---|---|---|"
    )
    for form, by_count in figures.items():
        few, many = by_count.values()
        cells = (
            f"{few[key]:.3g} → {many[key]:.3g} (×{many[key] / few[key]:.1f})"
            for key in ("seconds", "peak_mb")
        )
        print(f"| {form} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
