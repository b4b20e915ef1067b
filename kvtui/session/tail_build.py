"""The tailM job: fit each layer, record real answers, gate each head on them, and write the build."""

import time
from collections.abc import Iterable

import torch
from msgspec.structs import replace

from kvtui.backends.reference import Tail
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.watching import QueryRecorder
from kvtui.errors import KvtuiError
from kvtui.eval.questions import FITTING, GATING, built_in_questions
from kvtui.eval.rows import read_questions
from kvtui.job import Job
from kvtui.kv.context import save_answer_queries
from kvtui.messages import BuildTail, Settings, Stage, TailMap
from kvtui.retrieval.contract import Retriever, WithTail
from kvtui.retrieval.pool import with_retriever
from kvtui.retrieval.registry import Spec, parse_spec
from kvtui.retrieval.tail.files import TailBuild
from kvtui.retrieval.tail.fit import STRENGTHS, TailFit, choose_strengths, errors_by_strength

FIT_TOKENS, GATE_TOKENS = 192, 160
_ANSWER_IMPORTANCE = 2.0  # the weight of an answer's query, where a calibration query has 1
_MAX_USER_GATE_TOKENS = 2048  # the queries of every layer are held at once
_ANSWER_TOKENS = 32
_PURPOSES = {"fit": "fit", "record": "gate", "index": "recall check"}


def selector_for(cache: LoadedContext, settings: Settings, job: Job) -> Retriever:
    """The retriever to fit against: plain `native`, whose picks are so near `topk`'s that one build serves both."""
    spec = parse_spec(settings.retriever)
    native = Spec("native", spec.packing if spec.name == "native" else None)
    return cache.pool.get(with_retriever(settings, native), job)


def build_tail(cache: LoadedContext, settings: Settings, command: BuildTail, job: Job) -> TailMap:
    started, residency, n = time.perf_counter(), cache.residency, settings.n_retrieved
    folder = cache.pool.tails.folder(settings)
    if not (command.fit or command.gate):
        raise KvtuiError("There is nothing to do: choose to fit, to gate, or both.")
    folder.require_ours()
    questions = read_questions(command.questions_file) if command.questions_file and command.gate else None
    fitted = [] if command.fit else folder.load(n, residency.device).fitted
    selector = selector_for(cache, settings, job)
    fitted = fitted or _fit(cache, selector, job)
    everywhere = torch.ones(len(fitted), residency.shape.kv_heads).tolist()
    summary = TailMap(n, str(folder.path), False, everywhere, None, None, 0, 0.0)
    if command.gate:
        summary = _gate(cache, selector, fitted, questions, summary, job)
    job.progress("write", "Writing tailM")
    summary = replace(summary, seconds=time.perf_counter() - started)
    cache.pool.keep_tail(settings, TailBuild(fitted, summary))
    return summary


def _fit(cache: LoadedContext, selector: Retriever, job: Job) -> list[Tail]:
    """Fit on the calibration queries, and then also on answers' queries, which are distributed differently."""
    residency, fits = cache.residency, []
    for layer in residency.layers:
        job.progress("fit", "Fitting tailM to the text", layer, len(residency.layers), "layers")
        fits.append(TailFit(residency, selector, layer))
    if cache.context.saved:
        first = WithTail(selector, [fit.solve() for fit in fits], residency)
        recorder = record_answers(cache, first, built_in_questions(FITTING, cache), FIT_TOKENS, "fit", job)
        for layer, fit in enumerate(fits):
            job.progress("fit", "Fitting tailM to the answers", layer, len(residency.layers), "layers")
            fit.add(recorder.layer(layer).query, _ANSWER_IMPORTANCE)
    return [fit.solve() for fit in fits]


def record_answers(
    cache: LoadedContext, retriever: Retriever, questions: Iterable[str], wanted: int, stage: Stage, job: Job
) -> QueryRecorder:
    """Answer the questions, and record the queries of both questions and answers, since retrieval serves both."""
    recorder, sequence, count = QueryRecorder(len(cache.residency.layers)), cache.new_sequence(), 0
    observe = None if cache.runner.captures(retriever) else recorder  # a CUDA graph's steps cannot be observed
    for question in questions:
        job.progress(stage, f"Recording answers for the {_PURPOSES[stage]}", min(count, wanted), wanted, "tokens")
        if count >= wanted:
            break
        prompt = cache.template.turn(question, first=True, thinking=False)
        answer = cache.answer_alone(sequence, prompt, retriever, _ANSWER_TOKENS, job, observe)
        if observe is None:
            sequence.trim(0)
            cache.runner.read(sequence, prompt + answer[:-1], retriever, job, recorder)
        count += max(len(answer), _ANSWER_TOKENS // 2)  # short answers count extra, so that the loop ends
    return recorder


def _gate(
    cache: LoadedContext,
    selector: Retriever,
    fitted: list[Tail],
    questions: list[str] | None,
    summary: TailMap,
    job: Job,
) -> TailMap:
    residency = cache.residency
    wanted = min(_MAX_USER_GATE_TOKENS, len(questions) * _ANSWER_TOKENS) if questions else GATE_TOKENS
    if questions and len(questions) * _ANSWER_TOKENS > wanted:
        job.notice(f"Gating stops after {wanted:,} tokens of answers, so the file's last questions may go unasked.")
    asked = questions or built_in_questions(GATING, cache)
    recorder = record_answers(cache, WithTail(selector, fitted, residency), asked, wanted, "record", job)
    if cache.context.saved:
        save_answer_queries(cache.context, recorder.queries())
    gates = []
    for layer in residency.layers:
        job.progress("gate", "Gating each head", layer, len(residency.layers), "layers")
        errors = errors_by_strength(residency, selector, fitted[layer], layer, recorder.layer(layer), STRENGTHS)
        gates.append(choose_strengths(errors, residency.shape.kv_heads))
    strength, before, after = map(list, zip(*gates, strict=True))
    return replace(
        summary, gated=True, strength=strength, error_before=before, error_after=after, gate_tokens=errors.shape[-1]
    )


def describe_heads(summary: TailMap, layers: tuple[int, ...]) -> str:
    heads = [
        (number, head, strength)
        for number, row in zip(layers, summary.strength, strict=True)
        for head, strength in enumerate(row)
    ]
    off = [f"{number}.{head}" for number, head, strength in heads if not strength]
    on = [f"{number}.{head}" for number, head, strength in heads if strength]
    count = f"tailM corrects {len(on)} of {len(heads)} KV heads"
    if not on or not off:
        return f"{count}: all, in every layer." if on else f"{count}: nothing is dropped, or no head gained from it."
    return (
        f"{count}: all but (layer.head) {', '.join(off)}."
        if len(off) <= len(on)
        else f"{count} (layer.head): {', '.join(on)}."
    )
