"""Builds the events that describe an open cache, and the start-up message."""

from pathlib import Path

from kvtui.backends.backend import HOST
from kvtui.chat.context_text import ContextText
from kvtui.chat.tree import Place
from kvtui.corpus.text import skip_summary
from kvtui.engine.chat_sequence import ChatSequence
from kvtui.engine.loaded_context import ONE_TOKEN, LoadedContext
from kvtui.eval.questions import SUGGESTED
from kvtui.job import Job
from kvtui.messages import Notice, Passage, Ready, Sampling, Settings, Status, Usage
from kvtui.model.families import FAMILIES
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.indexes.edge.shard import allocated_bytes
from kvtui.retrieval.registry import parse_spec, register_installed
from kvtui.session.estimate import disk_usage, yarn_notice
from kvtui.session.fitting import summary
from kvtui.session.plan import Plan
from kvtui.session.tail_build import describe_heads
from kvtui.session.texts import opens_with_thinking, thinking_notice

_SUGGESTIONS = 3


def ready(plan: Plan, cache: LoadedContext, prefilled: int, before: Place | None) -> Ready:
    """`before` is the cache that a conversation has left for this one, if any."""
    shape = cache.model.shape
    return Ready(
        model=plan.config.name,
        dataset=plan.dataset,
        context_tokens=plan.length,
        prefilled_tokens=prefilled,
        folder=str(cache.context.folder),
        device=str(plan.device),
        dtype=plan.identity.dtype,
        layers=list(shape.layers),
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        files=plan.text.files,
        suggestions=[question.text for question in plan.text.questions[:_SUGGESTIONS]] or SUGGESTED * plan.has_text,
        supersedes=_superseded(plan, before) if prefilled and plan.has_text else "",
    )


def _superseded(plan: Plan, before: Place | None) -> str:
    if before and before.origin.dataset == plan.origin.dataset and before.folder != str(plan.folder):
        return before.folder
    return plan.older.folder if plan.older else ""


def passage(plan: Plan) -> Passage:
    """The whole text as one passage."""
    text = plan.text
    return Passage(0, text.characters, text.ends.astype("<i4").tobytes(), text.lines.astype("<i4").tobytes())


def context_text(plan: Plan) -> ContextText:
    text = ContextText(plan.text.files, plan.length)
    if plan.text.files or not plan.has_text:
        text.add(passage(plan))
    return text


def _saved_bytes(folder: Path) -> int:
    tensors = (*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors"))
    return sum(path.stat().st_size for path in tensors) + sum(map(allocated_bytes, folder.glob("edge/layer*")))


def follows_a_chat(spec: str) -> bool:
    return not parse_spec(spec).needs_fixed_text


def status(chat: ChatSequence, settings: Settings, window: Usage, job: Job) -> Status:
    """Builds and disk use are those of the text. Memory is that of the running context, with any earlier turns."""
    cache, running = chat.text, chat.reader(settings)
    retriever = running.pool.get(running.usable(settings), job)
    info, backend, folder = retriever.info, cache.model.backend, cache.context.folder
    held, on_cpu = info.device_bytes + chat.sequence.nbytes, not backend.has_own_memory
    on_disk = _saved_bytes(folder) if cache.context.saved else 0
    return Status(
        settings=settings,
        kernel=running.kernel_name(retriever),
        attention=cache.residency.kernels.dense_name(cache.model.dtype),
        choices=[each for each in cache.pool.choices(settings) if cache.has_text or follows_a_chat(each.spec)],
        device=None if on_cpu else Usage(held, backend.total_bytes()),
        ram=Usage(info.ram_bytes + (held if on_cpu else 0), HOST.total_bytes()),
        disk=Usage(on_disk, on_disk + disk_usage(folder)[1]),
        tail=cache.pool.tails.summary(settings),
        tail_builds=cache.pool.tails.folder(settings).built(),
        paging=retriever.paging(),
        window=window,
        weights=summary(cache.model.weights, cache.model.offload.placement),
    )


def start_up(plan: Plan, now: Status, retriever: Retriever) -> list[Notice]:
    settings = now.settings
    weights = f", {plan.identity.weights} weights" if plan.identity.weights else ""
    spec, place = retriever.spec, f"the GPU ({plan.device})" if plan.backend.has_own_memory else "the CPU"
    lines = [
        f"Running on {place} in {plan.identity.dtype}{weights}; attention is computed with {now.attention}. "
        f"The retriever is {spec}: {spec.summary}."
    ]
    if not plan.has_text:
        lines = [f"Running on {place} in {plan.identity.dtype}{weights}, with no text."]
    if now.kernel.endswith("no CUDA graph"):
        lines.append("With this model or retriever a step cannot run as one CUDA graph, so tokens come more slowly.")
    if ONE_TOKEN in now.kernel:
        lines.append("With this model or retriever a pass holds one token, so there are no drafts and no batches.")
    if parse_spec(settings.retriever).has_tailm and now.tail:
        lines.append(describe_heads(now.tail, plan.shape.layers))
    return [*map(Notice, lines), *caveats(plan, settings)]


def caveats(plan: Plan, settings: Settings) -> list[Notice]:
    config, family = plan.config, plan.config.text_config.model_type
    lines = [*plan.notes, *([skip_summary(plan.skipped)] if plan.skipped else [])]
    warnings = {
        plan.text.left_out: True,
        "The cache is synthetic: its keys are random, so only speed and memory mean anything.": settings.synthetic,
        "The model's weights are random, so only speed and memory mean anything.": config.folder is None,
        "The model has no chat template, so turns are marked User: and Assistant:.": not config.template.has_template,
        f"kvtui has not been tested with {family}.": family not in FAMILIES,
        yarn_notice(plan): True,
        **dict.fromkeys(register_installed(), True),
    }
    return [
        *map(Notice, lines),
        *(Notice(text, warning=True) for text, applies in warnings.items() if text and applies),
        *sampling_notice(plan, settings),
        *thinking_caveat(plan, settings),
    ]


def sampling_notice(plan: Plan, settings: Settings) -> list[Notice]:
    """Show what was taken from the model's publisher, or warn of settings that a greedy answer ignores."""
    now, usual = settings.following(plan.config.sampling), Sampling()
    moved = [name for name in Sampling.__struct_fields__ if getattr(now, name) != getattr(usual, name)]
    idle = [name for name in moved if name in ("top_k", "top_p", "min_p") and name not in now.from_publisher]
    if idle and not now.temperature:
        return [Notice(f"{idle[0].replace('_', '-')} has no effect while answers are greedy. Set a temperature.", True)]
    taken = [f"{name.replace('_', '-')} {getattr(now, name):g}" for name in moved if name in now.from_publisher]
    text = f"Sampling follows the model's publisher: {', '.join(taken)}. A temperature of 0 makes answers greedy."
    return [Notice(text)] if taken else []


def thinking_caveat(plan: Plan, settings: Settings) -> list[Notice]:
    text = thinking_notice(plan, settings.thinking)
    return [Notice(text, True, "" if opens_with_thinking(plan, settings.thinking) else "update")] if text else []
