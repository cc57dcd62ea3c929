"""What the file answers to held-out prompts, beside the teacher: its accuracy, and a few samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jobs.qat.data import encoder_of
from jobs.qat.generation import assembled, decoding
from jobs.qat.gguf.container import Gguf
from jobs.qat.gguf.types import PQ2_0
from jobs.qat.models import Student
from jobs.qat.network import Network
from jobs.qat.plan import Plan
from jobs.qat.settings import QatSettings
from jobs.qat.stock import Stock
from shared.data.encoder import decode
from shared.data.examples import Example
from shared.evaluation.held_out import HeldOutAccuracy
from shared.evaluation.in_llama_cpp import in_llama_cpp
from shared.evaluation.in_torch import in_memory
from shared.evaluation.local import LocalModel
from shared.job import Job
from shared.logs import logger
from shared.run.report import Report, Table

_BROKEN_BY = ("written", "values", "llama_cpp")  # after these checks fail, the file may not be able to generate


def add_answers_of_file(
    report: Report,
    job: Job[QatSettings],
    plan: Plan,
    stock: Stock,
    file: Gguf,
    held_out: list[Example],
    accuracy: HeldOutAccuracy,
) -> None:
    if any(check.name in _BROKEN_BY and check.status == "failed" for check in report.checks):
        return
    student, before, after = Student(file, job.source.config, plan.layout, job.compute), [], []
    if accuracy.questions:
        with _in_torch(job, stock.teacher, stock.cache) as model:
            before = accuracy.replies(model, "The teacher is scored")
        with _as_consumer(job, student, stock) as model:
            after = accuracy.replies(model, "The file is scored")
    accuracy.add_to(report, before, after, ("teacher", "this file"))
    if job.settings.samples:
        report.tables.append(_samples(job, [stock.teacher, student], held_out[: job.settings.samples], stock.cache))


@contextmanager
def _in_torch(job: Job[QatSettings], network: Network, scratch: Path) -> Iterator[LocalModel]:
    with assembled(network, scratch) as model, network.compute.autocast():
        yield in_memory(model, network.config, encoder_of(job), job.source.stop_ids)
    network.release_head()


@contextmanager
def _as_consumer(job: Job[QatSettings], student: Student, stock: Stock) -> Iterator[LocalModel]:
    """In llama.cpp, unless that lacks the file's type, or would take hours on the CPU beside a GPU."""
    python, file = stock.llama_cpp(), student.file
    if (
        isinstance(python, str)
        or job.compute.device.type == "cuda"
        or any(x.type == PQ2_0 for x in file.specs.values())
    ):
        with _in_torch(job, student, stock.cache) as model:
            yield model
    else:
        with in_llama_cpp(python, file.path, encoder_of(job).options) as (model, _):
            yield model


def _samples(job: Job[QatSettings], networks: list[Network], examples: list[Example], scratch: Path) -> Table:
    logger.info("Writing sample answers")
    settings, source = job.settings, job.source
    prompts = [example.generation_prompt for example in examples]
    limits = [max(1, min(settings.sample_tokens, source.config.max_position_embeddings - len(ids))) for ids in prompts]
    columns = [prompts, [example.first_answer if len(example.prompt) > 1 else [] for example in examples]]
    for network in networks:
        with decoding(network, scratch) as decoder:
            columns.append(decoder.generate(prompts, limits, source.stop_ids, temperature=0, seed=0)[0])
        network.release_head()
    rows = [[decode(source.tokenizer, ids) for ids in row] for row in zip(*columns, strict=True)]
    return Table("Greedy answers to held-out prompts", ["prompt", "expected", "teacher", "this file"], rows)
