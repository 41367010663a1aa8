"""Chooses what each plot shows: learning curves, the plots of a `Summary`, and our versions of the
paper's plots.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sr_jax.evaluation import metrics, pictures
from sr_jax.evaluation.accuracy import MOST_CLASSES_DRAWN
from sr_jax.evaluation.paper_protocols import PaperAttack
from sr_jax.evaluation.summary import Curve, Summary
from sr_jax.report import averages, drawing, tables
from sr_jax.report.averages import PERCENT, Row, Stat
from sr_jax.report.collect import Variant, grouped
from sr_jax.report.drawing import Arrays, Bar, Confusion, Line, Panel, Plot, rendered
from sr_jax.report.tables import Table, sections
from sr_jax.runtime.phrases import RELEASED_CLAMP, targeting
from sr_jax.types import Json

_BANDS = "A line is the mean over a model's runs, and its shade is one standard deviation."
_MOST_ROC_PANELS = 12


def learning_curves(variants: Sequence[Variant]) -> Iterator[Plot]:
    """Training loss and validation accuracy by epoch, for each data set."""
    for data, group in grouped(variants, lambda variant: variant.data).items():
        loss = {variant.label: _by_epoch(variant, "train_loss", 1) for variant in group}
        accuracy = {
            variant.label: _by_epoch(variant, "validation_accuracy", 100) for variant in group
        }
        # The user's own loss may be negative.
        is_signed = any(stat.mean < 0 for line in loss.values() for _, stat in line)
        panels = [
            Panel("training loss", "epoch", "", loss, (-math.inf if is_signed else 0, math.inf)),
            Panel("validation accuracy, %", "epoch", "", accuracy, PERCENT),
        ]
        panels = [panel for panel in panels if any(len(line) > 1 for line in panel.lines.values())]
        if panels:
            yield _line_plot(
                f"learning_curves {data}", f"{data}: learning curves. {_BANDS}", panels, variants
            )


def curves(summary: Summary, variants: Sequence[Variant]) -> Iterator[Plot]:
    """The plots that an evaluation's `Summary` describes."""
    for curve in summary.curves:
        rows = averages.points(summary, curve, variants)
        points, bounds = _with_line_names(rows, curve), averages.bounds_of(summary, curve.y)
        for (data, split, *values), shown in sections(
            points, ["data", "split", *curve.split_by]
        ).items():
            panels = [
                Panel(
                    ", ".join(map(str, key)),
                    curve.x_label.format(**found[0]),
                    curve.y_label,
                    _lines(found, "line", curve.x, curve.y),
                    bounds,
                    curve.steps,
                )
                for key, found in sections(shown, curve.panels).items()
            ]
            place = data if split == "test" else f"{data}, {split}"
            is_mean = any(point[curve.y].deviation is not None for point in shown)
            caption = f"{place}: {curve.caption.format(**shown[0])}" + (
                f" {_BANDS}" if is_mean else ""
            )
            yield _line_plot(
                " ".join(map(str, [curve.name, place, *values[:1]])), caption, panels, variants
            )


def confusions(summary: Summary, variants: Sequence[Variant]) -> Iterator[Plot]:
    """Each model's confusion matrix, summed over seeds, for each data set and split."""
    if not summary.confusion:
        return
    small = [
        variant
        for variant in variants
        if len(variant.entries[0].info.classes) <= MOST_CLASSES_DRAWN
    ]
    by_place = grouped(
        tables.distinct_rows(summary, small), lambda row: (row.variant.data, row.settings["split"])
    )
    for (data, split), rows in by_place.items():
        matrices = []
        for row in rows:
            entry = row.variant.entries[0]
            title = f"{row.variant.label}\n{row.settings['measured_on']}".strip()
            size = len(entry.info.classes)
            with entry.reading(entry.run.result_file("").parent):
                seeds = [summary.confusion(result) for result in row.results]
                if all(seeds):
                    counts = np.array(seeds, float).reshape(len(seeds), size, size).sum(axis=0)
                    matrices.append(Confusion(title, entry.info.classes, counts))
        if matrices:
            caption = f"{data}, {split}: confusion matrices, summed over each model's runs."
            yield rendered(
                f"confusion {data} {split}", caption, drawing.confusion_matrices(matrices)
            )


def roc_curves(summary: Summary, variants: Sequence[Variant]) -> Iterator[Plot]:
    """Each class against the rest, for each data set.

    Of two classes it draws the second, and of many their mean.
    """
    rows = [
        row
        for row in averages.rows(summary, variants)
        if not row.settings["measured_on"] and not row.settings["departure"]
    ]
    for (data, split), found in grouped(
        rows, lambda row: (row.variant.data, row.settings["split"])
    ).items():
        classes = found[0].variant.entries[0].info.classes
        titles = pictures.class_captions(classes, 30)
        first_shown = 1 if len(classes) == 2 else 0
        shown = {titles[label]: [label] for label in range(first_shown, len(classes))}
        if len(classes) > _MOST_ROC_PANELS:
            shown = {"the mean over the classes": list(range(len(classes)))}
        of_models = {
            row.variant.label: _roc_of_seeds(row)
            for row in found
            if row.variant.entries[0].info.classes == classes
        }
        panels = []
        for title, labels in shown.items():
            lines = {
                model: _roc_line([curves[labels] for curves in seeds])
                for model, seeds in of_models.items()
            }
            if any(lines.values()):
                panels.append(Panel(title, "1 − specificity, %", "recall, %", lines, PERCENT))
        if panels:
            yield _line_plot(
                f"roc {data} {split}",
                f"{data}, {split}: ROC curves, of each class against the rest.",
                panels,
                variants,
            )


def _roc_of_seeds(row: Row) -> list[np.ndarray]:
    """[classes, P] for each seed.

    With cross-validation, a seed's curves are of all its folds' predictions.
    """
    curves = []
    for runs in grouped(
        zip(row.entries, row.arrays, strict=True), lambda run: run[0].config.seed
    ).values():
        stored = [read() or {} for _, read in runs]
        if not all("roc" in arrays for arrays in stored):
            return []
        if len(stored) == 1:
            curves.append(stored[0]["roc"])
        else:
            log_probs, labels = (
                np.concatenate([arrays[key] for arrays in stored])
                for key in ("log_probs", "labels")
            )
            curves.append(metrics.roc_curves(log_probs, labels))
    return curves


def _roc_line(seeds: Sequence[np.ndarray]) -> Line:
    """The mean of some classes' curves, [classes, P] for each seed.

    A class without images has none.
    """
    present = [curves[~np.isnan(curves[:, 0])] for curves in seeds]
    means = [curves.mean(axis=0).tolist() for curves in present if len(curves)]
    if not means:
        return []
    by_rate = zip(metrics.FALSE_POSITIVE_RATES.tolist(), *means, strict=True)
    # Every curve starts at the origin, which also gives all panels the same scale.
    return [(0.0, Stat(0.0)), *((100 * rate, Stat.of(recalls, 100)) for rate, *recalls in by_rate)]


def viewpoints(errors: Table) -> Iterator[Plot]:
    """The errors on smallNORB's familiar and novel views, with the paper's."""
    ours = [
        row for row in _on_own_test_set(errors) if row["split"] in ("test_familiar", "test_novel")
    ]
    for (data,), rows in sections(ours, ["data"]).items():
        sides = {
            f"{split.removeprefix('test_')} views": [
                Bar(r["label"], r["error_percent"], r.get("paper")) for r in found
            ]
            for (split,), found in sorted(sections(rows, ["split"]).items())
        }
        yield rendered(
            f"viewpoints {data}",
            f"{data}: familiar and novel viewpoints.",
            drawing.paired_bars(sides),
        )


def success_rates(attacks: Table, variants: Sequence[Variant]) -> Iterator[Plot]:
    """Success against ε for the widest of each model.

    Then success against width, at the smallest ε.
    """
    ours = _on_own_test_set(attacks)
    for (data, protocol), rows in sections(ours, ["data", "protocol"]).items():
        widest = {model: max(widths) for model, widths in _widths(rows).items()}
        shown = [row for row in rows if (row["capsules"] or 0) == widest[row["model"]]]
        panels = _attack_panels(shown, "label", "eps", "ε, standardised")
        caption = (
            f"{data}, {protocol} protocol: "
            f"success against ε. {RELEASED_CLAMP if protocol == 'released' else ''}"
        )
        yield _line_plot(
            f"success_against_eps {data} {protocol}", caption.strip(), panels, variants
        )
    with_width = [row for row in ours if row["eps"] and row["capsules"]]
    for (data, protocol), rows in sections(with_width, ["data", "protocol"]).items():
        eps, widths = min(row["eps"] for row in rows), _widths(rows)
        shown = [row for row in rows if row["eps"] == eps and len(widths[row["model"]]) > 1]
        if shown:
            panels = _attack_panels(shown, "model", "capsules", "capsules")
            caption = f"{data}, {protocol} protocol: success against width, at ε = {eps:g}."
            yield _line_plot(f"success_against_width {data} {protocol}", caption, panels, variants)


def adversarial_images(variants: Sequence[Variant]) -> Iterator[Plot]:
    """The same test images after FGSM at ε = 0.1, with a row for each head.

    The corrected protocol is preferred.
    """
    for data, group in grouped(variants, lambda variant: variant.data).items():
        for protocol in ("corrected", "released"):
            names = {
                targeting(aim): PaperAttack("fgsm", protocol, aim).result_name(0.1)
                for aim in (False, True)
            }
            found = {title: _attacked_images(group, name) for title, name in names.items()}
            grids = {title: grid for title, grid in found.items() if grid}
            if grids:
                caption = (
                    f"{data}: FGSM at ε = 0.1, {protocol} protocol, from each head's first seed. "
                    "The target is the next class. Under each image is the model's label, in "
                    "bold where it is wrong."
                )
                figure = drawing.image_grids(grids, group[0].entries[0].info.classes)
                yield rendered(f"adversarial_images {data}", caption, figure, "png")
                break


def _line_plot(
    name: str, caption: str, panels: Sequence[Panel], variants: Sequence[Variant]
) -> Plot:
    """Gives a model the same style in every plot."""
    drawn = {line for panel in panels for line in panel.lines}
    order = [
        *(variant.label for variant in variants),
        *(v.model for v in variants if v.model in drawn),
    ]
    return rendered(name, caption, drawing.lines(panels, order))


def _lines(points: Sequence[Json], name: str, x: str, y: str) -> dict[str, Line]:
    """A line for each value of `name`.

    If a point was measured more than once, the one with most images is drawn.
    """
    lines: dict[str, dict[float, Stat]] = {point[name]: {} for point in points}
    for point in sorted(points, key=lambda point: point["images"] or 0):
        lines[point[name]][point[x]] = point[y]
    return {key: sorted(line.items()) for key, line in lines.items()}


def _by_epoch(variant: Variant, key: str, scale: float) -> Line:
    records = [
        row
        for entry in variant.entries
        for row in entry.metrics
        if isinstance(row.get(key), int | float)
    ]
    epochs = grouped(records, lambda record: record["epoch"])
    return [
        (epoch, Stat.of([scale * record[key] for record in seeds]))
        for epoch, seeds in epochs.items()
    ]


def _with_line_names(rows: Sequence[Row], curve: Curve) -> list[Json]:
    """Names each point's `line` by its model, what it was measured on, and the settings that vary
    within its plot.
    """
    points, same_plot = [], ("split", "measured_on", *curve.split_by)
    for own in grouped(
        rows, lambda row: (row.variant, *(row.settings[key] for key in same_plot))
    ).values():
        varying = [
            key
            for key in curve.lines
            if any(row.settings[key] != own[0].settings[key] for row in own)
        ]
        for row in own:
            parts = [
                row.settings["measured_on"],
                *(f"{key}: {row.settings[key]}" for key in varying),
            ]
            line = (
                f"{row.variant.label} ({'; '.join(filter(None, parts))})"
                if any(parts)
                else row.variant.label
            )
            points.append({"data": row.variant.data, **row.settings, **row.figures, "line": line})
    return points


def _on_own_test_set(table: Table) -> list[Json]:
    """Leaves out the rows that only the paper has, and results on other images or with other
    arithmetic.
    """
    return [
        row
        for row in table.rows
        if "label" in row and not row["measured_on"] and row["split"].startswith("test")
    ]


def _widths(rows: Sequence[Json]) -> dict[str, set[int]]:
    return {
        model: {row["capsules"] or 0 for row in own}
        for (model,), own in sections(rows, ["model"]).items()
    }


def _attack_panels(rows: Sequence[Json], line: str, x: str, x_label: str) -> list[Panel]:
    panels = []
    for (split, attack, aim), found in sorted(
        sections(rows, ["split", "attack", "aim"]).items(), reverse=True
    ):
        title = f"{attack.upper()}, {aim}" + ("" if split == "test" else f", {split}")
        panels.append(
            Panel(title, x_label, "success, %", _lines(found, line, x, "success_percent"), PERCENT)
        )
    return panels


def _attacked_images(variants: Sequence[Variant], result_name: str) -> dict[str, Arrays]:
    """For each head, the stored images of its shallowest and widest model, if they are those of the
    other heads.
    """
    found: dict[str, Arrays] = {}
    for same_head in grouped(variants, lambda variant: variant.config.model.head).values():
        variant = min(
            same_head, key=lambda variant: (variant.config.model.depth, -(variant.capsules or 0))
        )
        arrays = next(_stored_images(variant, result_name), None)
        if arrays and all(
            np.array_equal(arrays["shown_clean"], other["shown_clean"]) for other in found.values()
        ):
            found[variant.label] = arrays
    return found


def _stored_images(variant: Variant, result_name: str) -> Iterator[Arrays]:
    for entry in variant.entries:
        for name, result in entry.results(result_name).items():
            arrays = {}
            with entry.reading(entry.run.result_file(name, ".npz")):
                arrays = entry.run.arrays(name) or {}
            if "shown_clean" in arrays and not result.get("label"):
                yield arrays
