"""The facts that `niah` plants, and the question that asks for each."""

import random
import re
from dataclasses import dataclass

DEPTHS = (0.5, 0.1, 0.9, 0.3, 0.7)  # in the order asked, so that the first few are far apart

# (sentence, question). No two share a noun, so each question can only mean one line.
SINGLES = (
    ("The code of the vault is {}.", "What is the code of the vault?"),
    ("The password of the lighthouse is {}.", "What is the password of the lighthouse?"),
    ("The height of Mount Pellam is {} metres.", "What is the height of Mount Pellam?"),
    ("The price of the golden violin is {} dollars.", "What is the price of the golden violin?"),
    ("The population of Marlow Island is {}.", "What is the population of Marlow Island?"),
)
PEOPLE = ("Alice", "Bruno", "Clara", "Diego", "Elena", "Farid", "Grace", "Henry", "Irene", "Jamal")
TEAMS = ("Tigers", "Falcons", "Dolphins", "Wolves", "Pandas")


@dataclass(frozen=True)
class Needle:
    kind: str
    depth: float
    question: str
    answers: tuple[str, ...]
    sentences: tuple[str, ...]  # one for each answer
    distractors: tuple[str, ...] = ()  # shaped like the sentences, and never asked about


def make_needles(prose: str, seed: int) -> list[Needle]:
    """Three kinds at each depth, the easiest kind first. No value occurs twice, or anywhere in the prose."""
    rng = random.Random(seed)
    taken = set(re.findall(r"(?=(\d{4}))", prose))
    values = [value for value in map(str, range(2100, 10_000)) if value not in taken]  # none looks like a year
    rng.shuffle(values)
    people = rng.sample(PEOPLE, len(PEOPLE))

    needles = []
    for depth, (sentence, question) in zip(DEPTHS, SINGLES, strict=True):
        value = values.pop()
        needles.append(Needle("single", depth, question, (value,), (sentence.format(value),)))
    for depth in DEPTHS:
        person, value = people.pop(), values.pop()
        sentence = f"The locker number of {person} is {value}."
        distractor = f"The locker number of {people.pop()} is {values.pop()}."
        question = f"What is the locker number of {person}?"
        needles.append(Needle("multi-key", depth, question, (value,), (sentence,), (distractor,)))
    for depth, team in zip(DEPTHS, TEAMS, strict=True):
        answers = tuple(values.pop() for _ in range(rng.choice((2, 3))))
        sentences = tuple(f"One of the lucky numbers of the {team} is {value}." for value in answers)
        question = f"What are all the lucky numbers of the {team}?"
        needles.append(Needle("multi-value", depth, question, answers, sentences))
    return needles
