"""The commands and their own flags. Heavy imports wait until a command needs them."""

import dataclasses
import difflib
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError
from msgspec.structs import replace

from kvtui.cli.caches import caches
from kvtui.cli.console import Reporter, describe_text, is_interactive
from kvtui.cli.logs import logs
from kvtui.cli.models import models
from kvtui.cli.options import History, Options, PathText, Patterns, SweepOptions, Switch, as_flag
from kvtui.cli.recordings import analyze, export, replay
from kvtui.cli.serve import access_from, host_for_app, serve
from kvtui.cli.text import check_text, fetch_again, refuse_stdin, show_text
from kvtui.corpus.names import STDIN, as_path, join_sources, require_text
from kvtui.errors import UsageError
from kvtui.kv.manifest import Origin
from kvtui.messages import Ask, Settings
from kvtui.retrieval.registry import SERVER
from kvtui.session.environment import require_sound_file
from kvtui.units import parse_duration

commands = App(name="kvtui", help_format="plaintext", result_action="return_value")
_BENCH_TOKENS, _KEEP = 64, "5m"
_EVAL_FLAGS = {"dataset": "-d", "continuation": "--text"}  # where the Python API has other names
_FREE_TEXT = ("--system", "--api-key", "--serve-key")  # their value may begin with a hyphen
# What other programs call these commands.
_OTHER_NAMES = {
    **dict.fromkeys(("list", "ls"), ("models", "caches", "logs")),
    **dict.fromkeys(("history", "conversations"), ("logs",)),
    **dict.fromkeys(("run", "prompt"), ("ask",)),
    "rm": ("caches --delete",),
    "help": ("--help",),
}
_QUESTION_FIRST = 'A question goes in quotes, right after `ask`: kvtui ask "What is this about?" -d notes/'


@commands.default
def chat(
    *,
    options: Options | None = None,
    sources: Switch = False,
    record: PathText | None = None,
    record_indices: Switch = False,
    history: History = True,
    port: int | None = None,
    host: str | None = None,
    serve_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    cache_limit: str | None = None,
    allow_origin: Annotated[list[str] | None, Parameter(negative=())] = None,
    skip_prefill: Switch = False,
    edge_only: str | None = None,
    edge_check: Switch = False,
) -> None:
    """Chat with a very long text. With input from a pipe or a file, each line is a question of its own.

    Parameters
    ----------
    sources
        A pipe's answers come with their sources.
    record
        Record into this file, keeping each head's strongest picks.
    record_indices
        Record every pick, with queries and live scores, for analyze. Without --record, into the cache's folder.
    port
        Also serve OpenAI's and Anthropic's APIs here, and show what each request read.
    host
        With --port, as for `kvtui serve`.
    serve_key
        With --port, as for `kvtui serve`.
    cache_limit
        With --port, as for `kvtui serve`.
    allow_origin
        With --port, as for `kvtui serve`.
    skip_prefill
        Build the indexes of -r from the saved cache, without loading the model, and exit.
    edge_only
        Build only these shards of edge anew, and exit: layer03_head3,layer04_head0.
    edge_check
        List the shards of edge that are damaged or stale, and exit.
    """
    options = options or Options()
    refuse_stdin(options.dataset or [])
    only_builds = skip_prefill or edge_check or edge_only is not None
    if port is None and (host, serve_key, cache_limit) != (None, None, None):
        raise UsageError("--host, --serve-key and --cache-limit are for a server. Add --port, or use `kvtui serve`.")
    if port is None and allow_origin:
        raise UsageError("--allow-origin is for a server. Add --port, or use `kvtui serve`.")
    if port is not None and (only_builds or options.json or not is_interactive()):
        raise UsageError("--port serves from inside the app, which needs a terminal. Use `kvtui serve`.")
    if only_builds:
        if record is not None or record_indices:
            raise UsageError("There is no chat to record while indexes are built or checked. Leave out --record.")
        _build_or_check_indexes(options, edge_only, edge_check)
        return
    settings = _chat_settings(options, record, record_indices)
    if is_interactive() and not options.json:
        from kvtui.cli.screen import run_app

        if options.refresh:
            fetch_again(settings)
        chooses_cache = any(getattr(options, name) for name in Origin.__struct_fields__)
        address = "127.0.0.1" if host is None else host
        access = None if port is None else access_from(address, port, serve_key, tuple(allow_origin or ()))
        hosted = None if access is None else host_for_app(options, settings, access, cache_limit, history)
        run_app(settings, not chooses_cache, options.debug, options.named(), history, hosted)
    else:
        check_text(settings, options)
        from kvtui.cli.pipe import run_pipe

        if not options.dataset:
            Reporter().say(
                f"With no -d, the text is {describe_text(settings.dataset)}. Each line of stdin is a question. "
                "Name your own text with -d, or use `kvtui ask` for the one used last."
            )
        run_pipe(settings, options.json, sources)


@commands.command
def ask(
    question: str | None = None,
    /,
    *,
    options: Options | None = None,
    go_on: Annotated[Switch, Parameter(name="--continue", alias="-c")] = False,
    conversation: str | None = None,
    add: Patterns = None,
    schema: PathText | None = None,
    sources: bool | None = None,
    quiet: Annotated[Switch, Parameter(alias="-q")] = False,
    verbose: Switch = False,
    keep: str | None = None,
    history: History = True,
    record: PathText | None = None,
    record_indices: Switch = False,
) -> None:
    """Answer one question, and list the sources. Without -d or -m, it keeps the text or model used last.

    Parameters
    ----------
    question
        It comes first, in quotes; @path in it adds a file of this folder. - reads all of stdin as the question.
    go_on
        Go on from the last conversation, on its text and model unless -d or -m names another.
    conversation
        Go on from the conversation with this id, which --json and `kvtui logs` give.
    add
        Read this file, folder or glob into the conversation, before the question. It can be repeated.
    schema
        Answer in JSON that fits this JSON schema: a file, or the schema itself.
    sources
        List the lines that the answer read, after it. Default: on, unless stdout is only a schema's JSON.
    quiet
        Write nothing but errors on stderr.
    verbose
        Write progress and notices even if stderr is not a terminal.
    keep
        How long the engine stays when idle, for the next ask: 90s, 1h. 0 leaves none. Default: KVTUI_KEEP, or 5m.
    record
        Record into this file, keeping each head's strongest picks.
    record_indices
        Record every pick, for analyze. Without --record, into the cache's folder.
    """
    from kvtui.cli import asking

    if question is None:
        raise UsageError(f"No question was given. {_QUESTION_FIRST}")
    if quiet and verbose:
        raise UsageError("-q and --verbose contradict each other. Leave one out.")
    reporter = Reporter("nothing" if quiet else "all" if verbose or sys.stderr.isatty() else "warnings")
    options, go_on = options or Options(), go_on or conversation is not None
    keep_s = parse_duration((os.environ.get("KVTUI_KEEP") or _KEEP) if keep is None else keep)
    form = None if schema is None else asking.read_schema(schema)
    sources = (form is None or options.json) if sources is None else sources
    settings = _chat_settings(options, record, record_indices)
    asked = Ask(
        asking.read_question(question, options), add=asking.files_to_add(add or [], question, reporter), rereads=True
    )
    asking.refuse_unread_stdin(options, go_on)
    earlier = asking.earlier_conversation(settings, conversation, reporter) if go_on else None
    with asking.with_stdin(asking.on_earlier_cache(settings, options, earlier)) as settings:
        check_text(settings, options, reporter)
        asking.run_ask(asked, settings, options, earlier, sources, history, form, keep_s, reporter)


@commands.command
def stop(*, debug: Switch = False) -> None:
    """End the engine that `ask` left running, if there is one.

    Parameters
    ----------
    debug
        Show a traceback on failure.
    """
    from kvtui.cli.client import end_kept_engine

    Reporter().say("The engine has ended." if end_kept_engine(force=True) else "No engine was left running.")


def _chat_settings(options: Options, record: str | None, record_indices: bool) -> Settings:
    if record == "":
        raise UsageError("--record is empty. Give a file's name, or leave it out.")
    specs, _ = options.specs("{}")
    if len(specs) > 1:
        raise UsageError("A chat takes one retriever. To compare several, use `kvtui eval` or `kvtui bench`.")
    settings = replace(options.settings(specs[0]), from_publisher=options.left_to_publisher())
    return replace(settings, record=record, record_indices=record_indices)


def _build_or_check_indexes(options: Options, edge_only: str | None, edge_check: bool) -> None:
    require_text(join_sources(options.dataset or ()), "index")
    about_shards = edge_check or edge_only is not None
    specs, _ = options.specs("edge" if about_shards else SERVER if options.upsert else "native")
    only = [name.strip() for name in (edge_only or "").split(",") if name.strip()]
    if edge_only is not None and (edge_check or not only):
        raise UsageError("--edge-only takes names like layer03_head3, and goes without --edge-check.")
    for spec in specs:
        if about_shards and spec.name != "edge":
            raise UsageError(f"--edge-only and --edge-check have no effect with {spec}. Use -r edge.")
        if not spec.entry.index:
            raise UsageError(f"--skip-prefill builds indexes, and {spec} has none. Use -r hnsw, edge or qdrant.")
        if spec.name == SERVER and not options.upsert:
            raise UsageError("qdrant's index is the cache on the server. Add --upsert to upload it.")
    from kvtui.cli import indexes

    each = [options.settings(spec) for spec in specs]
    if options.refresh:
        fetch_again(each[0])
    if edge_check:
        indexes.check_shards(each[0], options.json)
    else:
        indexes.build_indexes(each, only, options.json)


@commands.command(name="eval")
def evaluate(
    *,
    options: SweepOptions | None = None,
    tokens: int | None = None,
    prompts: PathText | None = None,
    text: PathText | None = None,
    task: PathText | None = None,
    questions: int | None = None,
    reference_model: PathText | None = None,
    plot: Path | None = None,
) -> None:
    """Measure how far each retriever's output is from full attention. -n, --tolerance and --context may be lists.

    Parameters
    ----------
    tokens
        Score at least this many tokens. Default: 512, or all of --prompts or --text.
    prompts
        A file of questions, one on each line, in place of the built-in ones.
    text
        A file to score as a continuation of the context, in place of answers.
    task
        Grade answers to known questions, in place of the KL table: needles, squad, variables, words, or a
        FILE.jsonl of LongBench's or RULER's.
    questions
        The most questions of a task. Default: 100.
    reference_model
        Score against this checkpoint's `full`, to see what quantising cost. Default: the same model.
    plot
        Draw KL or the task's score against rows read, in the terminal and into this new .png or .svg file.
    """
    from kvtui.corpus.files import read_text
    from kvtui.eval.rows import read_questions
    from kvtui.sweep.design import Evaluation

    options, file = options or SweepOptions(), text if prompts is None else prompts
    # The flags are checked before their files are read, and those before a prefill that may take minutes.
    what = Evaluation(tokens, None if prompts is None else [], text, task, questions, reference_model, file)
    specs, _ = options.specs(what.default_retrievers)
    what.check(list(options.sampling()), bool(options.dataset), lambda name: _EVAL_FLAGS.get(name) or as_flag(name))
    if options.tailm_check:
        raise UsageError("eval always reports attention error. Leave out --tailm-check.")
    plot = _new_image(plot)
    if prompts is not None:
        what = dataclasses.replace(what, prompts=read_questions(prompts))
    if text is not None:
        what = dataclasses.replace(what, continuation=read_text(as_path(text)))
    if options.dataset is None:
        options = dataclasses.replace(options, dataset=[what.default_dataset])
    grid = options.grid(specs, what.answer_tokens)
    require_text(grid[0][0].dataset, "measure")
    check_text(grid[0][0], options)
    if reference_model:
        require_sound_file(reference_model)
    from kvtui.cli import measuring

    measuring.run_eval(grid, what, options.json, plot)


def _new_image(plot: Path | None) -> Path | None:
    plot = plot and plot.expanduser()
    if plot and (plot.suffix.lower() not in (".png", ".svg") or plot.exists() or not plot.parent.is_dir()):
        raise UsageError(f"--plot is {plot}. Name a .png or .svg file that does not exist yet, in a folder that does.")
    return plot


@commands.command
def bench(
    *,
    options: SweepOptions | None = None,
    synthetic: Switch = False,
    repeats: int = 3,
    clients: int = 1,
    accept: float | None = None,
    expert_hits: float | None = None,
    gguf: Path | None = None,
    llama_args: Annotated[str, Parameter(allow_leading_hyphen=True)] = "",
    plot: Path | None = None,
) -> None:
    """Time each retriever, and the peers `transformers` and `llama.cpp`. -n, --tolerance and --context may be lists.

    Parameters
    ----------
    synthetic
        Use a random cache of --context tokens, with no prefill.
    repeats
        Timed answers for each; the median is reported.
    clients
        So many sequences decode at once, and their speeds are added up.
    accept
        Accept drafts at random, for this mean of tokens a round. Default: real acceptance.
    expert_hits
        With experts in RAM, route at random so that this share of their reads finds them in VRAM.
    gguf
        The model for llama.cpp, whose programs must be on the PATH.
    llama_args
        More flags for llama.cpp, such as "-ctk q4_0 -ctv q4_0".
    plot
        Draw tokens a second against context length, or else against rows read, into this new .png or .svg file.
    """
    options = options or SweepOptions()
    specs, peers = options.specs("{},full" + ",llama.cpp" * bool(gguf), peers=("transformers", "llama.cpp"))
    if ("llama.cpp" in peers) != bool(gguf):
        raise UsageError("The peer llama.cpp and --gguf go together. Name it in -r, and give --gguf its model.")
    plot = _new_image(plot)
    if synthetic and (options.dataset or options.system or options.tailm_dir):
        raise UsageError("A --synthetic cache has no text and no files. Leave out -d, --system and --tailm-dir.")
    if options.tailm_check:
        raise UsageError("--tailm-check has no effect on a benchmark. Leave it out.")
    if llama_args and not gguf:
        raise UsageError("--llama-args has no effect without --gguf. Leave it out, or name llama.cpp's model.")
    if "transformers" in peers and (clients, accept) != (1, None):
        raise UsageError("transformers is timed with one client and no drafts. Leave out --clients and --accept.")
    try:
        llama_arguments = shlex.split(llama_args)
    except ValueError as error:
        raise UsageError(f"--llama-args cannot be split into words: {error}.") from error
    _require_at_least(1, repeats=repeats, clients=clients)
    _require_at_least(2, max_new_tokens=options.max_new_tokens)
    bases = options.grid([None], _BENCH_TOKENS)  # they open each length's cache
    rows = options.grid(specs, _BENCH_TOKENS) if specs else [[] for _ in bases]
    grid = [[replace(one, synthetic=synthetic) for one in base + each] for base, each in zip(bases, rows, strict=True)]
    require_text(grid[0][0].dataset, "measure")
    check_text(grid[0][0], options)
    from kvtui.cli import measuring

    workload = measuring.Workload(repeats, clients, accept, expert_hits)
    measuring.run_bench(grid, "transformers" in peers, gguf, llama_arguments, workload, options.json, plot)


@commands.command
def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that lets a shell complete commands, options, paths, retrievers and fingerprints.

    Parameters
    ----------
    shell
        For bash or zsh, add `source <(kvtui completion SHELL)` to its rc file; for fish, pipe it to `source`.
    """
    print(script := commands.generate_completion(shell=shell))
    if shell == "bash":  # the script knows only the first path after -d
        print("compopt -o default kvtui 2>/dev/null")
    elif shell == "zsh":  # it only defines a function, and a sourced file's #compdef line is not read
        function = re.findall(r"^(\w+)\(\)", script, re.MULTILINE)[0]
        print(f"compdef {function} kvtui")


commands.command(serve)
commands.command(caches)
commands.command(models)
commands.command(logs)
commands.command(show_text, name="text")
commands.command(replay)
commands.command(export)
commands.command(analyze)


def _require_at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < least:
            raise UsageError(f"{as_flag(name)} is {value}. Give {least} or more.")


def _with_hyphens_as_values(arguments: list[str]) -> list[str]:
    """Rewrite a lone - and a question that begins with one, which cyclopts would otherwise take for options."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words, positional, flag = list[str](), arguments[end + 1 :], ""
    for at, word in enumerate(arguments[:end]):
        is_question = arguments[0] == "ask" and re.match(r"-$|-[^=]*\s", word) and arguments[at - 1] not in _FREE_TEXT
        if STDIN in arguments and flag in ("-d", "--dataset") and (word == STDIN or not word.startswith("-")):
            words[len(words) - (words[-1] == flag) :] = [f"--dataset={word}"]
        elif is_question:
            positional.append(word)
        else:
            words.append(word)
            flag = word if word.startswith("-") else flag
    return [*words, "--", *positional] if positional else words


def _unknown_command(word: str) -> UsageError:
    names = [name for name in commands if name[0].isalpha()]
    meant = _OTHER_NAMES.get(word) or difflib.get_close_matches(word, names, n=1)
    if word not in _OTHER_NAMES and os.path.lexists(word):
        meant = [f"-d {shlex.quote(word)}"]
    guess = f" Did you mean {' or '.join(f'`kvtui {each}`' for each in meant)}?" * bool(meant)
    return UsageError(f"There is no command {word[:40]!r}.{guess} The commands are {', '.join(sorted(names))}.")


def dispatch(arguments: list[str]) -> None:
    try:
        commands(_with_hyphens_as_values(arguments), exit_on_error=False, print_error=False)
    except CycloptsError as error:
        asks = isinstance(error, UnusedCliTokensError) and arguments[0] == "ask"
        if asks or (arguments and " " in arguments[0] and not arguments[0].startswith("-")):
            raise UsageError(_QUESTION_FIRST) from error
        if arguments and not arguments[0].startswith("-") and arguments[0] not in commands:
            raise _unknown_command(arguments[0]) from error
        raise UsageError(f"{error} See `kvtui --help`.") from error
