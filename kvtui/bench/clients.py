"""One timed run: several clients ask at once, and the rounds that they all share are timed."""

import itertools
import operator
import time
from dataclasses import dataclass
from typing import NamedTuple

from kvtui.engine.chat_sequence import ChatSequence
from kvtui.engine.request import ChatTurn, Request, Timed
from kvtui.errors import UsageError
from kvtui.job import Job
from kvtui.messages import MAX_DRAFTS, Settings
from kvtui.model.offload import BusTraffic
from kvtui.session.session import Session

_SET_DRAFTS = 3  # as in llama.cpp


@dataclass(frozen=True)
class Workload:
    repeats: int = 3
    clients: int = 1
    accept: float | None = None  # accept drafts at random, for this mean of tokens a round
    expert_hits: float | None = None  # route at random, so that this share of the experts' reads finds them in VRAM

    def drafts(self, settings: Settings) -> int:
        """In every round, where acceptance is set."""
        return settings.draft_tokens or _SET_DRAFTS

    def check(self, settings: Settings) -> None:
        if self.clients > MAX_DRAFTS + 1:
            raise UsageError(f"--clients is {self.clients}, and a pass holds {MAX_DRAFTS + 1} tokens. Give fewer.")
        if self.expert_hits is not None and not 0 <= self.expert_hits <= 1:
            raise UsageError(f"--expert-hits is {self.expert_hits:g}. Give a share from 0 to 1.")
        if self.accept is None:
            return
        drafts = self.drafts(settings)
        if settings.draft == "off":
            raise UsageError("--accept has no effect with --draft off. Leave one of them out.")
        if not 1 <= self.accept <= drafts + 1:
            raise UsageError(
                f"--accept is {self.accept:g}, and with {drafts} drafts a round has from 1 to {drafts + 1} tokens. "
                "Give a number in that range, or change --draft-tokens."
            )
        if self.clients * (drafts + 1) > MAX_DRAFTS + 1:
            raise UsageError(
                f"{self.clients} clients with {drafts} drafts each need {self.clients * (drafts + 1)} tokens in a "
                f"pass, which holds {MAX_DRAFTS + 1}. Lower --clients or --draft-tokens."
            )


class TimedRound(NamedTuple):
    seconds: float
    tokens: int  # of all clients
    drafts: int


class TimedRun(NamedTuple):
    rounds: list[TimedRound]  # from when every client had its first token, until one had its last
    first_token_s: float  # the first client's
    new_tokens: int  # the first client's
    bus_bytes: float | None = None  # of rows and weights, for each token of those rounds
    expert_hit_rate: float | None = None

    @property
    def tokens_per_s(self) -> float:
        return sum(each.tokens for each in self.rounds) / sum(each.seconds for each in self.rounds)


def run_clients(session: Session, question: str, settings: Settings, workload: Workload, job: Job) -> TimedRun:
    """The first client's answer stays in the session's conversation."""
    cache, scheduler, ends = session.cache, session.scheduler, list[BaseException | None]()
    requests = []
    for client in range(workload.clients):
        chat = ChatSequence(cache) if client else session.conversation
        # Equal questions would get equal answers, which read the same rows and experts.
        prompt = cache.template.turn(f"{client + 1}. {question}" if client else question, True, settings.thinking)
        cache.require_room(0, len(prompt))
        turn = ChatTurn(str(client), chat, [], (None, 0), "Reading the question", lambda: (settings, session.watching))
        timed = Timed(workload.accept, workload.drafts(settings))
        requests.append(Request(prompt, settings, ignore_end=True, timed=timed, turn=turn, job=job, on_end=ends.append))
    for request in reversed(requests):
        scheduler.submit(request)
    marks: list[TimedRound] = []  # running totals
    retriever, crossed = cache.pool.get(settings, job), list[int | None]()
    offload, weights = cache.model.offload, BusTraffic()
    retriever.forget_rows()
    try:
        while not ends:
            scheduler.step()
            reports = [each.report for each in requests if each.report and each.report.tokens]
            if len(reports) == len(requests):
                tokens, drafts = sum(len(each.tokens) for each in reports), sum(each.drafted for each in reports)
                if not marks:
                    crossed.append(retriever.bus_bytes())
                    weights = offload.traffic()
                marks.append(TimedRound(time.perf_counter(), tokens, drafts))
        crossed.append(retriever.bus_bytes())
        weights = BusTraffic._make(map(operator.sub, offload.traffic(), weights))
    finally:
        for request in requests:
            request.finish()
        while scheduler.has_work:
            scheduler.step()
    if failure := next(filter(None, ends), None):
        raise failure
    job.check()
    if len(marks) < 2:
        raise UsageError(f"An answer of {settings.max_new_tokens} tokens ended before all clients had begun. Raise -g.")
    rounds = [TimedRound._make(map(operator.sub, now, then)) for then, now in itertools.pairwise(marks)]
    assert requests[0].report is not None
    first = requests[0].report.result(question, "length")
    before, after = crossed
    moved = (weights.nbytes or None) if before is None or after is None else after - before + weights.nbytes
    bus_bytes = None if moved is None else moved / (marks[-1].tokens - marks[0].tokens)
    hit_rate = 1 - weights.expert_misses / weights.expert_reads if weights.expert_reads else None
    return TimedRun(rounds, first.first_token_s or 0.0, first.new_tokens, bus_bytes, hit_rate)
