"""Chooses what each plot shows.

There are learning curves, the plots of a `Summary`, and our versions of the paper's plots.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sr_jax.evaluation import metrics, pictures
from sr_jax.evaluation.accuracy import MOST_CLASSES_DRAWN
from sr_jax.evaluation.paper_protocols import PaperAttack
from sr_jax.evaluation.summary import Curve, Summary
from sr_jax.intervals import Interval
from sr_jax.report import averages, drawing, tables
from sr_jax.report.averages import PERCENT, Row, Stat
from sr_jax.report.collect import Variant, differing_keys, grouped
from sr_jax.report.drawing import Arrays, Bar, Confusion, Line, Panel, Plot, rendered
from sr_jax.report.tables import Table, sections
from sr_jax.runtime.phrases import RELEASED_CLAMP, targeting
from sr_jax.types import Json

_BANDS = "A line is the mean over a model's runs, and its shade is one standard deviation."
_MOST_ROC_PANELS = 12


def learning_curves(variants: Sequence[Variant]) -> Iterator[Plot]:
    """Training loss and validation accuracy by epoch, for each data set."""
    for data, group in grouped(variants, lambda variant: variant.data).items():
        loss = _by_epoch(group, "train_loss", 1)
        accuracy = _by_epoch(group, "validation_accuracy", 100)
        # The user's own loss may be negative.
        is_signed = any(stat.mean < 0 for line in loss.values() for _, stat in line)
        lowest_loss = -math.inf if is_signed else 0
        panels = [
            Panel("training loss", "epoch", "", loss, (lowest_loss, math.inf)),
            Panel("validation accuracy, %", "epoch", "", accuracy, PERCENT),
        ]
        panels = [panel for panel in panels if any(len(line) > 1 for line in panel.lines.values())]
        if panels:
            caption = f"{data}: learning curves. {_BANDS}"
            yield _line_plot(f"learning_curves {data}", caption, panels, variants)


def curves(summary: Summary, variants: Sequence[Variant]) -> Iterator[Plot]:
    """The plots that an evaluation's `Summary` describes."""
    for curve in summary.curves:
        all_points = _with_line_names(averages.points(summary, curve, variants), curve)
        by_plot = sections(all_points, ["data", "split", *curve.split_by])
        for (data, split, *values), points in by_plot.items():
            panels = _curve_panels(points, curve, averages.bounds_of(summary, curve.y))
            place = data if split == "test" else f"{data}, {split}"
            name = f"{curve.name} {place}"
            if values:
                name += f" {values[0]}"
            caption = f"{place}: {curve.caption.format(**points[0])}"
            if any(point[curve.y].deviation is not None for point in points):
                caption += f" {_BANDS}"
            yield _line_plot(name, caption, panels, variants)


def _curve_panels(points: Sequence[Json], curve: Curve, bounds: Interval) -> list[Panel]:
    panels = []
    for values, of_panel in sections(points, curve.panels).items():
        title = ", ".join(map(str, values))
        x_label = curve.x_label.format(**of_panel[0])
        lines = _lines(of_panel, "line", curve.x, curve.y)
        panels.append(Panel(title, x_label, curve.y_label, lines, bounds, curve.steps))
    return panels


def confusions(summary: Summary, variants: Sequence[Variant]) -> Iterator[Plot]:
    """Each model's confusion matrix, summed over seeds, for each data set and split."""
    if not summary.confusion:
        return
    small = [variant for variant in variants if len(_classes(variant)) <= MOST_CLASSES_DRAWN]
    for (data, split), rows in _by_data_and_split(tables.distinct_rows(summary, small)).items():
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
            figure = drawing.confusion_matrices(matrices)
            yield rendered(f"confusion {data} {split}", caption, figure)


def roc_curves(summary: Summary, variants: Sequence[Variant]) -> Iterator[Plot]:
    """The ROC curve of each class against the rest, for each data set."""
    usual = []
    for row in averages.rows(summary, variants):
        if not row.settings["measured_on"] and not row.settings["departure"]:
            usual.append(row)
    for (data, split), rows in _by_data_and_split(usual).items():
        panels = _roc_panels(rows)
        if panels:
            caption = f"{data}, {split}: ROC curves, of each class against the rest."
            yield _line_plot(f"roc {data} {split}", caption, panels, variants)


def _roc_panels(rows: Sequence[Row]) -> list[Panel]:
    classes = _classes(rows[0].variant)
    with_same_classes = [row for row in rows if _classes(row.variant) == classes]
    by_model = {row.variant.label: _roc_of_seeds(row) for row in with_same_classes}
    panels = []
    for title, labels in _roc_labels(classes).items():
        lines = {}
        for model, seeds in by_model.items():
            lines[model] = _roc_line([curves[labels] for curves in seeds])
        if any(lines.values()):
            panels.append(Panel(title, "1 − specificity, %", "recall, %", lines, PERCENT))
    return panels


def _roc_labels(classes: Sequence[str]) -> dict[str, list[int]]:
    """The labels whose curves each panel averages, by the panel's title.

    Of two classes only the second gets a panel, and many classes share one.
    """
    if len(classes) > _MOST_ROC_PANELS:
        return {"the mean over the classes": list(range(len(classes)))}
    titles = pictures.class_captions(classes, 30)
    first_shown = 1 if len(classes) == 2 else 0
    return {titles[label]: [label] for label in range(first_shown, len(classes))}


def _roc_of_seeds(row: Row) -> list[np.ndarray]:
    """[classes, P] for each seed.

    With cross-validation, a seed's curves are of all its folds' predictions.
    """
    runs = zip(row.entries, row.arrays, strict=True)
    curves = []
    for folds in grouped(runs, lambda run: run[0].config.seed).values():
        stored = [read() or {} for _, read in folds]
        if not all("roc" in arrays for arrays in stored):
            return []
        if len(stored) == 1:
            curves.append(stored[0]["roc"])
        else:
            log_probs = np.concatenate([arrays["log_probs"] for arrays in stored])
            labels = np.concatenate([arrays["labels"] for arrays in stored])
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
    # Every curve starts at the origin, which also gives all panels the same scale.
    line = [(0.0, Stat(0.0))]
    for rate, *recalls in zip(metrics.FALSE_POSITIVE_RATES.tolist(), *means, strict=True):
        line.append((100 * rate, Stat.of(recalls, 100)))
    return line


def viewpoints(errors: Table) -> Iterator[Plot]:
    """The errors on smallNORB's familiar and novel views, with the paper's."""
    splits = ("test_familiar", "test_novel")
    measured = [row for row in _on_own_test_set(errors) if row["split"] in splits]
    for (data,), of_data in sections(measured, ["data"]).items():
        sides = {}
        for (split,), rows in sorted(sections(of_data, ["split"]).items()):
            bars = [Bar(row["label"], row["error_percent"], row.get("paper")) for row in rows]
            sides[f"{split.removeprefix('test_')} views"] = bars
        caption = f"{data}: familiar and novel viewpoints."
        yield rendered(f"viewpoints {data}", caption, drawing.paired_bars(sides))


def success_rates(attacks: Table, variants: Sequence[Variant]) -> Iterator[Plot]:
    """The attacks' success against ε, and then against the models' width."""
    measured = _on_own_test_set(attacks)
    yield from _success_against_eps(measured, variants)
    yield from _success_against_width(measured, variants)


def _success_against_eps(measured: Sequence[Json], variants: Sequence[Variant]) -> Iterator[Plot]:
    """Draws each model at its largest width."""
    for (data, protocol), rows in sections(measured, ["data", "protocol"]).items():
        widest = {model: max(widths) for model, widths in _widths(rows).items()}
        shown = [row for row in rows if (row["capsules"] or 0) == widest[row["model"]]]
        panels = _attack_panels(shown, "label", "eps", "ε, standardised")
        caption = f"{data}, {protocol} protocol: success against ε."
        if protocol == "released":
            caption += f" {RELEASED_CLAMP}"
        yield _line_plot(f"success_against_eps {data} {protocol}", caption, panels, variants)


def _success_against_width(measured: Sequence[Json], variants: Sequence[Variant]) -> Iterator[Plot]:
    """Draws the models that have several widths, at the smallest ε above 0."""
    with_width = [row for row in measured if row["eps"] and row["capsules"]]
    for (data, protocol), rows in sections(with_width, ["data", "protocol"]).items():
        eps = min(row["eps"] for row in rows)
        widths = _widths(rows)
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
            grids = _image_grids(group, protocol)
            if grids:
                caption = (
                    f"{data}: FGSM at ε = 0.1, {protocol} protocol, from each head's first seed. "
                    "The target is the next class. Under each image is the model's label, in "
                    "bold where it is wrong."
                )
                figure = drawing.image_grids(grids, _classes(group[0]))
                yield rendered(f"adversarial_images {data}", caption, figure, "png")
                break


def _line_plot(
    name: str, caption: str, panels: Sequence[Panel], variants: Sequence[Variant]
) -> Plot:
    """A plot of lines, in which a model has the same style as in every other plot."""
    drawn = {line for panel in panels for line in panel.lines}
    order = [variant.label for variant in variants]
    order += [variant.model for variant in variants if variant.model in drawn]
    return rendered(name, caption, drawing.lines(panels, order))


def _lines(points: Sequence[Json], name: str, x: str, y: str) -> dict[str, Line]:
    """A line for each value of `name`.

    If a point was measured more than once, the one with most images is drawn.
    """
    lines: dict[str, dict[float, Stat]] = {point[name]: {} for point in points}
    for point in sorted(points, key=lambda point: point["images"] or 0):
        lines[point[name]][point[x]] = point[y]
    return {key: sorted(line.items()) for key, line in lines.items()}


def _classes(variant: Variant) -> Sequence[str]:
    return variant.entries[0].info.classes


def _by_data_and_split(rows: Sequence[Row]) -> dict[tuple[str, str], list[Row]]:
    return grouped(rows, lambda row: (row.variant.data, row.settings["split"]))


def _by_epoch(variants: Sequence[Variant], key: str, scale: float) -> dict[str, Line]:
    """A line for each variant: the figure `key` of each epoch, times `scale`."""
    lines = {}
    for variant in variants:
        records = [record for entry in variant.entries for record in entry.metrics]
        records = [record for record in records if isinstance(record.get(key), int | float)]
        line: Line = []
        for epoch, seeds in grouped(records, lambda record: record["epoch"]).items():
            line.append((epoch, Stat.of([scale * record[key] for record in seeds])))
        lines[variant.label] = line
    return lines


def _with_line_names(rows: Sequence[Row], curve: Curve) -> list[Json]:
    """The rows as points, each with the name of its `line`."""

    def model_and_plot(row: Row) -> tuple[object, ...]:
        values = [row.settings[key] for key in ("split", "measured_on", *curve.split_by)]
        return row.variant, *values

    points = []
    for group in grouped(rows, model_and_plot).values():
        differing = differing_keys([row.settings for row in group])
        varying = [key for key in curve.lines if key in differing]
        for row in group:
            line = _line_name(row, varying)
            points.append({"data": row.variant.data, **row.settings, **row.figures, "line": line})
    return points


def _line_name(row: Row, varying: Sequence[str]) -> str:
    """The model, what it was measured on, and the settings that vary within its plot."""
    parts = [row.settings["measured_on"]]
    parts += [f"{key}: {row.settings[key]}" for key in varying]
    details = "; ".join(filter(None, parts))
    return f"{row.variant.label} ({details})" if details else row.variant.label


def _on_own_test_set(table: Table) -> list[Json]:
    """The rows that were measured on a run's own test set, with the usual arithmetic."""
    measured = [row for row in table.rows if "label" in row]  # The paper's own rows have no label.
    return [row for row in measured if not row["measured_on"] and row["split"].startswith("test")]


def _widths(rows: Sequence[Json]) -> dict[str, set[int]]:
    """The numbers of capsules that each model has among the rows."""
    widths: dict[str, set[int]] = {}
    for row in rows:
        widths.setdefault(row["model"], set()).add(row["capsules"] or 0)
    return widths


def _attack_panels(rows: Sequence[Json], line: str, x: str, x_label: str) -> list[Panel]:
    by_attack = sections(rows, ["split", "attack", "aim"])
    panels = []
    for (split, attack, aim), points in sorted(by_attack.items(), reverse=True):
        title = f"{attack.upper()}, {aim}"
        if split != "test":
            title += f", {split}"
        lines = _lines(points, line, x, "success_percent")
        panels.append(Panel(title, x_label, "success, %", lines, PERCENT))
    return panels


def _image_grids(variants: Sequence[Variant], protocol: str) -> dict[str, dict[str, Arrays]]:
    """The images after untargeted and after targeted FGSM at ε = 0.1, where any are stored."""
    grids = {}
    for targeted in (False, True):
        result_name = PaperAttack("fgsm", protocol, targeted).result_name(0.1)
        images = _attacked_images(variants, result_name)
        if images:
            grids[targeting(targeted)] = images
    return grids


def _attacked_images(variants: Sequence[Variant], result_name: str) -> dict[str, Arrays]:
    """For each head, the stored images of its shallowest and widest model.

    A head is left out if its clean images are not those of the heads before it.
    """

    def shallow_then_wide(variant: Variant) -> tuple[int, int]:
        return variant.config.model.depth, -(variant.capsules or 0)

    images: dict[str, Arrays] = {}
    for same_head in grouped(variants, lambda variant: variant.config.model.head).values():
        variant = min(same_head, key=shallow_then_wide)
        arrays = next(_stored_images(variant, result_name), None)
        if not arrays:
            continue
        clean = arrays["shown_clean"]
        if all(np.array_equal(clean, other["shown_clean"]) for other in images.values()):
            images[variant.label] = arrays
    return images


def _stored_images(variant: Variant, result_name: str) -> Iterator[Arrays]:
    for entry in variant.entries:
        for name, result in entry.results(result_name).items():
            arrays = {}
            with entry.reading(entry.run.result_file(name, ".npz")):
                arrays = entry.run.arrays(name) or {}
            if "shown_clean" in arrays and not result.get("label"):
                yield arrays
