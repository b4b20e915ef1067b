"""Conversations that no model had."""

from kvtui.chat.tree import ChatTree, Place, Turn, new_id
from kvtui.kv.manifest import Origin
from kvtui.messages import DEFAULT_MODEL, Answered, Citation

PLACE = Place("/caches/notes.md/model/0123456789abcdef", Origin(DEFAULT_MODEL, "/texts/notes.md", *[None] * 4))
CITED = Citation("notes.md", 12, 0.75, "The key is under the mat.")


def say(store, prompt, answer="Yes.", tree=None):
    tree = tree or ChatTree(PLACE)
    answered = Answered(prompt, answer, ["full"], 2, 0.5, 20.0, 1.0, "end", sources=[CITED])
    tree.put(turn := Turn(new_id(), tree.head, tree.place, answered))
    store.save(tree, turn)
    return tree
