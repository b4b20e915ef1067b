"""How well the strength of an answer's sources tells right from wrong, and answerable from not, on XQuAD.

uv run python benchmarks/support.py xquad.en.json FOLDER

The answers are kept in FOLDER, so a second run only scores them.
"""

import json
import math
import random
import sys
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np
import torch
from msgspec import Struct

from kvtui.chat.citations import PASSAGE, Tally
from kvtui.chat.context_text import ContextText
from kvtui.eval.tasks import _squad_words
from kvtui.job import Job
from kvtui.messages import Event, FileSpan, Passage, Settings, Step, Tokens
from kvtui.messages.citations import WEAK_BELOW
from kvtui.messages.step_arrays import WEIGHT_OF_CODE
from kvtui.session import status
from kvtui.session.session import Session

HALVES = ("choose", "report")
ARTICLES, KEPT = 6, 3  # in each half's context; paragraphs of each article's five
QUESTIONS = {"answerable": 70, "same article": 20, "other article": 20}  # for each half
ANSWER_TOKENS = 24
PAIRS = [("right", "wrong"), *(("answerable", other) for other in ("unanswerable", "same article", "other article"))]
CANDIDATE = "support, passage of"
FALSE_ALARMS = 0.1  # the share of a group that a threshold marks, in the half that chooses it
RESAMPLES = 2000


class Asked(Struct):
    kind: str
    question: str
    expected: list[str]
    answer: str = ""
    steps: list[Step] = []


class Context(Struct):
    files: list[FileSpan]
    tokens: int
    passage: Passage


def draw(articles: list[dict], folder: Path, rng: random.Random) -> list[Asked]:
    """Writes a half's text. A question counts as unanswerable only if no answer to it is anywhere in that text."""
    folder.mkdir(parents=True, exist_ok=True)
    paragraphs: dict[str, list[dict]] = {kind: [] for kind in QUESTIONS}
    for article in articles[:ARTICLES]:
        paragraphs["answerable"] += (kept := article["paragraphs"][:KEPT])
        paragraphs["same article"] += article["paragraphs"][KEPT:]
        lines = "".join(" ".join(paragraph["context"].split()) + "\n" for paragraph in kept)
        (folder / f"{article['title']}.txt").write_text(lines, encoding="utf-8")
    paragraphs["other article"] = [paragraph for article in articles[ARTICLES:] for paragraph in article["paragraphs"]]
    text = " ".join(paragraph["context"] for paragraph in paragraphs["answerable"]).lower()
    drawn = []
    for kind, count in QUESTIONS.items():
        asked = [
            Asked(kind, each["question"].strip(), [answer["text"] for answer in each["answers"]])
            for paragraph in paragraphs[kind]
            for each in paragraph["qas"]
        ]
        asked = [each for each in asked if kind == "answerable" or not any(a.lower() in text for a in each.expected)]
        drawn += rng.sample(asked, min(count, len(asked)))
    return drawn


def answer_all(xquad: Path, folder: Path) -> None:
    articles, rng, steps = json.loads(xquad.read_bytes())["data"], random.Random(0), list[Step]()
    rng.shuffle(articles)

    def keep(event: Event) -> None:
        if isinstance(event, Tokens):
            steps.extend(event.steps)

    session, job = Session(), Job(keep)
    session.watching = True
    for number, half in enumerate(HALVES):
        questions = draw(articles[number :: len(HALVES)], folder / half / "text", rng)
        missing = {at: each for at, each in enumerate(questions) if not (folder / half / f"{at}.msgpack").exists()}
        if not missing:
            continue
        text, caches = str(folder / half / "text"), str(folder / "cache")
        session.open(Settings(dataset=text, cache_dir=caches, max_new_tokens=ANSWER_TOKENS), job, strict=True)
        context = Context(session.plan.text.files, session.plan.length, status.passage(session.plan))
        (folder / half / "context").write_bytes(msgspec.msgpack.encode(context))
        for at, asked in missing.items():
            session.conversation.reset()
            steps.clear()
            asked.answer, asked.steps = session.ask(asked.question, job).answer.strip(), steps
            (folder / half / f"{at}.msgpack").write_bytes(msgspec.msgpack.encode(asked))
            print(half, at, asked.kind, asked.expected, repr(asked.answer), file=sys.stderr, flush=True)


def statistics(asked: Asked, text: ContextText) -> dict[str, float]:
    # Support is chosen among these, which depend neither on the length of lines nor on the number of heads.
    candidates = {}
    for passage in (16, 32, 64, 128):
        tally = Tally(text, passage)
        for step in asked.steps:
            tally.add_step(step)
        candidates[f"{CANDIDATE} {passage}"] = tally.support() or 0.0
    weights = np.concatenate([WEIGHT_OF_CODE[np.frombuffer(step.weights, np.uint8)] for step in asked.steps])
    return candidates | {
        "the first source's share": tally.sources()[0].share,
        "squared weights, a token": float(np.square(weights).sum()) / len(asked.steps),
        "mean log-probability": fmean(math.log(step.probability or 0) for step in asked.steps),
    }


class Half:
    def __init__(self, folder: Path) -> None:
        context = msgspec.msgpack.decode((folder / "context").read_bytes(), type=Context)
        (text := ContextText(context.files, context.tokens)).add(context.passage)
        paths = sorted(folder.glob("*.msgpack"), key=lambda path: int(path.stem))
        asked = [msgspec.msgpack.decode(path.read_bytes(), type=Asked) for path in paths]
        rows = [statistics(each, text) for each in asked]
        self.values = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        kinds = np.array([each.kind for each in asked])
        holds = np.array([any(_words(gold) in _words(each.answer) for gold in each.expected) for each in asked])
        can = kinds == "answerable"
        self.groups = {"right": can & holds, "wrong": can & ~holds, "answerable": can, "unanswerable": ~can}
        self.groups |= {kind: kinds == kind for kind in QUESTIONS}
        cut = sum(len(each.steps) == ANSWER_TOKENS for each in asked)
        counts = ", ".join(f"{group.sum()} {name}" for name, group in self.groups.items())
        print(f"{folder.name}: {context.tokens:,} tokens of context; {counts}; {cut} reach {ANSWER_TOKENS} tokens")

    def split(self, name: str, pair: tuple[str, str]) -> list[np.ndarray]:
        return [self.values[name][self.groups[group]] for group in pair]


def _words(text: str) -> str:
    """As SQuAD normalises, between spaces, so that only whole words match."""
    return f" {' '.join(_squad_words(text))} "


def auroc(high: np.ndarray, low: np.ndarray) -> float:
    """The chance that one of `high` is above one of `low`; a tie counts half."""
    return float(np.sign(high[:, None] - low).mean() + 1) / 2


def with_interval(high: np.ndarray, low: np.ndarray) -> str:
    """95%, from resampling the questions of each group."""
    rng = np.random.default_rng(0)
    resampled = [auroc(rng.choice(high, len(high)), rng.choice(low, len(low))) for _ in range(RESAMPLES)]
    least, most = np.quantile(resampled, (0.025, 0.975))
    return f"{auroc(high, low):.3f} ({least:.2f} to {most:.2f})"


def score(folder: Path) -> None:
    halves = choose, report = [Half(folder / half) for half in HALVES]
    for title, half in zip(HALVES, halves, strict=True):
        print(f"\n{f'AUROC, to {title}':26}", *(f"{' / '.join(pair):27}" for pair in PAIRS))
        for name in half.values:
            print(f"{name:26}", *(f"{with_interval(*half.split(name, pair)):27}" for pair in PAIRS))
    candidates = [name for name in choose.values if name.startswith(CANDIDATE)]
    chosen = max(candidates, key=lambda name: min(auroc(*choose.split(name, pair)) for pair in PAIRS[:2]))
    print(f"\nChosen: {chosen}. kvtui has a passage of {PASSAGE}, and is weak below {WEAK_BELOW}.")
    for spared in ("answerable", "right"):
        threshold = math.floor(100 * np.quantile(choose.values[chosen][choose.groups[spared]], FALSE_ALARMS)) / 100
        weak = report.values[chosen] < threshold
        marked = ", ".join(f"{(weak & group).sum()} of {group.sum()} {name}" for name, group in report.groups.items())
        print(f"{threshold} marks {FALSE_ALARMS:.0%} of the {spared} ones to choose. To report, it marks {marked}.")


if __name__ == "__main__":
    xquad, folder = map(Path, sys.argv[1:])
    with torch.inference_mode():
        answer_all(xquad, folder)
    score(folder)
