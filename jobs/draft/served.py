"""The engine's part of the evaluation: choosing one, timing the drafter against what is free, and the verdict."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from gguf import GGUFReader

from jobs.draft.dflash import EMBEDDING_SCALE, method_of
from jobs.draft.engines import PLAIN, TITLES, Decoders, Method, Served, command, in_llama_cpp, in_servers
from jobs.draft.settings import DRAFTER_GGUF, TARGET_GGUF, DraftSettings
from jobs.draft.target import stored_bytes
from shared.engines.gguf.export import write_drafter, write_model
from shared.engines.install import find_python, require_python
from shared.engines.llama_cpp import compiling_llama_cpp, find_llama_cpp
from shared.errors import InputError
from shared.job import Job
from shared.logs import logger, track
from shared.model.families import family_of
from shared.run.report import Check, Report, Table
from shared.run.run import Run

Ask = tuple[list[int], int]  # a prompt, and the most tokens of its answer
_LOOKUPS = ((3, 1), (3, 2), (7, 2), (7, 3))  # in llama.cpp: draft tokens, and tokens to match
_WARM_UP_TOKENS = 20


@dataclass(frozen=True)
class Engine:
    name: str | None
    absent: str = ""  # why there is none
    python: Callable[[], Path | str] = str  # waits for llama.cpp's interpreter, or says why there is none


@dataclass
class Measured:
    engine: str
    whole_block: list[Served] = field(default_factory=list)  # the drafter's answers to the held-out prompts
    trials: dict[Method, float] = field(default_factory=dict)  # tokens a second on the prompts that choose the sizes
    speeds: dict[Method, float] = field(default_factory=dict)  # the same on the held-out prompts
    untimed: str = ""  # why speed is not judged
    is_interleaved: bool = True
    dtype: torch.dtype | None = None  # None for the user's own file
    files: dict[str, Path] = field(default_factory=dict)

    def best(self, kind: str) -> Method:
        return max((method for method in self.speeds if method.kind == kind), key=self.trials.__getitem__)

    def speedup(self, kind: str) -> float:
        return self.speeds[self.best(kind)] / self.speeds[PLAIN]


def refusing_engines(target_config: Any, config: Any) -> dict[str, str]:
    """The engines that cannot serve the drafter of this `config`, each with a sentence that says so."""
    kind, refusing = target_config.model_type, family_of(target_config).no_drafter_in
    reasons = {
        name: f"{title} cannot serve a drafter for a {kind} target"
        for name, title in TITLES.items()
        if title in refusing
    }
    if config.dflash_config.get(EMBEDDING_SCALE, 1) != 1 and method_of(config) == "dflash":
        reasons["vllm"] = f"vLLM applies the embedding scale of {kind} only with --method dflash2"
    return reasons


def engine_warnings(target_config: Any, config: Any) -> list[str]:
    refusing, known = refusing_engines(target_config, config), family_of(target_config).drafter_in
    unknown = f"is not known to serve a drafter for a {target_config.model_type} target"
    return [
        f"{refusing.get(name, f'{title} {unknown}')}."
        for name, title in TITLES.items()
        if name in refusing or title not in known
    ]


def choose_engine(job: Job[DraftSettings], config: Any) -> Engine:
    """Refuse an engine that was asked for and cannot serve this drafter. llama.cpp is compiled beside the job."""
    settings, on_gpu = job.settings, job.compute.device.type == "cuda"
    if settings.serve_with == "none" or "evaluate" not in settings.stages:
        return Engine(None, "--serve-with is none")
    refusing = refusing_engines(job.source.config, config)
    if not (on_gpu or settings.for_gpu or (settings.dry_run and settings.serve_on == "gpu")):
        refusing["sglang"] = "SGLang serves a drafter only on a GPU"
        refusing |= {"vllm": "vLLM serves DFlash 2 only on a GPU"} if method_of(config) == "dflash2" else {}
    if job.source.tokenizer is None:
        refusing["llama.cpp"] = "llama.cpp needs --model to have a tokenizer"
    name: str = settings.serve_with
    if name == "auto":
        servers = ("sglang", "vllm") if on_gpu and settings.serve_on != "cpu" and not settings.target_gguf else ()
        name = next((each for each in servers if each not in refusing and find_python(each, True)), "llama.cpp")
    if name in refusing:
        if settings.needs_engine:
            raise InputError(f"{refusing[name]}. Choose another engine with --serve-with.")
        return Engine(None, refusing[name])
    if settings.target_gguf:
        _check_target_gguf(settings.target_gguf, job.source.config)
    if settings.dry_run:
        return Engine(name)
    if name != "llama.cpp":
        require_python(name, on_gpu)
        return Engine(name)
    if python := find_llama_cpp():
        return Engine(name, python=lambda: python)
    if settings.smoke:
        return Engine(None, "llama.cpp is not installed, and --smoke does not compile it")
    return Engine(name, python=job.stack.enter_context(compiling_llama_cpp()))


def _check_target_gguf(name: str, config: Any) -> None:
    try:
        fields = GGUFReader(Path(name).expanduser()).fields
    except (OSError, ValueError, KeyError, IndexError) as error:
        if "GGMLQuantizationType" in str(error):  # a type that is newer than this reader; llama.cpp will tell
            return
        raise InputError(f"--target-gguf {name} is no GGUF file: {error!s:.100}. Name one of --model.") from None
    for key, wanted in (("embedding_length", config.hidden_size), ("vocab_size", config.vocab_size)):
        found = fields.get(f"{fields['general.architecture'].contents()}.{key}")
        if found and found.contents() != wanted:
            raise InputError(
                f"--target-gguf {name} has {key} {found.contents()}, and --model {wanted}. Name a file of it."
            )


def _methods(engine: str, block_size: int) -> list[Method]:
    """Those to time. In SGLang and vLLM each takes a start of the server, so they are fewer."""
    sizes = (1, 2, 3, 5, 7, 11) if engine == "llama.cpp" else (3, 7)
    lookups = _LOOKUPS if engine == "llama.cpp" else ((3, 0), (7, 0))
    drafters = [Method("drafter", size) for size in sorted({*sizes, block_size - 1}) if size < block_size]
    return [PLAIN, *(Method("lookup", *each) for each in lookups), *drafters]


def _take_turns(decoders: Decoders, asks: list[Ask], label: str) -> dict[Method, list[Served]]:
    """Every method answers a prompt before the next prompt comes, so that a slow spell of the machine falls on all."""
    served, methods = defaultdict(list), list(decoders)
    for number, ask in enumerate(track(asks, label)):
        for method in methods[:: -1 if number % 2 else 1]:
            served[method].append(decoders[method](*ask))
    return served


def _speeds(served: dict[Method, list[Served]], earlier: dict[Method, float]) -> dict[Method, float]:
    """Tokens a second, with the prompts' passes. They are scaled so that plain decoding has its earlier figure."""
    speeds = {
        method: sum(len(x.answer) for x in all_) / sum(x.seconds for x in all_) for method, all_ in served.items()
    }
    drift = earlier[PLAIN] / speeds[PLAIN] if PLAIN in earlier and PLAIN in speeds else 1
    return {method: speed * drift for method, speed in speeds.items()}


def _measure(groups: Iterable[Decoders], whole: Method, trials: list[Ask], held_out: list[Ask], into: Measured) -> None:
    for decoders in groups:
        chosen = {whole} & decoders.keys()
        if not into.untimed:
            into.is_interleaved &= PLAIN in decoders
            _take_turns(decoders, [(trials[0][0], min(trials[0][1], _WARM_UP_TOKENS))], "Warming up")
            into.trials |= _speeds(_take_turns(decoders, trials, "Choosing the draft tokens"), into.trials)
            by_kind = {method.kind: method for method in sorted(decoders, key=into.trials.__getitem__)}
            chosen |= set(by_kind.values())
        served = _take_turns({each: decoders[each] for each in sorted(chosen)}, held_out, f"Decoding in {into.engine}")
        into.whole_block = served.get(whole, into.whole_block)
        into.speeds |= _speeds(served, into.speeds)


def measure(
    engine: Engine,
    folder: Path,
    block_size: int,
    trials: list[Ask],
    held_out: list[Ask],
    job: Job[DraftSettings],
    run: Run,
) -> Measured | str:
    """Decode the held-out prompts in the engine, with the sizes that were fastest on `trials`. Or say why not."""
    if not engine.name:
        return engine.absent
    settings, source, on_gpu = job.settings, job.source, job.compute.device.type == "cuda"
    stored = source.config.dtype if source.config.dtype in (torch.float32, torch.float16) else torch.bfloat16
    result, whole = Measured(engine.name), Method("drafter", block_size - 1)
    context = max(len(prompt) + room for prompt, room in (*trials, *held_out)) + block_size + 8
    context = min(context, getattr(source.config, "max_position_embeddings", context))
    methods, log = _methods(engine.name, block_size), run.log_file("served.log")
    if engine.name != "llama.cpp":
        result.dtype = torch.float32 if settings.dtype == "fp32" else torch.bfloat16
        if not on_gpu and settings.serve_on != "cpu":
            result.untimed = f"{TITLES[engine.name]} runs on stand-in kernels here, and its speed shows only on a GPU"
        wanted, weights = (
            [whole] if result.untimed else methods,
            stored_bytes(source) * (2 if settings.dtype == "fp32" else 1),
        )
        _measure(
            in_servers(engine.name, wanted, folder.absolute(), context, weights, job, log),
            whole,
            trials,
            held_out,
            result,
        )
        return result

    python, dtype = engine.python(), torch.float32 if settings.dtype == "fp32" else stored
    if isinstance(python, str):
        return python
    logger.info("Writing GGUF files")
    result.files = {name: run.checkpoint / name for name in (TARGET_GGUF, DRAFTER_GGUF)[bool(settings.target_gguf) :]}
    try:
        write_drafter(folder, source, dtype, result.files[DRAFTER_GGUF])
        if not settings.target_gguf:
            write_model(source, settings.trust_remote_code, dtype, result.files[TARGET_GGUF])
            result.dtype = dtype
    except InputError as error:  # a tokenizer or an architecture that a GGUF file cannot hold
        return str(error).rstrip(".")
    files = [Path(settings.target_gguf or result.files[TARGET_GGUF]).expanduser(), result.files[DRAFTER_GGUF]]
    with in_llama_cpp(python, files, methods, context, result.dtype == torch.float32, job, log) as (decoders, has_gpu):
        if not has_gpu and (settings.serve_on == "gpu" or (settings.serve_on == "auto" and on_gpu)):
            result.untimed = "this llama.cpp runs on the CPU, and the drafter is to be served on a GPU"
        _measure([decoders], whole, trials, held_out, result)
    return result


def add_speed(report: Report, measured: Measured | str, settings: DraftSettings) -> None:
    """Add the verdict on speed, its figures, and the checks that were asked for."""
    untimed = measured if isinstance(measured, str) else measured.untimed
    if isinstance(measured, str) or untimed:
        report.headline = f"Whether the drafter pays is not known: {untimed}."
        asked = {"speedup": settings.min_speedup, "beats_lookup": settings.beat_lookup}
        report.checks += [Check(name, "skipped", untimed) for name, is_asked in asked.items() if is_asked]
        return
    drafter, lookup, title = measured.speedup("drafter"), measured.speedup("lookup"), TITLES[measured.engine]
    report.metrics |= {
        "engine_speedup": drafter,
        "engine_lookup_speedup": lookup,
        "engine_plain_tokens_per_second": measured.speeds[PLAIN],
        "engine_draft_tokens": measured.best("drafter").size,
        "engine_lookup_draft_tokens": measured.best("lookup").size,
    }
    verdict = "faster than prompt lookup and than plain decoding"
    if drafter <= max(1, lookup):
        verdict = f"slower than {'prompt lookup' if lookup > 1 else 'plain decoding'}: train on more rows"
    report.headline = (
        f"In {title} the drafter is {verdict} ({drafter:.2f}x plain decoding's speed, and lookup {lookup:.2f}x)."
    )
    if not measured.is_interleaved:
        report.notes.append(
            "One server fitted at a time, so the methods were timed one after another, and not in turns."
        )
    rows = [[str(method), speed, measured.speeds.get(method)] for method, speed in measured.trials.items()]
    report.tables.append(Table(f"Tokens a second in {title}", ["method", "when choosing", "held out"], rows))
    if settings.min_speedup:
        report.checks.append(
            Check.at_least("speedup", drafter, settings.min_speedup, f"over plain decoding in {title}")
        )
    if settings.beat_lookup:
        detail = f"the drafter's speed over prompt lookup's in {title}"
        report.checks.append(Check.at_least("beats_lookup", drafter / lookup, 1.0, detail))


def add_commands(
    report: Report, measured: Measured | str, drafter: Path, config: Any, job: Job[DraftSettings], out: Path
) -> None:
    """Add the command for what was fastest. Unless the drafter has lost, add those of the other engines too."""
    settings, source, whole = job.settings, job.source, Method("drafter", config.block_size - 1)
    methods = {name: whole for name in ("sglang", "vllm") if name not in refusing_engines(source.config, config)}
    if isinstance(measured, Measured):
        best = whole if measured.untimed else measured.best(max(("plain", "lookup", "drafter"), key=measured.speedup))
        methods = {measured.engine: best} | (methods if best.kind == "drafter" else {}) | {measured.engine: best}
    for engine, method in methods.items():
        if engine == "llama.cpp":
            paths = settings.target_gguf or str(out / TARGET_GGUF), out / DRAFTER_GGUF
        else:
            paths = (
                source.name if source.revision and "@" not in settings.model else str(source.folder),
                drafter.absolute(),
            )
        what = {"drafter": "it", "lookup": "the target with prompt lookup", "plain": "the target alone"}[method.kind]
        remark = "  # llama.cpp b11556 or later" if engine == "llama.cpp" else "  # needs a GPU"
        report.commands[f"Serve {what} in {TITLES[engine]}"] = (
            command(engine, method, *paths, source, settings) + remark
        )
    if "sglang" in methods and config.num_attention_heads % settings.tp:
        report.notes.append(f"SGLang needs a --tp-size that divides the drafter's {config.num_attention_heads} heads.")
    report.notes += engine_warnings(source.config, config)
