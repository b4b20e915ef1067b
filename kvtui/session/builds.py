"""Build the index and the tailM that a retriever needs, if the open cache lacks them."""

from collections.abc import Sequence

from kvtui.engine.loaded_context import LoadedContext
from kvtui.errors import IndexRefused, KvtuiError, UsageError
from kvtui.eval.questions import GATING, built_in_questions
from kvtui.job import Job
from kvtui.kv.context import KEPT_TOKENS, Context, SavedContext, read_answer_queries, save_answer_queries
from kvtui.messages import BuildTail, IndexBuilt, Settings, TailBuilt
from kvtui.retrieval.indexes.contract import index_type
from kvtui.retrieval.indexes.edge.index import ShardIndex
from kvtui.retrieval.pool import with_retriever
from kvtui.retrieval.registry import GRAPH, SERVER, Spec, parse_spec
from kvtui.retrieval.tail.files import TailRefused
from kvtui.session.tail_build import build_tail, record_answers, selector_for


def build_missing(cache: LoadedContext, settings: Settings, job: Job) -> None:
    """Build whatever the settings' retriever lacks. A cache is uploaded to Qdrant only with --upsert."""
    spec = parse_spec(settings.retriever)
    if spec.name == SERVER:  # before a tailM build that may take minutes
        if settings.upsert:
            build_with_model(cache, spec, settings, job)
        cache.pool.get(with_retriever(settings, spec._replace(tail=None)), job)
    _build_missing_tail(cache, settings, job)
    if spec.entry.index and spec.name != SERVER:
        try:
            cache.pool.get(settings, job)
        except IndexRefused as error:
            if not error.missing:
                raise
            if error.obstacle in ("damaged", "stale"):
                job.notice(f"{error} Building it again.", warning=True)
            build_with_model(cache, spec, settings, job)


def build_offered(cache: LoadedContext, indexes: Sequence[str], settings: Settings, job: Job) -> None:
    """Build the indexes that were chosen at opening. A failure is only a warning, so that the chat still opens."""
    _build_missing_tail(cache, settings, job)  # first, as it records the answers that measure a graph's recall
    for spec in map(parse_spec, indexes):
        try:
            build_with_model(cache, spec, settings, job)
        except KvtuiError as error:
            job.notice(f"The index of {spec} is not finished. {error}", warning=True)


def _lacks_tail(cache: LoadedContext, settings: Settings) -> bool:
    try:
        cache.pool.tails.require(settings)
    except TailRefused as error:
        if not error.missing:
            raise
        return True
    return False


def _build_missing_tail(cache: LoadedContext, settings: Settings, job: Job) -> None:
    if not (parse_spec(settings.retriever).has_tailm and _lacks_tail(cache, settings)):
        return
    with cache.pool.tails.sole_builder(settings, job):
        if _lacks_tail(cache, settings):  # another process may have built it meanwhile
            # A synthetic cache is not gated: its keys are random, and a timing should have every head's tail on.
            job.emit(TailBuilt(build_tail(cache, settings, BuildTail(gate=not settings.synthetic), job)))


def build_index(context: Context, spec: Spec, settings: Settings, job: Job, only: Sequence[str] = ()) -> None:
    """Build a spec's index. `only` names the shards of `edge` to rebuild."""
    if not spec.entry.index:
        raise UsageError(f"{spec} has no index to build. Choose hnsw, edge or qdrant.")
    if isinstance(context, SavedContext):  # check now, with progress, before many threads read rows
        context.check(job)
    index = index_type(spec)(context, spec, settings)
    report = index.build(job, only) if isinstance(index, ShardIndex) else index.build(job)
    job.emit(IndexBuilt(str(spec._replace(tail=None)), report))


def build_with_model(cache: LoadedContext, spec: Spec, settings: Settings, job: Job) -> None:
    """Build an index with the model loaded. A graph's recall is measured on real answers, so record some if needed."""
    cache.pool.forget(spec.name)
    if spec.name == GRAPH and cache.context.saved and read_answer_queries(cache.context) is None:
        questions = built_in_questions(GATING, cache)
        recorder = record_answers(cache, selector_for(cache, settings, job), questions, KEPT_TOKENS, "index", job)
        save_answer_queries(cache.context, recorder.queries())
    build_index(cache.context, spec, settings, job)
