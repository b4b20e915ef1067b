"""Chat messages of a chosen length, for the benchmarks of the server."""

from pydoc_data.topics import topics

from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.session.session import Session

Messages = list[dict[str, str]]
_QUESTION = "\n\nExplain at length, with examples, what this means."


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


class Prose:
    """Python's own documentation, cut by the model's tokenizer."""

    def __init__(self, model: str) -> None:
        self.template = Session().config(Settings(model=model), Job()).template
        self._ids = self.template.encode("\n".join(topics.values()))[0]

    def cut(self, start: int, tokens: int) -> str:
        return self.template.decode([self._ids[at % len(self._ids)] for at in range(start, start + tokens)])

    def message(self, start: int, tokens: int) -> dict[str, str]:
        return user(self.cut(start, tokens - len(self.template.encode(_QUESTION)[0])) + _QUESTION)
