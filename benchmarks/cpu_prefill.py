"""A CPU's prefill. Each command of `python -m benchmarks.cpu_prefill` prints figures of docs/performance.md.

speed GGUF LENGTH ROUNDS [LLAMA_BENCH ...]   tokens a second, taking turns with each build of llama-bench on that file
rounding GGUF LENGTH ORIGINAL                KL from transformers on the file's weights, with and without integers
"""

import gc
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from statistics import median
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.gguf_proof import ROOT, dequantised
from kvtui.backends.cpu import pairs
from kvtui.eval.divergence import Divergence
from kvtui.job import Job
from kvtui.kv.manifest import read_manifest
from kvtui.messages import Settings
from kvtui.session.session import Session
from kvtui.units import parse_tokens

_SCORED, _LOADING_S = 256, 3


def _kvtui(session: Session, gguf: str, tokens: int) -> float:
    """All that lies between a loaded model and a saved cache: the sketches, checksums and writing too."""
    with tempfile.TemporaryDirectory() as folder:
        session.open(Settings(model=gguf, context=tokens, retriever="full", cache_dir=folder), Job())
        return session.plan.length / read_manifest(session.plan.folder).prefill_s


def _peer(program: str, gguf: str, tokens: int, flash: str, to_beat: float) -> float:
    """Gives 0 for a run that is ended because it can no longer beat that rate."""
    options = ["-m", gguf, "-t", str(torch.get_num_threads()), "-p", str(tokens), "-n", "0", "-r", "1", "-fa", flash]
    has_option = "--no-warmup" in subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    options += ["--no-warmup"] if has_option else []  # llama.cpp would warm up with a whole prefill
    limit = tokens / to_beat + _LOADING_S if to_beat else None
    try:
        done = subprocess.run([program, *options, "-o", "json"], capture_output=True, check=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return 0
    return json.loads(done.stdout)[0]["avg_ts"]


def speed(gguf: str, length: str, rounds: str, *programs: str) -> None:
    session, tokens, runs = Session(), parse_tokens(length), defaultdict[str, list[float]](list)
    _kvtui(session, gguf, 256)  # loads the kernels
    gc.freeze()  # as the app does
    for _ in range(int(rounds)):
        best = dict.fromkeys(programs, 0.0)
        for flash in "10":
            runs["kvtui"].append(_kvtui(session, gguf, tokens))
            for program in programs:
                best[program] = _peer(program, gguf, tokens, flash, best[program])
                runs[f"{program} -fa {flash}"].append(best[program])
    for name, rates in runs.items():
        print(f"{name}: {median(rates):.0f} tokens/s, of", *map(round, rates))
    gc.unfreeze()


def _logits(gguf: str, tokens: int) -> tuple[list[int], Tensor]:
    """Prefill these docs, and read the README's beginning. Gives all the ids, and the latter's logits."""
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(model=gguf, dataset=str(ROOT / "docs"), context=tokens, retriever="full", cache_dir=folder)
        (session := Session()).open(settings, job := Job())
        cache = session.cache
        more = cache.template.encode((ROOT / "README.md").read_text())[0][:_SCORED]
        found = cache.runner.score(cache.new_sequence(), more, cache.pool.get(settings, job), job)
        return cache.text.ids.tolist() + more, torch.cat(list(found))


def rounding(gguf: str, length: str, original: str) -> None:
    with patch.object(pairs, "_IS_FASTER", False):
        ids, in_floats = _logits(gguf, parse_tokens(length))
    in_integers = _logits(gguf, parse_tokens(length))[1]
    expected = dequantised(original, gguf)(torch.tensor([ids]), use_cache=False, logits_to_keep=_SCORED).logits[0]
    for name, found in (("float32", in_floats), ("16-bit integers", in_integers)):
        (divergence := Divergence()).add(expected[:-1], found[:-1], torch.tensor(ids[1 - _SCORED :]))
        kl, same = (summary := divergence.summary()).kl, summary.same_top
        print(f"{name}: mean KL {kl['mean']:.1e} ± {kl['stderr']:.0e}, most {kl['max']:.1e}, same top token {same:.1%}")


if __name__ == "__main__":
    with torch.inference_mode():
        {each.__name__: each for each in (speed, rounding)}[sys.argv[1]](*sys.argv[2:])
