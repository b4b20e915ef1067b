"""What a user waits for on CUDA. Each command prints figures of docs/performance.md.

prefill MODEL LENGTH   the prefill with its sketch and saving, beside stock transformers' prefill alone
switch MODEL LENGTH    a question's first token, and changing to a retriever that has been used before
"""

import itertools
import sys
import tempfile
import time
from collections import Counter

import torch
from msgspec.structs import replace

from kvtui.engine.session import Session
from kvtui.job import Job
from kvtui.messages import Event, Progress, Settings
from kvtui.model.weights import load_weights
from kvtui.units import parse_tokens

_QUESTION_TOKENS = 32


def prefill(model: str, length: str) -> None:
    session, heard = Session(), list[tuple[float, str]]()

    def hear(event: Event) -> None:
        if isinstance(event, Progress):
            heard.append((time.perf_counter(), event.stage))

    for tokens in (12 * 1024, parse_tokens(length)):  # the first one compiles the kernels
        with tempfile.TemporaryDirectory() as folder:
            heard.clear()
            session.open(Settings(model=model, context=tokens, retriever="native", cache_dir=folder), Job(hear))
            plan = session.cache.plan
    stages = Counter[str]()
    for (then, stage), (now, _) in itertools.pairwise(heard):
        stages[stage] += now - then
    ours = stages["prefill"] + stages["sketch"]
    print(f"{plan.length:,} tokens: prefill and saving {stages['prefill']:.1f} s, sketch {stages['sketch']:.1f} s")
    session.close()
    stock = load_weights(plan.card, plan.device, plan.dtype, Job(), stock=True)
    for ids in (plan.text.ids[:4096], plan.text.ids):
        started = time.perf_counter()
        stock(torch.from_numpy(ids).to(plan.device, torch.int64)[None], logits_to_keep=1).logits.cpu()
    theirs = time.perf_counter() - started
    print(f"stock transformers, in one pass: {theirs:.1f} s; kvtui is {theirs / ours:.2f} times as fast")


def switch(model: str, length: str) -> None:
    session, job, waits = Session(), Job(), []
    settings = Settings(model=model, context=parse_tokens(length), synthetic=True, max_new_tokens=4)
    session.open(settings, job)
    chat, question = session.cache.chat, "Why?"
    while len(chat.encode(question)[0]) < _QUESTION_TOKENS:
        question += " a"
    firsts = [session.ask(question, job).first_token_s for _ in range(5)]
    print(f"First token of {_QUESTION_TOKENS}:", ", ".join(f"{each:.3f}" for each in firsts), "s")
    specs = ["full", "native", "topk", "window", "native+tailm"]
    for spec in specs * 3:
        started = time.perf_counter()
        session.configure(replace(settings, retriever=spec), job)
        waits.append(time.perf_counter() - started)
        session.ask("Why?", job)
    print(f"Slowest change of retriever: {max(waits[len(specs) :]) * 1e3:.1f} ms")


if __name__ == "__main__":
    with torch.inference_mode():
        {each.__name__: each for each in (prefill, switch)}[sys.argv[1]](*sys.argv[2:])
