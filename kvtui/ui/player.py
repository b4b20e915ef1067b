"""Plays a recording into a `Link`, in the engine's place."""

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise

from kvtui.messages import (
    Answered,
    AnswerStarted,
    Branch,
    Command,
    Done,
    Event,
    Examine,
    Examined,
    Listener,
    NewConversation,
    Passage,
    Ready,
    Status,
    Tokens,
)
from kvtui.recording.reader import Recording
from kvtui.ui.pacing import joined

LONGEST_WAIT_S = 1.0  # longer pauses in the recording are shortened to this
ANSWER_STAYS_S = 2.0
SPEEDS = (0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 64)
NOT_RECORDED = "A check against exact attention needs the model, and none was made at this token while it was recorded."


def _starts_conversation(event: Event) -> bool:
    return isinstance(event, Done) and isinstance(event.command, NewConversation) and event.outcome == "ok"


class Player:
    """`position` counts the events played. Seeking snaps to `stops`: the start, each token and each answer's end."""

    def __init__(self, recording: Recording) -> None:
        self.ready = recording.require_ready()
        timed = [pair for pair in recording.events if not isinstance(pair[1], Passage | Ready)]
        self.events = events = [event for _, event in timed]
        self.steps = [at for at, event in enumerate(events) if isinstance(event, Tokens) and event.steps]
        others = [(at, event) for at, event in enumerate(events) if not isinstance(event, Tokens)]
        self.answers = [at for at, event in others if isinstance(event, AnswerStarted)]
        self._conversations = [0, *(at for at, event in others if _starts_conversation(event))]
        # Turns are numbered anew from each of these.
        self._numberings = sorted([*self._conversations, *(at for at, event in others if isinstance(event, Branch))])
        self._statuses = [at for at, event in others if isinstance(event, Status)]
        # An answer's stop takes in what follows it, up to the next question or conversation.
        breaks = sorted([*self.answers, *self._numberings[1:], len(events)])
        ends = [breaks[bisect_right(breaks, at)] for at, event in others if isinstance(event, Answered)]
        start = self.answers[0] if self.answers else len(events)
        self.stops = sorted({start, *(at + 1 for at in self.steps), *ends, len(events)})
        waits = [0.0, *(min(late - early, LONGEST_WAIT_S) for (early, _), (late, _) in pairwise(timed))]
        waits[:start] = [0.0] * start
        for at in ends:
            waits[at : at + 1] = [ANSWER_STAYS_S] * (at < len(events))
        self.times = list(accumulate(waits))
        self.position, self.clock, self.speed, self.playing = 0, 0.0, 1.0, False
        self._listener: Listener = lambda event: None

    def start(self, listener: Listener) -> None:
        self._listener = listener

    def stop(self) -> None:
        """A replay has no running command to stop."""

    def send(self, command: Command) -> None:
        if isinstance(command, Examine):
            later = bisect_left(self._numberings, max(self.position, 1))
            stop = self._numberings[later] if later < len(self._numberings) else None
            for event in self.events[self._numberings[later - 1] : stop]:
                if isinstance(event, Examined) and (event.turn, event.step) == (command.turn, command.step):
                    self._listener(event)
                    self._listener(Done(command))
                    return
        self._listener(Done(command, "failed", NOT_RECORDED))

    @property
    def step(self) -> int:
        """The number of steps played."""
        return bisect_left(self.steps, self.position)

    @property
    def ended(self) -> bool:
        return self.position >= len(self.events)

    @property
    def seconds(self) -> float:
        return self.times[-1] if self.times else 0.0

    def first_step(self, position: int) -> int:
        """The index of the first step of the conversation that holds `position`."""
        return bisect_left(self.steps, self._conversation(position))

    def _conversation(self, position: int) -> int:
        return self._conversations[bisect_left(self._conversations, max(position, 1)) - 1]

    def must_rewind(self, position: int) -> bool:
        return not 0 < self.position <= position or self._conversation(position) > self.position

    def move_to(self, position: int) -> list[Event]:
        """The events to play to reach `position`; after a rewind, those from the start of its conversation."""
        first, before = self.position, []
        if self.must_rewind(position):
            first = self._conversation(position)
            before = [self.events[at] for at in self._statuses[: bisect_left(self._statuses, first)][-1:]]
        self.position = position
        return joined([*before, *self.events[first:position]])

    def after(self, seconds: float) -> int:
        """Advance the clock, and return the position that it has reached."""
        self.clock = min(self.clock + seconds * self.speed, self.seconds)
        return max(bisect_right(self.times, self.clock), self.position)

    def stop_from_here(self, by: int) -> int:
        at = bisect_right(self.stops, self.position) - 1 if by > 0 else bisect_left(self.stops, self.position)
        return self.stops[min(max(at + by, 0), len(self.stops) - 1)]

    def stop_at(self, share: float) -> int:
        return self.stops[round(min(max(share, 0), 1) * (len(self.stops) - 1))]

    def share(self, position: int) -> float:
        return max(bisect_right(self.stops, position) - 1, 0) / max(len(self.stops) - 1, 1)

    def answer_from_here(self, by: int) -> int:
        """The nearest first token of an answer: ahead if `by` > 0, else behind."""
        firsts = [self.stops[min(bisect_right(self.stops, at), len(self.stops) - 1)] for at in self.answers]
        if by > 0:
            return next((at for at in firsts if at > self.position), self.stops[-1])
        return next((at for at in reversed(firsts) if at < self.position), self.stops[0])

    def change_speed(self, by: int) -> None:
        self.speed = SPEEDS[min(max(SPEEDS.index(self.speed) + by, 0), len(SPEEDS) - 1)]
