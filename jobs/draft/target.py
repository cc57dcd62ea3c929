"""Running the target, in this process or on SGLang, and getting the hidden states that the drafter reads.

The "taps" are the target's layers whose outputs those are: `target_layer_ids` in the drafter's config.
"""

import hashlib
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jobs.draft.plugin.strop_states import REQUEST_PREFIX, SWITCH
from jobs.draft.settings import UNREACHABLE_STATES, DraftSettings
from shared.data.examples import ExampleFile
from shared.engines.client import Client, RequestError, connect, retrying
from shared.engines.server import Server, start_engine
from shared.errors import InputError, OutsideError
from shared.files import temporary_folder
from shared.job import Job
from shared.logs import track
from shared.model.devices import Compute, available_memory, free_memory
from shared.model.generation import FINAL_STATE, Decoder
from shared.model.loading import ModelSource, empty_model, load_model
from shared.model.weights import open_weights, sglang_untying
from shared.run.checkpoints import load_checkpoint, save_checkpoint
from shared.run.report import human_bytes
from shared.run.run import Run
from shared.training.distributed import barrier, on_main_rank

STATES = "states"  # the cache, in the checkpoint folder
PLUGIN, SHARED_MEMORY = Path(__file__).with_name("plugin"), "/dev/shm" if Path("/dev/shm").is_dir() else None
States = Callable[[list[int]], Tensor]  # token ids -> [tokens, taps * hidden]


def load_target(
    source: ModelSource, settings: DraftSettings, taps: Sequence[int], compute: Compute, spread: bool = True
) -> Decoder:
    """Load the whole target; with `spread` and a --tp above 1, over all the GPUs."""
    source.weight_files()  # fetches them
    device_map = "auto" if spread and settings.tp > 1 else compute.device
    options: dict[str, Any] = {"device_map": device_map} if compute.device.type == "cuda" else {}
    return Decoder(load_model(source.folder, settings.trust_remote_code, dtype=compute.dtype, **options), taps)


def embedding_and_head(source: ModelSource, trust_remote_code: bool) -> tuple[Tensor, Tensor]:
    """Map these two [vocab, hidden] tensors alone, because the whole target may not fit beside the drafter."""
    weights = open_weights(source, trust_remote_code)
    return weights.embedding, weights.head


def embedding_scale(source: ModelSource, settings: DraftSettings) -> float:
    """What the target's embedding module multiplies its rows by, as Gemma's does. It reads no weights."""
    module = empty_model(source.config, settings.trust_remote_code).get_input_embeddings()
    return float(getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", 1)))


def room_for_target(compute: Compute, settings: DraftSettings) -> float:
    """The free bytes of the devices that the target would be loaded on."""
    if compute.device.type != "cuda":
        return available_memory()
    return sum(
        torch.cuda.mem_get_info(gpu)[0] for gpu in (range(torch.cuda.device_count()) if settings.tp > 1 else [None])
    )


def stored_bytes(source: ModelSource) -> int:
    return sum(file.stat().st_size for file in source.weight_files())


def start_sglang(
    stack: ExitStack, job: Job[DraftSettings], run: Run, arguments: Sequence[str] = (), environment: Any = None
) -> Server:
    """Serve the target until `stack` closes."""
    settings = job.settings
    job.source.weight_files()  # fetches them
    # A rank's own device would hide the node's other GPUs from --tp.
    device = job.compute.device.type if settings.ranks > 1 else str(job.compute.device)
    arguments = ["--tp-size", str(settings.tp), "--random-seed", str(settings.seed), *arguments]
    arguments += sglang_untying(job.source, settings.trust_remote_code)
    log = run.log_file("sglang.log")
    return stack.enter_context(start_engine("sglang", job.source, device, settings, log, arguments, environment))


def tap_arguments(taps: list[int]) -> list[str]:
    """SGLang's flags for returning states. Without a drafter's path it only taps, and a cached prefix gives none."""
    tapping = ["--enable-return-aux-hidden-states", "--speculative-algorithm", "DFLASH", "--disable-radix-cache"]
    return [*tapping, "--chunked-prefill-size", "-1", "--return-aux-hidden-state-layer-ids", *map(str, taps)]


def _serve_states(stack: ExitStack, job: Job[DraftSettings], run: Run, taps: list[int]) -> list[str]:
    """The URL of an SGLang that computes states. One that is started here also has a key file and a folder for them."""
    if job.settings.server:
        return [job.settings.server]
    folder = stack.enter_context(temporary_folder(SHARED_MEMORY))
    environment = {SWITCH: str(folder), "PYTHONPATH": str(PLUGIN)}
    server = start_sglang(stack, job, run, tap_arguments(taps), environment)
    return [server.url, str(server.key_file), str(folder)]


def _states_at(address: list[str], settings: DraftSettings, config: Any) -> States:
    client, folder = connect(settings, *address[:2]), Path(address[2]) if address[2:] else None
    taps = config.dflash_config["target_layer_ids"]
    return partial(sglang_states, client, folder, taps, config.hidden_size, settings.retries)


def states_on_sglang(stack: ExitStack, job: Job[DraftSettings], run: Run, config: Any) -> States:
    return _states_at(_serve_states(stack, job, run, config.dflash_config["target_layer_ids"]), job.settings, config)


def sglang_states(
    client: Client, folder: Path | None, taps: list[int], hidden: int, retries: int, ids: list[int]
) -> Tensor:
    """Ask SGLang for the states of `ids`: [tokens, taps * hidden]. With Strop's plugin they come through `folder`."""
    request = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}, "return_hidden_states": True}

    def fetch() -> Tensor:
        name = REQUEST_PREFIX + secrets.token_hex(16)
        reply = client.post("/generate", request | ({"rid": name} if folder else {}))
        match reply:
            case {"meta_info": {"finish_reason": {"type": "abort"}}}:
                raise RequestError(f"{client.url} aborted a request for hidden states")
        if folder and (file := folder / name).exists():
            states = torch.from_numpy(np.fromfile(file, np.uint8)).view(torch.bfloat16)
            file.unlink()
            return states if len(states) % len(ids) else states.view(len(ids), -1)
        try:
            # The first entry is the prompt's rows; later ones would be those of new tokens.
            return torch.from_numpy(np.array(reply["meta_info"]["hidden_states"][0], np.float32))
        except (KeyError, IndexError, TypeError, ValueError):
            return torch.empty(0)

    states = retrying(fetch, retries)
    if states.shape != (len(ids), len(taps) * hidden):
        raise InputError(
            f"{client.url} returned hidden states of the shape {list(states.shape)} for {len(ids)} tokens and "
            f"{len(taps)} layers of width {hidden}. Start SGLang with {' '.join(tap_arguments(taps))}."
        )
    return states


def training_taps(config: Any, settings: DraftSettings) -> list[int]:
    return [*config.dflash_config["target_layer_ids"], *[FINAL_STATE] * bool(settings.distil)]


class StateCache:
    """States on disk, a file for each sequence, named by its tokens. They are in bf16, as the target is served."""

    def __init__(self, run: Run, config: Any) -> None:
        self._run, self._width, self.taps = run, config.hidden_size, training_taps(config, run.spec.settings)
        self._folder = run.checkpoint / STATES / "-".join(map(str, self.taps))

    def is_wanted(self, settings: DraftSettings, rows: int, tokens: int) -> bool:
        """Follow --cache-states, or by default cache states that are read again and take under half of the disk."""
        needed = 2 * tokens * len(self.taps) * self._width
        used = sum(file.stat().st_size for file in self._folder.glob("*/*"))
        room = shutil.disk_usage(self._run.folder).free + used
        if settings.cache_states and needed > room:
            raise InputError(
                f"The hidden states need {human_bytes(needed)} of disk, and {self._run.folder} has "
                f"{human_bytes(room)}. Add --no-cache-states, or lower --rows."
            )
        if settings.cache_states is not None:
            return settings.cache_states
        repeats = settings.total_steps(rows) > settings.steps_per_epoch(rows)
        return bool(used or repeats or settings.needs_cached_states) and needed < room / 2

    def _path(self, ids: list[int]) -> Path:
        name = hashlib.blake2b(np.array(ids, np.uint32).tobytes(), digest_size=16).hexdigest()
        return self._folder / name[:2] / f"{name}.safetensors"

    def __contains__(self, ids: list[int]) -> bool:
        return bool(load_checkpoint(self._path(ids)))

    def put(self, ids: list[int], states: Tensor) -> None:
        self._path(ids).parent.mkdir(parents=True, exist_ok=True)
        save_checkpoint(self._path(ids), {"states": states.bfloat16()})

    def get(self, ids: list[int]) -> Tensor:
        saved = load_checkpoint(self._path(ids))
        if not saved:
            raise OutsideError(f"{self._path(ids)} has gone or is damaged. The same command makes it again.")
        return saved[0]["states"]


@contextmanager
def training_states(
    job: Job[DraftSettings], run: Run, config: Any, rows: ExampleFile, validation: ExampleFile
) -> Iterator[States]:
    """Yield this rank's source of states: the cache, which the main rank fills first, or else the running target."""
    settings, cache = job.settings, StateCache(run, config)

    def serve(stack: ExitStack) -> list[str]:
        return _serve_states(stack, job, run, cache.taps) if settings.states_from == "sglang" else []

    def uncached(address: list[str], spread: bool) -> States:
        if address:
            return _states_at(address, settings, config)
        return load_target(job.source, settings, cache.taps, job.compute, spread).states

    def fill_cache() -> None:
        if all(example.ids[:-1] in cache for part in (validation, rows) for example in part):
            return
        with ExitStack() as stack:
            states = uncached(serve(stack), spread=True)
            for part in (rows, validation):
                for example in track(part, "Hidden states"):
                    if example.ids[:-1] not in cache:
                        cache.put(example.ids[:-1], states(example.ids[:-1]))

    tokens = int(rows.lengths().sum() + validation.lengths().sum())
    if on_main_rank(lambda: cache.is_wanted(settings, len(rows), tokens)):
        on_main_rank(fill_cache)
        free_memory()
        yield cache.get
    elif settings.needs_cached_states:
        raise InputError(UNREACHABLE_STATES)
    else:
        with ExitStack() as stack:
            yield uncached(on_main_rank(lambda: serve(stack)), spread=False)
            barrier()  # the main rank's SGLang must outlast every rank's requests
