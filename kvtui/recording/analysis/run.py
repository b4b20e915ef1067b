"""From a recording to its report, a step at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import STRONGEST, Settings, Status, Tokens
from kvtui.recording.analysis import topics
from kvtui.recording.analysis.exact import Cache, Exact, StepQueries, affordable_steps
from kvtui.recording.analysis.picks import Grid, PickSets, Timeline, as_sets, sampled, spread
from kvtui.recording.analysis.report import Missing, Plot, Report, Section, Table
from kvtui.recording.analysis.statistics import (
    MOST_STEPS,
    HeadOverlap,
    HitRate,
    LayerOverlap,
    Reuse,
    Scores,
    StepPositions,
)
from kvtui.recording.reader import Recording
from kvtui.units import counted

RECORD_AGAIN = "Record again with --record-indices."
PENDING = "This waits until every key has been scored."


class _SectionKey(NamedTuple):
    retriever: str
    n: int
    indices: bool  # whether its steps have what `--record-indices` adds


def analyse(
    recording: Recording, cache: Cache | str, job: Job, early: Callable[[Report], None] | None = None
) -> Report:
    """`early` is called with the statistics that need no cache, which are quick, before the others are computed."""
    moved = {index for turn in recording.turns if turn.chat for index in turn.steps}
    ready, by_setting = recording.require_ready(), _steps_by_setting(recording, moved)
    if moved and not by_setting:
        raise KvtuiError(f"{_moved_note(recording, len(moved))} Record a new conversation, and analyse that.")
    if not by_setting:
        cause = "holds no picks" if len(recording) else "was cut short before any answer" if recording.cut else ""
        raise KvtuiError(f"{recording.path} {cause or 'holds no answer'}. Ask something with --record FILE.")
    notes = [recording.cut_notice] if recording.cut else []
    if moved:
        notes.append(_moved_note(recording, len(moved)))
    if unwatched := len(recording) - len(moved) - sum(map(len, by_setting.values())):
        notes.append(f"Left out: {unwatched:,} of {len(recording):,} steps, which hold no picks.")
    if len(by_setting) > 1:
        notes.append("Each retriever and n is analysed by itself, and counts its own steps.")
    subject = f"{ready.model} on {ready.dataset}, {ready.context_tokens:,} tokens"
    grid = Grid(ready.layers, ready.heads, ready.kv_heads, ready.context_tokens)
    read = [_section(recording, grid, setting, steps, cache, job) for setting, steps in by_setting.items()]
    if early:
        early(Report(subject, notes, [section for section, _ in read]))
    return Report(
        subject, notes, [_with_exact_statistics(section, grid, samples, cache, job) for section, samples in read]
    )


def _moved_note(recording: Recording, steps: int) -> str:
    runs: list[list[int]] = []
    for number, turn in enumerate(recording.turns, 1):
        if turn.chat and runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        elif turn.chat:
            runs.append([number])
    answers = "answer" if len(runs) == len(runs[0]) == 1 else "answers"
    return (
        f"Left out: {steps:,} of {counted(len(recording), 'step')}, those of the recording's {answers} "
        f"{', '.join(' to '.join(map(str, run)) for run in runs)}. Earlier turns had moved into their context, so "
        "their positions cannot be compared with other answers', and the text's cache lacks those turns' keys."
    )


def _steps_by_setting(recording: Recording, left_out: set[int]) -> dict[_SectionKey, list[int]]:
    found: dict[_SectionKey, list[int]] = {}
    n, index = (recording.settings or Settings()).n_retrieved, 0
    for _, event in recording.events:
        if isinstance(event, Status):
            n = event.settings.n_retrieved
        for step in event.steps if isinstance(event, Tokens) else ():
            picks, indices = recording.holds(index)
            if (picks or indices) and index not in left_out:
                found.setdefault(_SectionKey(step.retriever, n, indices), []).append(index)
            index += 1
    return found


def _strongest(recording: Recording, grid: Grid, index: int) -> np.ndarray:
    reading = recording.reading(index)
    return reading.picked() if reading else np.empty((len(grid.layers), grid.heads, 0), np.int32)


def _section(
    recording: Recording, grid: Grid, setting: _SectionKey, steps: list[int], cache: Cache | str, job: Job
) -> tuple[Section, list[StepQueries]]:
    """One pass over the steps: the statistics that need no cache, and sampled queries for those that do."""
    (retriever, n, indices), timeline = setting, Timeline(len(steps))
    first = recording.all_picks(steps[0])
    width = 0 if first is None else first.positions.shape[-1]
    reuse, hit_rate = Reuse(grid, timeline), HitRate(grid, width or STRONGEST)
    heads, layers, trace, scored = HeadOverlap(grid), LayerOverlap(grid), StepPositions(grid.tokens, timeline), Scores()
    for_scores = spread(len(steps), MOST_STEPS)
    for_exact = spread(len(steps), affordable_steps(grid.tokens))
    samples: list[StepQueries] = []
    opening = {turn.first for turn in recording.turns}
    before: tuple[PickSets, np.ndarray | None] | tuple[None, None] = None, None
    for step, index in enumerate(steps):
        job.progress("read", f"Reading the picks of {retriever}, n={n}", step, len(steps), "steps")
        if index in opening or steps[step - 1] != index - 1:
            before = None, None
        whole = recording.all_picks(index) if indices else None
        picks = as_sets(whole.picked() if whole and width else _strongest(recording, grid, index), grid)
        reuse.add(step, picks, before[0])
        hit_rate.add(picks.of_groups)
        heads.add(picks)
        layers.add(picks.of_layers)
        trace.add(step, picks.of_layers)
        if whole and step in for_scores and (live := recording.live_scores(index)) is not None:
            scored.add(whole.scores, live.astype(np.float32))
        if whole and step in for_exact:
            samples.append(StepQueries(whole.queries, before[1]))
        before = picks, whole.queries if whole else None
    recall, recall_plot, error = _missing_results(_obstacles(samples, cache) or PENDING)
    no_scores = Missing(topics.SCORES, f"This needs the scores of picks and live tokens. {RECORD_AGAIN}")
    score_plot = scored.plot(sampled(len(for_scores), len(steps))) if indices else no_scores
    tables = [reuse.touched(), hit_rate.table(), reuse.kept(), heads.table(), layers.table(), recall]
    files = recording.require_ready().files
    plots = [layers.plot(), recall_plot, trace.plot(files), score_plot, reuse.new_positions(), error]
    seen = f"each head's {width:,} picks" if width else f"only each head's {STRONGEST} strongest picks in the text"
    return Section(retriever, n, len(steps), seen, tables, plots), samples


def _with_results(section: Section, table: Table | Missing, *plots: Plot | Missing) -> Section:
    """The section with these in place of the ones on the same topics."""
    tables = [table if each.topic == table.topic else each for each in section.tables]
    by_topic = {plot.topic: plot for plot in plots}
    return section._replace(tables=tables, plots=[by_topic.get(each.topic, each) for each in section.plots])


def _missing_results(reason: str) -> tuple[Missing, Missing, Missing]:
    return Missing(topics.PREFETCH, reason), Missing(topics.PREFETCH_CURVES, reason), Missing(topics.ERROR, reason)


def _obstacles(samples: list[StepQueries], cache: Cache | str) -> str:
    obstacles = [] if samples else [f"This needs each step's queries. {RECORD_AGAIN}"]
    if isinstance(cache, str):
        obstacles.append(f"This {'also ' * len(obstacles)}needs keys and values. {cache}")
    elif samples and (dim := samples[0].own.shape[-1]) != cache.shape.dim:
        obstacles.append(f"The queries have {dim} dimensions, but the cache's keys {cache.shape.dim}. {RECORD_AGAIN}")
    return " ".join(obstacles)


def _with_exact_statistics(
    section: Section, grid: Grid, samples: list[StepQueries], cache: Cache | str, job: Job
) -> Section:
    if isinstance(cache, str) or _obstacles(samples, cache):
        return section
    exact = Exact(grid, section.n, cache, samples, sampled(len(samples), section.steps))
    heads = list(np.ndindex(len(grid.layers), grid.kv_heads))
    try:
        for done, (layer, kv_head) in enumerate(heads):
            job.progress("score", f"Scoring every key for {section.title}", done, len(heads), "KV heads")
            exact.add(layer, kv_head)
    except KvtuiError as error:
        return _with_results(section, *_missing_results(f"This needs keys and values. {error}"))
    return _with_results(section, exact.recall_table(), exact.recall_plot(), exact.error_plot())
