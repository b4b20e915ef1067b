"""Pin a release's store: long caches, served prompts, branched conversations and a recording.

Run it as `make.py` is run, and never again to get a test to pass:

    PYTHONPATH=FOLDER:. python -P -m tests.release.make_store NAME

That writes tests/release/NAME/: an archive for each case, and `store.json` with what the release answers from them.
"""

import hashlib
import json
import math
import os
import re
import shutil
import sys
import time
from pathlib import Path

import torch
import transformers as hf

from tests.release import store_user as su
from tests.release.make import ONE_HEAD, PROMPTS, SMALL, event_names, pack
from tests.release.store_user import ENTER, FOLDER
from tests.release.user import User
from tests.tiny import BASE, GEMMA3, QWEN35, byte_tokenizer, prose
from tests.tiny_gguf import Type, write_model

HUB = FOLDER / "hub"
TINY = SMALL | ONE_HEAD | {"head_dim": 32}
LINEAR, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"
MODELS = {
    "tiny/plain": hf.LlamaConfig(**BASE | TINY),
    "tiny/two-heads": hf.LlamaConfig(**BASE | SMALL, head_dim=32),
    "tiny/hybrid": hf.Qwen3_5TextConfig(
        **QWEN35 | TINY | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "linear_num_value_heads": 2}
    ),
    "tiny/deeper-hybrid": hf.Qwen3_5TextConfig(**QWEN35 | TINY | {"linear_num_value_heads": 2}),
}
IN_A_FOLDER = hf.Gemma3TextConfig(**GEMMA3 | TINY | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]})
IN_A_GGUF = hf.LlamaConfig(**BASE | TINY | {"num_hidden_layers": 1, "vocab_size": BASE["vocab_size"]})
CACHES = {
    "plain": "-m tiny/plain --dtype float32",
    "hybrid": "-m tiny/hybrid --dtype float32",
    "sliding": "-m ./model --dtype float32",
    "bfloat16": "-m tiny/two-heads",
    "gguf": "-m model.gguf --dtype float32",
    "appended": "-m tiny/hybrid --dtype float32",
}
# Only from the second attention layer on do a turn's K and V depend on its retriever.
CHATS = {"plain": CACHES["plain"], "hybrid": "-m tiny/deeper-hybrid --dtype float32"}
# The tests do not have this retriever, so a turn that they computed again would leave other K and V.
OWN_RETRIEVER = """import kvtui
import torch


@kvtui.retriever("first")
def first(layer):
    return lambda queries: torch.arange(layer.n).expand(*queries.shape[:2], -1).contiguous()


if __name__ == "__main__":
    kvtui.main()
"""


def tiny_model(config):
    torch.manual_seed(0)
    model, tokenizer = hf.AutoModelForCausalLM.from_config(config), byte_tokenizer(config.vocab_size)
    visible = torch.tensor([bool(re.fullmatch("[!-~]", tokenizer.decode([i]))) for i in range(config.vocab_size)])
    model.lm_head.weight.data *= 2 * visible[:, None]  # so that an answer's text tells its tokens
    for name, weight in model.named_parameters():
        if re.search(r"self_attn\.[qkv]_proj", name):
            # Three columns in four of Q, K and V are zero, so that the archives are small. The rest make up for them.
            weight.data *= (torch.arange(len(weight)) % 4 == 0)[:, None] * 1.5
        elif name.endswith("A_log"):
            weight.data.fill_(-5.0)  # or the recurrent state forgets within a few tokens, and its loss would not show
    return model.bfloat16(), tokenizer


def save_model(config, folder):
    for part in tiny_model(config):
        part.save_pretrained(folder)


def fill_hub():
    for name, config in MODELS.items():
        repository, commit = HUB / f"models--{name.replace('/', '--')}", hashlib.sha1(name.encode()).hexdigest()
        save_model(config, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)


def begin(user, name, characters=0):
    print(name, flush=True)
    user.folder = FOLDER / name
    user.folder.mkdir()
    if characters:
        (user.folder / "notes.txt").write_text(prose(characters))


def keep(user, pin):
    """Pack the folder. What is pinned is then asked of a copy, as the tests ask it."""
    pack(user.folder, archive := pin / f"{user.folder.name}.tar.xz")
    su.restore(user, archive)
    return archive


def is_sure(turn, margin=0.1):
    pairs = (token["alternatives"][:2] for token in turn["tokens"])
    return all(first["probability"] >= second["probability"] * math.exp(margin) for first, second in pairs)


def kl_bound(with_tail, without):
    """Halfway between the two on a log scale: other rounding passes, and a tail that is lost or misread does not."""
    print(f"  KL {with_tail:.3g} with the tail, {without:.3g} without", flush=True)
    assert without > 6 * with_tail > 0
    return {"released": with_tail, "without_the_tail": without, "bound": math.sqrt(with_tail * without)}


def pin_cache(user, pin, name):
    begin(user, f"cache-{name}", 4250)
    if name == "sliding":
        save_model(IN_A_FOLDER, user.folder / "model")
    if name == "gguf":
        write_model(user.folder / "model.gguf", tiny_model(IN_A_GGUF)[0].float(), Type.F16)
    for path in user.folder.rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))  # a revision hashes the time, and tar keeps whole seconds
    flags = f"{CACHES[name]} -d notes.txt"
    [first] = user.run(f"kvtui {flags} -r native+tailq -g 2 --json", "Why?").json_lines()
    assert first["prefilled_tokens"] > 4096
    if name == "appended":
        with (user.folder / "notes.txt").open("a") as notes:
            notes.write(prose(100, seed=2))
        [second] = user.run(f"kvtui {flags} -r native+tailq -g 2 --json", "Why?").json_lines()
        assert second["prefilled_tokens"] == second["context_tokens"] - first["context_tokens"] == 100
    keep(user, pin)
    tokens, margin = (2, 1.0) if name == "bfloat16" else (6, 0.1)
    command = f"kvtui {flags} -r full -g {tokens}"
    lines, turns = su.recorded(user, command, "\n".join(PROMPTS if name == "bfloat16" else PROMPTS[:16]))
    answers = dict([(turn["prompt"], su.answer_of(turn)) for turn in turns if is_sure(turn, margin)][:3])
    assert len(answers) >= 2 and lines[0]["prefilled_tokens"] == 0
    return {
        "flags": flags,
        "command": command,
        "tokens": lines[0]["context_tokens"],
        "fingerprints": sorted(line["fingerprint"] for line in user.run("kvtui caches --json").json_lines()),
        "answers": answers,
        "kl": kl_bound(*(su.kl_from_full(user, flags, each) for each in ("native+tailq", "native"))),
    }


def pin_served(user, pin, name):
    """A chat of two turns, whose context grows between them. It then goes on, and its last question is edited."""
    begin(user, f"served-{name}")
    flags, messages = f"{CHATS[name]} -n 16", []
    for text in (prose(1100), prose(300, seed=3)):
        messages.append({"role": "user", "content": text})
        [reply] = user.call(su.serve, flags, [su.request(messages, "native+tailq")])
        messages.append({"role": "assistant", "content": su.served_answer(reply)["text"]})
    archive = keep(user, pin)

    def is_clear(reply):
        tops = (step["top_logprobs"] for step in su.steps_of(reply))
        return all(top[0]["logprob"] - top[1]["logprob"] >= 0.1 for top in tops)

    chats = []
    for earlier in (messages, messages[:2]):
        tried = [[*earlier, {"role": "user", "content": prompt}] for prompt in PROMPTS[:12]]
        replies = user.call(su.serve, flags, [su.request(chat, "full") for chat in tried])
        chats.append(next(chat for chat, reply in zip(tried, replies, strict=True) if is_clear(reply)))
    su.restore(user, archive)
    retrievers = ("full", "native+tailq", "native")
    replies = user.call(su.serve, flags, [su.request(chat, each) for each in retrievers for chat in chats])
    full, with_tail, without = replies[:2], replies[2:4], replies[4:]
    assert su.cached_tokens(full[0]) > 1400 > su.cached_tokens(full[1]) > 1100
    return {
        "flags": flags,
        "chats": chats,
        "cached_tokens": list(map(su.cached_tokens, full)),
        "answers": list(map(su.served_answer, full)),
        "kl": kl_bound(su.served_kl(full, with_tail), su.served_kl(full, without)),
    }


def branch_in_the_app(user, line, questions):
    """The third question takes the place of the second."""
    recording = user.folder / "run.kvrec"
    steps = [(question, "Answered") for question in questions]
    with user.terminal(f"{line} -n 16 -g 6 --record run.kvrec") as app:
        app.until(lambda: "Status" in event_names(recording))
        for keys, event in [*steps[:2], ("/undo", "Branch"), *steps[2:]]:
            time.sleep(1)
            seen = len(event_names(recording))
            app.press(keys + ENTER)
            app.until(lambda: event in event_names(recording)[seen:])  # noqa: B023


def telling_question(user):
    """One whose answer is sure, and is another once the saved K, V and states are gone."""
    states = user.folder / "home/conversations/states"
    for question in PROMPTS[:20]:
        prefilled, turns = su.go_on(user, question)
        assert prefilled == 0
        if is_sure(turns[-1]):
            aside = states.rename(states.with_name("aside"))
            computed_again = su.go_on(user, question)[1][-1]["answer"]
            aside.rename(states)
            if computed_again != turns[-1]["answer"]:
                earlier = [[turn["prompt"], turn["answer"]] for turn in turns[:-1]]
                return {"earlier": earlier, "question": question, "answer": su.answer_of(turns[-1])}
    raise AssertionError("No question tells saved turns from those computed again. Add prompts.")


def pin_conversation(user, pin, name):
    begin(user, f"conversation-{name}", 200)
    flags, questions = f"{CHATS[name]} -d notes.txt", ["What comes first?", "And then?", "What is last?", "Why so?"]
    user.run(f"kvtui {flags} -r full").output()
    (user.folder / "first.py").write_text(OWN_RETRIEVER)
    branch_in_the_app(user, f"first.py {flags} -r first", questions)
    for path in ("first.py", "run.kvrec"):
        (user.folder / path).unlink()
    keep(user, pin)
    in_view = telling_question(user)
    su.flip_branch(user, questions[1])
    return {"in_view": in_view, "other": telling_question(user)}


def pin_recording(user, pin):
    begin(user, "recording", 200)
    flags = f"{CHATS['plain']} -d notes.txt"
    user.run(f"kvtui ask Who? {flags} -r native+tailq -n 16 -g 6").output()  # the app restores this turn
    branch_in_the_app(user, "-m kvtui -r native+tailq --record-indices", ["Où est [b]la clé[/b]?", "And?", "Or?"])
    assert (user.folder / "run.kvrec").read_bytes()[18:20] == b"\2\0"
    (user.folder / "exports").mkdir()
    for kind in ("json", "csv", "npz"):
        user.run(f"kvtui export run.kvrec -o exports/run.{kind}").output()
    analysis = user.run(f"kvtui analyze run.kvrec --json -o {FOLDER / 'analysis'}").output()
    (user.folder / "exports" / "analysis.jsonl").write_text(analysis)
    shutil.rmtree(user.folder / "home")
    keep(user, pin)
    return sorted(set(event_names(user.folder / "run.kvrec")))


def main(name):
    pin = Path(__file__).resolve().parent / name
    pin.mkdir()
    with su.own_folder():
        user = User(HUB)
        try:
            fill_hub()
            pack(HUB, pin / "hub.tar.xz")
            expected = {
                "caches": {each: pin_cache(user, pin, each) for each in CACHES},
                "served": {each: pin_served(user, pin, each) for each in CHATS},
                "conversations": {each: pin_conversation(user, pin, each) for each in CHATS},
                "recorded_events": pin_recording(user, pin),
            }
            (pin / "store.json").write_text(json.dumps(expected, indent=1) + "\n")
        finally:
            user.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
