"""The check `server`: the target scores a few of the server's greedy answers, before any row is asked for."""

from dataclasses import asdict

import torch
from torch import Tensor

from jobs.draft.answers import Turn
from jobs.draft.settings import DraftSettings
from jobs.draft.target import load_target, room_for_target
from shared.data.encoder import decode
from shared.errors import InputError
from shared.files import read_checked_json, write_checked_json
from shared.job import Job
from shared.logs import logger, track
from shared.model.devices import Compute
from shared.model.generation import Decoder
from shared.model.loading import ModelSource, empty_model
from shared.run.report import Check, human_bytes
from shared.run.run import Run

PROBE_ROWS, PROBE_TOKENS = 16, 32
_RECORD = "server.json"  # in the checkpoint folder
# In nats. The floor makes many near misses count, and the ceiling keeps a few retokenised words from deciding.
_TIE, _LEAST_MISS, _WORST_MISS = 0.05, 0.4, 4.0
_MEMORY_SHARE = 0.8


def check_server(job: Job[DraftSettings], run: Run, turns: list[Turn], name: str, is_named: bool) -> None:
    """Refuse a server whose greedy `turns` are not the target's, and record the check.

    Where the target cannot be loaded, only a model that the user has named exactly is taken, and the check is skipped.
    """
    settings = job.settings
    try:
        target = load_target(job.source, settings, (), _room_for_target(job))
    except InputError as error:
        if not is_named:
            raise InputError(
                f"The server calls its model {name}, and its answers cannot be compared with --model here: {error} "
                f"If it is the same model, add --served-model {name}."
            ) from error
        check = Check("server", "skipped", f"only the name {name} says that the server has --model: {error}")
        logger.warning(f"Not checked: {check.detail}")
    else:
        gap = _mean_gap(target, turns, job.source, settings)
        detail = "nats a token by which the server's greedy answers fall short of the target's own choice"
        check = Check.at_most("server", gap, settings.max_server_gap, detail)
    if check.status == "failed":
        raise InputError(
            f"The server's {name} does not answer as --model does: its greedy tokens fall short of that model's choice "
            f"by {check.value:.2f} nats on average, and --max-server-gap is {check.limit}. Serve --model, or name it "
            "with --served-model. Raise the limit only for a coarsely quantised copy of the same model."
        )
    # Answers that were taken unchecked stay in the run, so a later pass does not replace that record.
    if all(earlier.status != "skipped" for earlier in recorded_checks(run)):
        write_checked_json(run.checkpoint / _RECORD, asdict(check))


def recorded_checks(run: Run) -> list[Check]:
    fields = read_checked_json(run.checkpoint / _RECORD)
    return [Check(**fields)] if fields else []


def _room_for_target(job: Job[DraftSettings]) -> Compute:
    """The job's own device if the target fits, or else the CPU in bf16: the server may be filling the GPUs."""
    parameters = empty_model(job.source.config, job.settings.trust_remote_code).num_parameters()
    for compute in (job.compute, Compute(torch.device("cpu"), torch.bfloat16)):
        free_bytes = room_for_target(compute, job.settings)
        if parameters * compute.dtype.itemsize <= _MEMORY_SHARE * free_bytes:
            return compute
    raise InputError(f"its weights take {human_bytes(2 * parameters)}, and {human_bytes(free_bytes)} are free.")


def _mean_gap(target: Decoder, turns: list[Turn], source: ModelSource, settings: DraftSettings) -> float:
    gaps = [shortfalls(target, turn) for turn in track(turns, "Comparing the server with the target")]
    if torch.cat(gaps).mean() > settings.max_server_gap:
        # Text that is tokenised afresh may split otherwise than the target wrote it, so compare that as text.
        room = min(PROBE_TOKENS, settings.max_new_tokens)
        for turn, gap in zip(turns, gaps, strict=True):
            if turn.retokenised and gap.any():
                [own], _ = target.generate([turn.prompt], [room], source.stop_ids, 0, 0)
                gap *= _spelling(source, own) != _spelling(source, turn.answer)
    return torch.cat(gaps).mean().item()


def shortfalls(target: Decoder, turn: Turn) -> Tensor:
    """For each token of the answer, how far its log-probability lies below the best; 0 at a tie."""
    ids = torch.tensor(turn.prompt + turn.answer, device=target.device)
    logits = target.run(ids[None, :-1], keep=len(turn.answer))[0][0].float()
    gaps = logits.amax(1) - logits.gather(1, ids[len(turn.prompt) :, None])[:, 0]
    return torch.where(gaps <= _TIE, 0, gaps.clamp(_LEAST_MISS, _WORST_MISS))


def _spelling(source: ModelSource, ids: list[int]) -> str:
    """The text without what servers trim or lose: spaces, and bytes that make no character."""
    return "".join(decode(source.tokenizer, ids).replace("\ufffd", "").split())
