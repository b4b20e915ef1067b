"""Compare GGUF files of a real model with llama.cpp and transformers: token ids, logits and needles.

The files come from llama.cpp's converter. This works for Llama and granite models without experts.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import httpx
import torch

from benchmarks.common import (
    ROOT,
    Length,
    Original,
    Several,
)
from benchmarks.peers import dequantised, llama_server
from benchmarks.sessions import (
    logits_of,
)
from kvtui.eval.tasks import ask, task_rows
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Settings
from kvtui.session.session import Session

SCRIPTS = (
    "Съешь ещё этих мягких французских булок. Ξεσκεπάζω την ψυχοφθόρα βδελυγμία.\r\n"
    "天地玄黄，宇宙洪荒。いろはにほへと、カタカナ。다람쥐 헌 쳇바퀴에 타고파.\n"
    "نص حكيم له سر قاطع ١٢٣٤٥. דג סקרן שט בים. ऋषियों को सताने वाले ९८७६. เป็นมนุษย์สุดประเสริฐ\n"
    "Tiếng Việt, cafe\u0301, ½ ² Ⅷ, 👩‍👩‍👧 🇳🇴\u00a0\u2003 I'LL won't 1234567.89\t\t \n\n\n  "
)
NEW_TOKENS = 16
Check = Literal["ids", "logits", "needles"]


def same_ids(binaries: Path, file: str, template: Any) -> str:
    texts = {
        "prose": "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))),
        "code": "".join(path.read_text() for path in sorted(ROOT.glob("kvtui/corpus/*.py"))),
        "other scripts": SCRIPTS,
    }
    options = ["--stdin", "--ids", "--no-bos", "--no-escape", "--no-parse-special", "--log-disable"]
    found = []
    for name, text in texts.items():
        text = re.sub(r"</?\w+>", "", text)  # llama.cpp reads `<think>` in a text as the token; kvtui keeps it text
        done = subprocess.run(
            [binaries / "llama-tokenize", "-m", file, *options], input=text.encode(), capture_output=True
        )
        ids = json.loads(done.stdout)
        found.append(f"{name} {'equal' if ids == template.encode(text)[0] else 'DIFFERENT'} ({len(ids):,})")
    return ", ".join(found)


def same_logits(original: str, session: Session, settings: Settings) -> str:
    session.open(settings, Job())
    cache = session.cache
    turn = cache.template.turn((ROOT / "README.md").read_text()[:400], first=True, thinking=False)
    found = logits_of(session, turn)
    ids = torch.tensor([cache.text.ids.tolist() + turn])
    expected = dequantised(original, settings.model)(ids, use_cache=False, logits_to_keep=len(found)).logits[0]
    log_p, log_q = expected.log_softmax(-1), found.log_softmax(-1)
    divergence = (log_p.exp() * (log_p - log_q)).sum(-1).mean()
    return (
        f"off by {(found - expected).norm() / expected.norm():.1e}, mean KL {divergence:.1e}, "
        f"same top token in {(found.argmax(-1) == expected.argmax(-1)).sum()} of {len(found)}"
    )


def llama_answers(binaries: Path, file: str, prompts: list[list[int]]) -> list[str]:
    with (
        llama_server(binaries / "llama-server", file, len(prompts[0]) + 256) as (url, _),
        httpx.Client(base_url=url, timeout=None, trust_env=False) as client,
    ):
        greedy = {"n_predict": NEW_TOKENS, "temperature": 0, "cache_prompt": True}
        return [client.post("/completion", json={"prompt": ids, **greedy}).json()["content"] for ids in prompts]


def same_needles(binaries: Path, session: Session, count: int) -> str:
    cache = session.cache
    questions = [row for row in task_rows(cache.text, "needles", None) if row.kind != "multi-value"][:count]
    ours = [each.score == 1 for each in ask(cache, session.settings, questions, Job()).graded]
    prompts = [cache.text.ids.tolist() + cache.template.turn(row.question, True, False) for row in questions]
    answers = llama_answers(binaries, session.settings.model, prompts)
    theirs = [row.score(answer) == 1 for answer, row in zip(answers, questions, strict=True)]
    missed = sum(other and not own for own, other in zip(ours, theirs, strict=True))
    return (
        f"of {len(questions)} in {cache.context.length:,} tokens, llama.cpp finds {sum(theirs)} and "
        f"{session.settings.retriever} {sum(ours)}; it misses {missed} of llama.cpp's"
    )


@torch.inference_mode()
def main(
    binaries: Path,
    /,
    *files: str,
    original: Original = DEFAULT_MODEL,
    context: Length = 2048,
    needles: int = 10,
    checks: Annotated[tuple[Check, ...], Several] = get_args(Check),
) -> None:
    """
    Parameters
    ----------
    binaries
        The folder with llama-tokenize and llama-server.
    """
    for file in files:
        with tempfile.TemporaryDirectory() as caches:
            common: dict[str, Any] = {"model": file, "dataset": "niah", "cache_dir": caches, "device": "cpu"}
            session = Session()
            print(Path(file).name, flush=True)
            if "ids" in checks:
                template = session.config(Settings(**common), Job()).template
                print("  ids:", same_ids(binaries, file, template), flush=True)
            if "logits" in checks:
                exact = Settings(**common | {"dataset": str(ROOT / "LICENSE")}, dtype="float32", retriever="full")
                print("  logits:", same_logits(original, session, exact), flush=True)
            if "needles" in checks:
                session.open(Settings(**common, context=context, max_new_tokens=NEW_TOKENS), Job())
                print("  needles:", same_needles(binaries, session, needles), flush=True)
