"""GGUF files of a real model, against llama.cpp and transformers: token ids, logits and needles.

    python -m benchmarks.gguf_proof LLAMA_CPP_BIN ibm-granite/granite-4.0-350m Q8_0.gguf Q4_K_M.gguf

The files are the model's, from llama.cpp's converter. For Llama and granite models without experts.
"""

import argparse
import json
import re
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import gguf
import httpx
import torch
from transformers import AutoModelForCausalLM

from kvtui.eval.tasks import needle_score, run_task
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.session.session import Session

ROOT = Path(__file__).parents[1]
SCRIPTS = (
    "Съешь ещё этих мягких французских булок. Ξεσκεπάζω την ψυχοφθόρα βδελυγμία.\r\n"
    "天地玄黄，宇宙洪荒。いろはにほへと、カタカナ。다람쥐 헌 쳇바퀴에 타고파.\n"
    "نص حكيم له سر قاطع ١٢٣٤٥. דג סקרן שט בים. ऋषियों को सताने वाले ९८७६. เป็นมนุษย์สุดประเสริฐ\n"
    "Tiếng Việt, cafe\u0301, ½ ² Ⅷ, 👩‍👩‍👧 🇳🇴\u00a0\u2003 I'LL won't 1234567.89\t\t \n\n\n  "
)
NEW_TOKENS = 16
CHECKS = ("ids", "logits", "needles")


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


def dequantised(original: str, file: str) -> Any:
    """transformers' model with the file's values, read by `gguf` alone."""
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    config, tensors = model.config, {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
        halves = [name.replace("shared_mlp.input_linear", f"mlp.{role}_proj") for role in ("gate", "up")]
        stored = (tensors[str(names.get_name(each, [".weight"]))] for each in dict.fromkeys(halves))
        values = torch.cat([torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in stored])
        if re.search("[qk]_proj", name):
            pairs = config.hidden_size // config.num_attention_heads // 2
            values = values.unflatten(0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)
        weight.data = values
    return model


def same_logits(original: str, session: Session, settings: Settings) -> str:
    session.open(settings, job := Job())
    cache = session.cache
    turn = cache.template.turn((ROOT / "README.md").read_text()[:400], first=True, thinking=False)
    found = torch.cat(list(cache.runner.score(cache.new_sequence(), turn, cache.pool.get(settings, job), job)))
    ids = torch.tensor([cache.text.ids.tolist() + turn])
    expected = dequantised(original, settings.model)(ids, use_cache=False, logits_to_keep=len(found)).logits[0]
    log_p, log_q = expected.log_softmax(-1), found.log_softmax(-1)
    divergence = (log_p.exp() * (log_p - log_q)).sum(-1).mean()
    return (
        f"off by {(found - expected).norm() / expected.norm():.1e}, mean KL {divergence:.1e}, "
        f"same top token in {(found.argmax(-1) == expected.argmax(-1)).sum()} of {len(found)}"
    )


def llama_answers(binaries: Path, file: str, prompts: list[list[int]]) -> list[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-c",
        len(prompts[0]) + 256,
        "-np",
        1,
        "-t",
        torch.get_num_threads(),
    ]
    command = [str(each) for each in (binaries / "llama-server", "-m", file, "-fa", "off", *options)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.5)
            greedy = {"n_predict": NEW_TOKENS, "temperature": 0, "cache_prompt": True}
            return [client.post("/completion", json={"prompt": ids, **greedy}).json()["content"] for ids in prompts]
        finally:
            server.terminate()


def same_needles(binaries: Path, session: Session, count: int) -> str:
    cache = session.cache
    questions = [question for question in cache.text.questions if question.kind != "multi-value"][:count]
    ours = [each.score == 1 for each in run_task(cache, session.settings, "niah", questions, Job()).answers]
    prompts = [cache.text.ids.tolist() + cache.template.turn(question.text, True, False) for question in questions]
    answers = llama_answers(binaries, session.settings.model, prompts)
    theirs = [needle_score(answer, question.answers) == 1 for answer, question in zip(answers, questions, strict=True)]
    missed = sum(other and not own for own, other in zip(ours, theirs, strict=True))
    return (
        f"of {len(questions)} in {cache.context.length:,} tokens, llama.cpp finds {sum(theirs)} and "
        f"{session.settings.retriever} {sum(ours)}; it misses {missed} of llama.cpp's"
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("original")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--needles", type=int, default=10)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    given = parser.parse_args()
    for file in given.files:
        with tempfile.TemporaryDirectory() as caches:
            common: dict[str, Any] = {"model": file, "dataset": "niah", "cache_dir": caches, "device": "cpu"}
            session = Session()
            print(Path(file).name, flush=True)
            if "ids" in given.checks:
                template = session.config(Settings(**common), Job()).template
                print("  ids:", same_ids(given.binaries, file, template), flush=True)
            if "logits" in given.checks:
                exact = Settings(**common | {"dataset": str(ROOT / "LICENSE")}, dtype="float32", retriever="full")
                print("  logits:", same_logits(given.original, session, exact), flush=True)
            if "needles" in given.checks:
                session.open(Settings(**common, context=given.context, max_new_tokens=NEW_TOKENS), Job())
                print("  needles:", same_needles(given.binaries, session, given.needles), flush=True)


if __name__ == "__main__":
    main()
