"""One `ask`, answered in the same way by whichever process holds the model."""

import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from msgspec.structs import replace

from kvtui.backends.backend import choose_backend
from kvtui.chat.history import ConversationStore
from kvtui.errors import Interrupted, KvtuiError, UsageError
from kvtui.job import Job
from kvtui.messages import Event, Progress
from kvtui.messages.calls import Declined, Ended, EngineKind, Opened, Question
from kvtui.session.calls import Call
from kvtui.session.environment import conversations_path
from kvtui.session.estimate import kv_bytes
from kvtui.session.failures import explain
from kvtui.session.plan import Plan
from kvtui.session.session import Session

_QUICK_STAGES = ("start", "read", "load", "open")


class _OtherModel(Exception):
    """The question needs weights or a device that the engine does not have."""


class _OwnWorkFirst(Exception):
    """Unwinds a caller's prefill, which resumes later from its saved segments."""


def answer_question(
    session: Session,
    question: Question,
    engine: EngineKind,
    job: Job,
    on_open: Callable[[Opened], None],
    on_plan: Callable[[Plan], None] = lambda plan: None,
    between_tokens: Callable[[], None] = lambda: None,
) -> None:
    """The answer comes as events. When this returns, the turn is on the disk."""
    settings, warn = question.settings, partial(job.notice, warning=True)
    with closing(ConversationStore(conversations_path(), "ask", warn, read_only=not question.saves)) as store:
        session.start_over(store if question.saves or question.conversation else None, between_tokens)
        session.watching = question.watching
        on_plan(plan := session.make_plan(settings, job))
        session.open(settings, job, strict=True, plan=plan)
        on_open(session.describe(engine))
        try:
            if question.conversation:
                session.resume(question.conversation, job)
            with suppress(Interrupted):
                session.ask(question.ask, job, schema=question.schema)
        finally:
            session.wait_for_files()


def _outcome_of(work: Callable[[], None]) -> Ended | Declined:
    """A call's last message."""
    try:
        work()
    except _OtherModel:
        return Declined()
    except Interrupted:
        pass
    except _OwnWorkFirst:
        raise
    except BaseException as error:  # a library's `sys.exit` or Rust panic would end the engine in silence
        return Ended(explain(error), isinstance(error, UsageError), "".join(traceback.format_exception(error)))
    return Ended()


def answer_as_guest(
    call: Call, host: Session, engine: EngineKind, has_own_work: Callable[[], bool], do_own_work: Callable[[], None]
) -> bool:
    """Answer with the model of the app or the server, whose own text and conversation stay as they are.

    Their own work goes first: between two tokens, and in place of a prefill. After that this returns False.
    """
    own, asked, guest, is_open = host.settings, call.question.settings, host.lend(), False

    def emit(event: Event) -> None:
        call.emit(event)
        if isinstance(event, Progress) and event.stage not in _QUICK_STAGES and not is_open and has_own_work():
            raise _OwnWorkFirst

    def on_plan(plan: Plan) -> None:
        if not host.has_model(plan):
            raise _OtherModel
        if not host.has_cache(plan) and 2 * kv_bytes(plan) > plan.backend.spare_bytes():
            host.free_contexts()

    def on_open(opened: Opened) -> None:
        nonlocal is_open
        is_open = True
        call.opened(opened)

    def between_tokens() -> None:
        do_own_work()
        call.check()

    def work() -> None:
        fixed = {"threads": own.threads, "device_memory": own.device_memory}  # they hold for a whole process
        is_at_odds = any(getattr(asked, name) not in (None, value) for name, value in fixed.items())
        if is_at_odds or asked.model not in host.shared_names or choose_backend(asked.device) is not host.backend:
            raise _OtherModel
        question = replace(call.question, settings=replace(asked, model=own.model, **fixed))
        with (job := Job(emit, call.stop)).running():
            answer_question(guest, question, engine, job, on_open, on_plan, between_tokens)

    try:
        call.emit(_outcome_of(work))
    except _OwnWorkFirst:
        call.emit(Progress("start", f"Waiting for the {engine}, whose own work goes first"))
        return False
    finally:
        guest.unload_context()
        with suppress(KvtuiError):  # its next answer meets the same refusal, and reports it
            host.take_back()
    return True


def answer_as_owner(call: Call, session: Session) -> Ended | Declined:
    """Answer in a kept engine, which changes its text and its model as the questions do, but not its device."""
    settings = call.question.settings

    def work() -> None:
        if session.backend not in (None, choose_backend(settings.device)):
            raise _OtherModel
        if settings.device_memory != session.settings.device_memory:
            session.close()
        with (job := Job(call.emit, call.stop)).running():
            answer_question(session, call.question, "kept", job, call.opened, between_tokens=call.check)

    return _outcome_of(work)
