"""The synchronous engine: it runs one command at a time, and reports through events."""

import copy
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from kvtui.backends.backend import HOST, Backend, choose_backend
from kvtui.backends.cores import choose_threads
from kvtui.chat.grammar import Allowed, Constraints, Grammars, beginning_with
from kvtui.chat.history import ConversationStore
from kvtui.chat.replies import ReplyFormat
from kvtui.chat.tree import Place
from kvtui.corpus.datasets import refresh_clones
from kvtui.corpus.names import cache_root, downloads_folder, is_git_url, sources_of
from kvtui.corpus.text import reread_notice
from kvtui.engine.chat_sequence import ChatSequence
from kvtui.engine.context_pool import ContextPool
from kvtui.engine.grown import MIN_RETRIEVED_TOKENS
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.request import Logprobs
from kvtui.engine.runner import ModelRunner
from kvtui.engine.scheduler import Scheduler
from kvtui.engine.synthetic import SyntheticContext
from kvtui.errors import IndexRefused, Interrupted, KvtuiError, UsageError
from kvtui.eval import review
from kvtui.job import Job
from kvtui.kv.context import SavedContext
from kvtui.messages import (
    FIXED_WHILE_OPEN,
    NO_TEXT,
    TAILM_RETRIEVER,
    Add,
    Answered,
    Ask,
    BuildIndex,
    BuildTail,
    Close,
    Closed,
    Command,
    Compare,
    CompareIsSlow,
    Configure,
    Estimate,
    Examine,
    Flip,
    NewConversation,
    Notice,
    NotPrefilled,
    Open,
    Resume,
    Settings,
    TailBuilt,
    Trim,
    Undo,
    Watch,
)
from kvtui.messages.calls import EngineKind, Opened
from kvtui.model.config import ModelConfig, read_config
from kvtui.model.mtp import no_mtp_head
from kvtui.retrieval.pool import with_retriever
from kvtui.retrieval.registry import TAILM, Spec, parse_spec
from kvtui.retrieval.streaming.stream import require_workable_arena
from kvtui.retrieval.tail.files import TailRefused
from kvtui.session import builds, status
from kvtui.session.chat import ChatSession
from kvtui.session.environment import model_from_anywhere
from kvtui.session.estimate import estimate, saved_context
from kvtui.session.fitting import Fitting, Result
from kvtui.session.opening import open_context
from kvtui.session.plan import Plan, plan_tokens
from kvtui.session.sockets import claim_device
from kvtui.session.tail_build import build_tail, describe_heads
from kvtui.session.texts import cached_plan, make_plan


class _Opened(NamedTuple):
    plan: Plan
    cache: LoadedContext
    scheduler: Scheduler
    conversation: ChatSequence
    fitting: Fitting


class Session:
    """A model and its open context. Use it from one thread, inside `torch.inference_mode()`."""

    def __init__(
        self,
        between_tokens: Callable[[], None] = lambda: None,
        history: ConversationStore | None = None,
        changed: threading.Condition | None = None,
    ) -> None:
        """Without `history`, no conversation is saved. `changed` is notified when another thread submits a request."""
        self.settings, self.watching, self.prefilled = Settings(), False, 0
        self.is_serving = False  # the memory plan then leaves room for the prefills of served prompts
        self._between_tokens, self._chat = between_tokens, ChatSession(history)
        self._config: tuple[tuple[str, bool], ModelConfig] | None = None
        self._changed = changed or threading.Condition()
        self._runner: ModelRunner | None = None
        self._open: _Opened | None = None
        self._arranged: tuple[Fitting, ContextPool] | None = None  # what takes the device's memory, with a text or not
        self._keeps_cache = self._is_warm = False  # whether opening the open cache leaves it loaded, and whether it did

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def plan(self) -> Plan:
        return self._opened().plan

    @property
    def cache(self) -> LoadedContext:
        return self._opened().cache

    @property
    def scheduler(self) -> Scheduler:
        return self._opened().scheduler

    @property
    def conversation(self) -> ChatSequence:
        return self._opened().conversation

    @property
    def fitting(self) -> Fitting:
        return self._opened().fitting

    @property
    def backend(self) -> Backend | None:
        """Of the model that is loaded."""
        return self._runner.model.backend if self._runner else None

    @property
    def shared_names(self) -> list[str]:
        """Of the model that another process may use. Code that was trusted for this run is not shared."""
        if (runner := self._runner) is None or runner.model.config.trust_remote_code:
            return []
        return [model_from_anywhere(self.settings.model), runner.model.config.name]  # a cache has the second

    def describe(self, engine: EngineKind) -> Opened:
        plan = self.plan
        model, sizes = (plan.config.name, plan.config.folder is None), (plan.length, self.prefilled)
        return Opened(engine, *model, str(plan.device), str(plan.folder), *sizes, plan.text.left_out)

    def has_model(self, plan: Plan) -> bool:
        model = self._runner.model if self._runner else None
        return model is not None and (model.identity, model.device) == (plan.identity, plan.device)

    def has_cache(self, plan: Plan) -> bool:
        return self.is_open and self.plan.folder == plan.folder and self.has_model(plan)

    def start_over(self, history: ConversationStore | None, between_tokens: Callable[[], None]) -> None:
        """Leave the conversation for another caller's. The next `open` keeps what is loaded, if it can."""
        self._chat, self._between_tokens, self._keeps_cache = ChatSession(history), between_tokens, True

    def lend(self) -> "Session":
        """A second session with this one's model and cache. Call `take_back` once that has unloaded its context."""
        (guest := copy.copy(self)).start_over(None, lambda: None)
        return guest

    def take_back(self) -> None:
        if self.backend and self._arranged:
            fitting, contexts = self._arranged
            self.backend.release()
            fitting.for_answers(self.settings, Job(), contexts.free_memory)

    def free_contexts(self) -> None:
        """Make room for a guest's. The retrievers are built again when they are next used."""
        if self._arranged:
            self._arranged[1].free_memory()

    def rest(self) -> None:
        """Give back all that the next question does not need: the live tokens, an arena, the allocator's cache."""
        self.conversation.reset()
        self.cache.pool.drop_arenas()
        self.plan.backend.release()

    def _opened(self) -> _Opened:
        if self._open is None:
            raise KvtuiError("No text is open.", action="open_text")
        return self._open

    def activate(self) -> None:
        """Make this session current. Call it after changing threads, or after another session has run."""
        choose_threads(self.settings.threads)
        self.plan.backend.activate()

    def handle(self, command: Command, job: Job) -> None:
        match command:
            case Estimate(settings):
                job.emit(estimate(self.make_plan(settings, job), settings, job))
            case Open(update=True):
                self._update(command.settings, job)
            case Open(settings, build, indexes):
                self.open(settings, job, build, indexes=indexes)
            case Close():
                self.close()
                job.emit(Closed())
            case Configure(settings):
                self.configure(settings, job)
            case Watch(on):
                self.watching = on
                if self._open:
                    self.conversation.make_ready(self.settings, on, job)
            case Ask():
                self.ask(command, job)
            case Add():
                self.add(command, job)
            case NewConversation() | Resume() | Undo() | Flip() | Trim():
                self._navigate(command, job)
            case BuildTail():
                self._build_tail(command, job)
            case BuildIndex(spec):
                self._require_text(spec)
                builds.build_with_model(self.cache, parse_spec(spec), self.settings, job)
                self.announce(job, start_up=False)
            case Examine():
                held = replace(command, turn=self._chat.held_index(command.turn))
                found = review.examine(self._chat.caught_up(self.settings, job), held, job)
                job.emit(replace(found, turn=command.turn))
            case Compare(confirmed):
                conversation = self._chat.caught_up(self.settings, job)
                if not confirmed and (seconds := review.compare_seconds(conversation)) > review.SLOW_S:
                    job.emit(CompareIsSlow(seconds))
                else:
                    job.emit(review.compare(conversation, self.settings, job))

    def resume(self, conversation: str, job: Job) -> None:
        """Continue a saved conversation. If it was held on another cache, its turns are prefilled again."""
        self._navigate(Resume(conversation), job)

    def _navigate(self, command: NewConversation | Resume | Undo | Flip | Trim, job: Job) -> None:
        chat = self._chat
        match command:
            case NewConversation():
                chat.start_anew()
            case Resume(conversation):
                chat.resume(conversation, job)
            case Undo(turn):
                chat.undo(turn, job)
            case Flip(turn, by):
                chat.flip(turn, by, job)
            case Trim(keep, question):
                chat.trim(keep, question, job)
        if self._open:
            self.announce(job, start_up=False)

    def _update(self, settings: Settings, job: Job) -> None:
        if any(map(is_git_url, sources_of(settings.dataset))):
            refresh_clones(settings.dataset, downloads_folder(settings.cache_dir), job)
        plan = self.make_plan(settings, job)
        if not (is_current := self._open and plan.folder == self.plan.folder):
            self.open(settings, job, plan=plan)
        if not self.add(Add(), job, rereads=True) and is_current:
            job.notice("The text is up to date: nothing that the model has read of it has changed.")

    def add(self, command: Add, job: Job, rereads: bool = False) -> bool:
        """Returns whether there was anything to add or to say. If it `rereads`, added files that changed count."""
        is_new = self._retrying(self.settings, job, lambda: self._chat.add(command, rereads, self.settings, job))
        if is_new:
            self.announce(job, start_up=False)
        return is_new

    def _require_text(self, spec: str) -> None:
        if not (self.plan.has_text or status.follows_a_chat(spec)):
            raise UsageError(f"{spec} is built for one fixed text, and this chat has none. Use {Settings().retriever}.")

    def make_plan(self, settings: Settings, job: Job) -> Plan:
        job.progress("read", "Reading the text")
        return make_plan(settings, self.config(settings, job), job)

    def config(self, settings: Settings, job: Job) -> ModelConfig:
        choose_threads(settings.threads)  # every estimate and every load begins here
        claim_device((backend := choose_backend(settings.device)).unique_name)
        backend.limit(settings.device_memory)
        wanted = settings.model, settings.trust_remote_code
        if self._config is None or self._config[0] != wanted or not self._config[1].is_current():
            self._config = wanted, read_config(settings.model, job, settings.trust_remote_code)
        if settings.draft == "mtp" and not self._config[1].has_mtp_head():  # before a prefill that may take minutes
            raise no_mtp_head(self._config[1].name)
        return self._config[1]

    def load(self, settings: Settings, job: Job, build: bool = True, plan: Plan | None = None) -> bool:
        """Open the cache without a retriever. Returns False if it needs a prefill and `build` is off."""
        plan = plan or self.make_plan(settings, job)
        if not (build or settings.synthetic or not plan.has_text):
            if (cached := cached_plan(plan, job)) is None:
                return False
            plan = cached
        elif plan.older and plan.older.changes.reread:
            job.notice(f"{reread_notice(plan.older.changes.reread)} The older cache stays in {plan.older.folder}.")
        self.load_plan(plan, settings, job)
        return True

    def load_plan(self, plan: Plan, settings: Settings, job: Job) -> None:
        """Open the cache that a plan describes, and prefill what it lacks."""
        if parse_spec(settings.retriever).name == "stream":  # before a prefill that may take minutes
            require_workable_arena(plan.shape, plan.dtype, plan.length, plan.backend, settings)
        self._is_warm = self._keeps_cache and self.has_cache(plan)
        if self._is_warm:
            cache, fitting, self.prefilled = self.cache, self.fitting, 0
            plan.backend.activate()
            if isinstance(cache.context, SavedContext):
                cache.context.mark_used()
        else:
            cache, fitting = self._load_context(plan, settings, job)
        scheduler = Scheduler(ContextPool(cache.runner, cache), self._changed, partial(fitting.give_way, job))
        place = Place(str(plan.folder), plan.origin)
        conversation = self._chat.enter(place, scheduler, cache, status.context_text(plan))
        self._open, self.settings = _Opened(plan, cache, scheduler, conversation, fitting), settings
        self._arranged = fitting, scheduler.contexts

    def _load_context(self, plan: Plan, settings: Settings, job: Job) -> tuple[LoadedContext, Fitting]:
        if self._open:
            job.progress("load", "Freeing the memory of the last cache")
            self.unload_context()
            job.emit(Closed())
        fitting = Fitting(plan, settings, not (settings.synthetic or saved_context(plan)), self.is_serving)
        runner = self._load_model(plan, fitting, settings, job)
        context, self.prefilled = open_context(plan, runner, fitting, settings, job)
        fitting.retrying(partial(fitting.for_answers, settings, job), job)
        return LoadedContext(runner, context, plan.text, plan.has_text), fitting

    def load_without_text(self, settings: Settings, job: Job) -> tuple[Scheduler, Plan]:
        """Load the model for a server without a text.

        `--context` is the longest prompt, and decides the RoPE scaling.
        """
        config = self.config(settings, job)
        longest = replace(settings, context=settings.context or config.native_window)
        plan = plan_tokens(np.zeros(settings.context or 1), "served", longest, config)
        runner = self._load_model(plan, fitting := Fitting(plan, settings, False, is_serving=True), settings, job)
        fitting.for_answers(settings, job)
        context = SyntheticContext.for_model(runner, MIN_RETRIEVED_TOKENS, cache_root(settings.cache_dir), fitted=False)
        ChatSequence(LoadedContext(runner, context, plan.text)).warm_up(settings, False, job)
        for notice in status.caveats(plan, settings):
            job.emit(notice)
        self.settings, self._arranged = settings, (fitting, contexts := ContextPool(runner, None))
        return Scheduler(contexts, self._changed, partial(fitting.give_way, job)), plan

    def _load_model(self, plan: Plan, fitting: Fitting, settings: Settings, job: Job) -> ModelRunner:
        """Load the plan's model, unless it is already loaded."""
        if not self.has_model(plan):
            self._runner = None
        choose_threads(settings.threads)
        plan.backend.activate()
        plan.backend.release()
        model = fitting.load(self._runner.model if self._runner else None, job)
        self._runner = self._runner or ModelRunner(model)
        return self._runner

    def unload_context(self) -> None:
        self._open = self._arranged = None
        self._chat.leave()

    def wait_for_files(self) -> None:
        self._chat.wait_for_files()

    def close(self) -> None:
        backend = self.backend or HOST
        self.unload_context()
        self._chat.wait_for_files()
        self._runner = backend.kept_bytes = backend.served_chunk = None
        backend.release()

    def open(
        self,
        settings: Settings,
        job: Job,
        build: bool = True,
        strict: bool = False,
        indexes: Sequence[str] = (),
        plan: Plan | None = None,
    ) -> None:
        """Open a text and its retriever. Unless `strict`, a refused tailM or index falls back with a warning."""
        settings = with_retriever(settings, parse_spec(settings.retriever))
        before = self._chat.tree.place if self._chat.tree.turns else None
        if settings.dataset == NO_TEXT and not (strict or status.follows_a_chat(settings.retriever)):
            job.notice(f"{settings.retriever} needs a text, so this chat runs {Settings().retriever}.", warning=True)
            settings = replace(settings, retriever=Settings().retriever, upsert=False)
        if not self.load(settings, job, build, plan):
            job.emit(NotPrefilled(settings))
            return
        try:
            if build and indexes and self.plan.has_text:
                builds.build_offered(self.cache, indexes, settings, job)
            refusals = self._prepare_nearest(settings, job, build, strict)
        except BaseException:
            self.unload_context()
            raise
        job.emit(status.ready(self.plan, self.cache, self.prefilled, before))
        if self.plan.text.files or not self.plan.has_text:
            job.emit(status.passage(self.plan))
        if not self._chat.tree.is_empty:
            self._chat.show(job)
        self.announce(job)
        if refusals:
            text = f"{' '.join(map(str, refusals))} Running {self.settings.retriever} without it."
            job.notice(text, warning=True, action=refusals[-1].action)

    def _prepare_nearest(self, settings: Settings, job: Job, build: bool, strict: bool) -> list[KvtuiError]:
        """Prepare the retriever, or fall back to the nearest that runs. Returns the refusals met on the way."""
        spec = parse_spec(settings.retriever)
        try:
            self.prepare(settings, job, build)
        except (TailRefused, IndexRefused) as error:
            if strict:
                raise
            nearest = spec._replace(tail=None) if isinstance(error, TailRefused) else Spec("native", tail=spec.tail)
            instead = replace(settings, retriever=str(nearest), upsert=False)
            still_build = build and isinstance(error, IndexRefused)
            return [error.with_traceback(None), *self._prepare_nearest(instead, job, still_build, strict)]
        return []

    def build_missing(self, settings: Settings, job: Job) -> None:
        builds.build_missing(self.cache, settings, job)

    def prepare(self, settings: Settings, job: Job, build: bool = False) -> None:
        """Make these settings the current ones, once their retriever is ready to run."""
        settings = settings.following(self.plan.config.sampling)
        self._require_text(settings.retriever)
        if build or settings.upsert:
            self.build_missing(settings, job)
        # A caller's one question waits already, and on a CPU a trial's steps take as long as its own.
        warm_up = partial(self.conversation.warm_up, trial=self.plan.backend.has_own_memory or not self._keeps_cache)
        prepare = self.conversation.make_ready if self._is_warm else warm_up
        self._fitted(settings, job, partial(prepare, settings, self.watching, job))
        before, self.settings = self.settings, replace(settings, upsert=False)  # --upsert covers this text only
        self._warn_of_thinking(before, job)

    def _fitted(self, settings: Settings, job: Job, work: Callable[[], Result]) -> Result:
        """Run `work` with the weights where the plan has them for this retriever, and again if VRAM runs out."""

        def arranged() -> Result:
            self.fitting.for_answers(settings, job, self.cache.pool.clear)
            return work()

        return self._retrying(settings, job, arranged)

    def _retrying(self, settings: Settings, job: Job, work: Callable[[], Result]) -> Result:
        def adapt() -> None:
            self.cache.pool.clear()
            self.fitting.for_answers(settings, job)

        return self.fitting.retrying(work, job, adapt)

    def announce(self, job: Job, start_up: bool = True) -> None:
        window = self._chat.window()
        job.emit(now := status.status(self.conversation, self.settings, window, job))
        for notice in status.start_up(self.plan, now, self.cache.pool.get(self.settings, job)) if start_up else ():
            job.emit(notice)
        self._chat.warn_if_filling(window, job)

    def configure(self, wanted: Settings, job: Job) -> None:
        cache, before = self.cache, self.settings
        wanted = replace(wanted, **{name: getattr(before, name) for name in FIXED_WHILE_OPEN})
        wanted = wanted.following(self.plan.config.sampling)
        spec, note = parse_spec(wanted.retriever), None
        self._require_text(wanted.retriever)
        if spec.has_tailm and str(spec) == before.retriever:  # n must be able to change before tailM is built for it
            try:
                cache.pool.tails.require(wanted)
            except TailRefused as error:
                spec = spec._replace(tail=None)
                note = Notice(f"{error} Running {spec} without it.", True, error.action)
        wanted = with_retriever(wanted, spec)
        try:
            self._fitted(wanted, job, lambda: self.conversation.make_ready(wanted, self.watching, job))
        except IndexRefused:
            self.announce(job, start_up=False)  # the list of retrievers now shows the refusal
            raise
        self.settings = wanted
        self.announce(job, start_up=False)
        if note:
            job.emit(note)
        forced = wanted.resident_tokens not in (None, before.resident_tokens)
        reader = self.conversation.reader(wanted)
        if forced and reader.pool.get(reader.usable(wanted), job).paging() is None:
            job.notice(
                f"Resident tokens apply to `stream`, so {spec} is as it was.", warning=True, action="choose_retriever"
            )
        self._warn_of_thinking(before, job)

    def _warn_of_thinking(self, before: Settings, job: Job) -> None:
        if self.settings.thinking != before.thinking:
            for notice in status.thinking_caveat(self.plan, self.settings):
                job.emit(notice)

    def ask(
        self,
        prompt: str | Ask,
        job: Job,
        to_the_limit: bool = False,
        schema: dict[str, Any] | None = None,
        logprobs: Logprobs | None = None,
    ) -> Answered:
        command, usual = prompt if isinstance(prompt, Ask) else Ask(prompt), self.settings.retriever
        spec = parse_spec(command.retriever) if command.retriever else None
        begun = self._chat.cut_answer(command.instead_of, self.settings) if command.continues else []

        def current() -> tuple[Settings, bool]:
            unchanged = self.settings.retriever == usual  # a switch in mid-answer still counts
            settings = with_retriever(self.settings, spec) if spec and unchanged else self.settings
            if begun:
                settings = replace(settings, max_new_tokens=settings.max_new_tokens + len(begun))
            return settings, self.watching

        def answer() -> Answered:
            allowed = None if schema is None else self._schema_mask(schema)
            if begun:
                allowed = beginning_with(begun, self.plan.config.text_config.vocab_size)
            return self._chat.ask(command, current, self._between_tokens, job, to_the_limit, allowed, logprobs)

        answered = self._retrying(self.settings, job, answer) if self._open else answer()
        self.announce(job, start_up=False)
        if answered.finish == "stopped":
            raise Interrupted
        if self.settings.tailm_check and parse_spec(self.settings.retriever).has_tailm:
            job.emit(review.check_tail(self.conversation, self.settings, job))
        elif self.settings.tailm_check:
            job.notice(f"The tailM check needs a retriever with +tailm, and {self.settings.retriever} has none.")
        return answered

    def _schema_mask(self, schema: dict[str, Any]) -> Allowed:
        template, thinking = self.plan.config.template, self.settings.thinking
        grammars = Grammars(ReplyFormat(template), self.plan.config.text_config.vocab_size)
        ending, _ = template.spelling(template.turn("?", True, thinking))
        return grammars.allowed(Constraints(schema, [], must_call=False, parallel=False, thinking=thinking), ending)

    def _build_tail(self, command: BuildTail, job: Job) -> None:
        self._require_text(TAILM_RETRIEVER)
        with self.cache.pool.tails.sole_builder(self.settings, job):
            summary = build_tail(self.cache, self.settings, command, job)
        job.emit(TailBuilt(summary))
        spec = parse_spec(self.settings.retriever)
        if TAILM in spec.entry.modifiers and (summary.gated or spec.has_tailm):
            self.settings = with_retriever(self.settings, spec._replace(tail=TAILM if summary.gated else None))
        self.announce(job, start_up=False)
        if summary.gated:
            job.notice(describe_heads(summary, self.cache.model.shape.layers))
