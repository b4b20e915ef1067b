"""A report as a folder: a CSV file for each table, a PNG file for each plot, and one Markdown page with them all."""

import csv
import math
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from kvtui.job import Job
from kvtui.kv.atomic import appearing
from kvtui.kv.faults import cannot_write
from kvtui.recording.analysis.exact import Cache
from kvtui.recording.analysis.report import Curves, Missing, Plot, Report, Section, Table, one_line
from kvtui.recording.spool import Spool

PAGE = "report.md"


def default_folder(recording: Path | Spool, cache: Cache | str) -> Path:
    if isinstance(recording, Spool):
        recording = Path(recording.name).absolute()
    if isinstance(cache, Cache):
        return cache.folder / "analysis" / recording.stem
    return recording.with_name(f"{recording.stem}-analysis")


def in_the_way(report: Report, folder: Path) -> list[Path]:
    return [folder / name for name, _ in _files(report) if os.path.lexists(folder / name)]


def write_report(report: Report, folder: Path, job: Job) -> list[Path]:
    """Overwrites the files that `in_the_way` lists."""
    files = list(_files(report))
    refusal = partial(cannot_write, way_out="Choose another folder with `kvtui analyze -o`.")
    for done, (name, write) in enumerate(files):
        job.progress("write", "Writing tables and plots", done, len(files), "files")
        with appearing(folder / name, refusal) as draft:
            write(draft)
    return [folder / name for name, _ in files]


def json_lines(report: Report) -> Iterator[dict[str, Any]]:
    """Make one JSON line for each table and plot. JSON has no nan, so the encoder writes null."""
    for section in report.sections:
        about = {"retriever": section.retriever, "n": section.n, "steps": section.steps, "picks": section.picks}
        for kind, items in (("table", section.tables), ("plot", section.plots)):
            for item in items:
                yield {"kind": kind, "name": item.topic.name, **about, **_figures(item)}


def _figures(item: Table | Plot | Missing) -> dict[str, Any]:
    if isinstance(item, Missing):
        return {"missing": item.reason}
    figures: dict[str, Any] = {"missing": None, "note": item.note}
    if isinstance(item, Table):
        overall, *rows = item.shares.tolist()
        return figures | {"columns": item.columns, "all": overall, "layers": item.layers, "rows": rows}
    if isinstance(item, Curves):
        return figures | {"x": item.x.tolist(), "series": {each.label: each.y.tolist() for each in item.series}}
    x, y = item.x_axis, item.y_axis
    return figures | {"x_range": [x.low, x.high], "y_range": [y.low, y.high], "cells": item.cells.tolist()}


def _files(report: Report) -> Iterator[tuple[str, Callable[[Path], object]]]:
    for section, prefix in zip(report.sections, _prefixes(report), strict=True):
        caption = f"{report.subject}; {section.title}: {section.summary}."
        for item in (*section.tables, *section.plots):
            if isinstance(item, Table):
                yield f"{prefix}{item.topic.name}.csv", partial(_write_table, item)
            elif not isinstance(item, Missing):
                yield f"{prefix}{item.topic.name}.png", partial(_write_plot, item, caption)
    yield PAGE, lambda path: path.write_text("\n\n".join(_page(report)) + "\n", encoding="utf-8")


def _prefixes(report: Report) -> list[str]:
    if len(report.sections) == 1:
        return [""]
    names = (f"{re.sub(r'[^a-z0-9+]', '_', section.retriever[:40])}-n{section.n}" for section in report.sections)
    return [f"{number}-{name}/" for number, name in enumerate(names, 1)]


def _write_table(table: Table, path: Path) -> None:
    """Write a CSV file. It holds only numbers and kvtui's own words, so no cell can be a formula."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["layer", *table.columns])
        for label, row in zip(table.labels, table.shares, strict=True):
            writer.writerow([label, *("" if math.isnan(share) else f"{share:.6g}" for share in row)])


def _write_plot(plot: Plot, caption: str, path: Path) -> None:
    from kvtui.recording.analysis.images import save_image  # matplotlib takes a second to import

    save_image(plot, caption, path)


def _text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>#|~&$!@:])", r"\\\1", one_line(text))


def _page(report: Report) -> Iterator[str]:
    yield f"# Analysis of {_text(report.subject)}"
    yield from (f"Note: {_text(note)}" for note in report.notes)
    for section, prefix in zip(report.sections, _prefixes(report), strict=True):
        yield from _section(section, prefix)


def _section(section: Section, prefix: str) -> Iterator[str]:
    yield f"## {_text(section.title)}"
    yield f"{section.summary}."
    for kind, items in (("Table", section.tables), ("Plot", section.plots)):
        for item in items:
            yield f"### {kind}: {item.topic.title}"
            if isinstance(item, Missing):
                yield f"Not computed. {_text(item.reason)}"
                continue
            yield f"{item.topic.about} {_text(item.note)}".strip()
            if isinstance(item, Table):
                rows = [["layer", *item.columns], ["--:"] * (1 + len(item.columns)), *item.cells()]
                yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
            else:
                yield f"![{item.topic.title}]({prefix}{item.topic.name}.png)"
