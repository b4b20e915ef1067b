"""`kvtui logs`: list, search or print the saved conversations. It loads no model."""

from contextlib import closing
from datetime import datetime
from typing import Any

from kvtui.chat.history import MAX_LISTED, ConversationStore, Summary
from kvtui.chat.tree import Turn
from kvtui.cli.answers import source_lines
from kvtui.cli.console import Reporter, describe_text, print_json
from kvtui.cli.options import Switch
from kvtui.errors import UsageError
from kvtui.messages.citations import source_fields
from kvtui.session.environment import conversations_path
from kvtui.units import counted, printable

_SHORT_ID = 8
_TITLE = 60


def logs(*words: str, conversation: str | None = None, json: Switch = False, debug: Switch = False) -> None:
    """List the saved conversations, the newest first, or print one.

    Parameters
    ----------
    words
        List only those that hold all of these words.
    conversation
        Print the conversation with this id. Its first characters are enough.
    json
        One JSON object for each conversation that is listed, or for each turn of the one that is printed.
    debug
        Show a traceback on failure.
    """
    if words and conversation is not None:
        raise UsageError("Words search all conversations, and --conversation prints one. Give one of the two.")
    reporter = Reporter()
    with closing(ConversationStore(conversations_path(), warn=reporter.warn, read_only=True)) as store:
        if conversation is not None:
            tree = store.load(store.find(conversation).id)
            for turn in tree.path(tree.head):
                if json:
                    print_json({"conversation": tree.id} | _turn_fields(turn))
                else:
                    _print_turn(turn)
            return
        found = store.search(" ".join(words))
    for each in found:
        if json:
            print_json(_summary_fields(each))
        else:
            _print_summary(each, with_excerpt=bool(words))
    if not found:
        reporter.say("No saved conversation holds all of those words." if words else "No conversation is saved.")
    elif len(found) == MAX_LISTED:
        reporter.say(f"These are the newest {MAX_LISTED:,}. Give words to find older ones.")


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds).astimezone()


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _summary_fields(summary: Summary) -> dict[str, Any]:
    return {
        "conversation": summary.id,
        "title": summary.title,
        "model": summary.place.origin.model,
        "dataset": summary.place.origin.dataset,
        "turns": summary.turns,
        "updated": _time(summary.updated).isoformat(timespec="seconds"),
        "excerpt": summary.excerpt,
    }


def _print_summary(summary: Summary, with_excerpt: bool) -> None:
    start = f"{_one_line(summary.id[:_SHORT_ID])}  {_time(summary.updated):%Y-%m-%d %H:%M}"
    text = _one_line(describe_text(summary.place.origin.dataset))
    print(f"{start}  {counted(summary.turns, 'turn'):>9}  {_one_line(summary.title)[:_TITLE]}  ({text})")
    if with_excerpt and summary.excerpt:
        print(f"{'':{_SHORT_ID}}  {_one_line(summary.excerpt)}")


def _turn_fields(turn: Turn) -> dict[str, Any]:
    return {
        "prompt": turn.answered.prompt,
        "answer": turn.answered.answer.strip(),
        "note": turn.note,
        "finish": turn.answered.finish,
        "model": turn.place.origin.model,
        "dataset": turn.place.origin.dataset,
        "sources": source_fields(turn.answered.sources),
    }


def _print_turn(turn: Turn) -> None:
    answered = turn.answered
    if turn.note:
        print(f"({_one_line(turn.note)})")
    print(*(f"> {line}" for line in printable(answered.prompt).split("\n")), sep="\n")
    print("", printable(answered.answer.strip()), "", sep="\n")
    if answered.sources:
        print("Sources:", *source_lines(answered.sources, None), "", sep="\n")
