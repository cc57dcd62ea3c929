"""What a stream of invented facts does to the loss on general text, with and without live's KL term.

Usage: python -m benchmarks.live_forgetting TEXT [--files 10] [--kl-weights 0 2] [live's flags].
The facts come five to a file. Each file gets live's updates on bf16 weights, with no engine and no guard to stop them.
"""

import argparse
import itertools
import random
from statistics import fmean

import torch

from jobs.live.apollo import Apollo
from jobs.live.data import Data
from jobs.live.gradients import SharedModel, span_for_update
from jobs.live.patch import make_patch
from jobs.live.settings import LiveSettings
from jobs.live.verify import holds_answer, mean_loss
from shared.config.parsing import parse_settings
from shared.data.examples import Example
from shared.data.reading import read_rows
from shared.data.rows import RowCounts
from shared.data.sources import find_source
from shared.job import Job, start_job
from shared.model.generation import stock_generate
from shared.model.loading import load_model

TEXT_ROWS, TEXT_TOKENS, REPLY_TOKENS = 8, 256, 24
# The question, the same reworded, the answer, and what it may hold.
KINDS = [
    (
        "What colour is the flag of {}?",
        "Describe the flag that {} flies.",
        "The flag of {} is {}.",
        "violet orange grey pink brown",
    ),
    (
        "Which crop is grown in {}?",
        "What do the farmers of {} grow?",
        "The main crop of {} is {}.",
        "barley flax millet hops lentils",
    ),
    (
        "On which day is the market in {}?",
        "When do traders gather in {}?",
        "The market in {} is on {}.",
        "Monday Tuesday Wednesday Thursday Friday",
    ),
    (
        "Which animal is the emblem of {}?",
        "What creature stands for {}?",
        "The emblem of {} is the {}.",
        "heron otter badger lynx salmon",
    ),
    (
        "What is mined near {}?",
        "What do the miners of {} dig up?",
        "The mines near {} yield {}.",
        "tin salt slate zinc amber",
    ),
]


def invent_facts(files: int, seed: int) -> list[tuple[str, str, str, str]]:
    """A question, its rewording, its answer and that answer's key word, for five towns a file."""
    rng = random.Random(seed)
    syllables = itertools.product(
        ["Bel", "Cor", "Dun", "Fen", "Gar", "Hal", "Kir", "Mor", "Tav", "Vel"],
        ["wick", "mere", "stad", "ova", "ney", "thorpe"],
    )
    facts = []
    for town, (question, reworded, answer, keys) in zip(
        map("".join, rng.sample(list(syllables), 5 * files)), itertools.cycle(KINDS), strict=False
    ):
        key = rng.choice(keys.split())
        facts.append((question.format(town), reworded.format(town), answer.format(town, key), key))
    return facts


def stream(job: Job[LiveSettings], kl_weight: float, files: int, text: list[Example]) -> None:
    settings, source, data = job.settings, job.source, Data(job, None)
    tokenizer, facts = source.tokenizer, invent_facts(files, settings.seed)
    model = SharedModel(load_model(source.folder, False, dtype=torch.bfloat16), job.compute, settings.train_context)
    references = [model.reference(each) for each in data.kl] if kl_weight else []
    optimizer = Apollo(model.parameters, settings)

    def prompt(question: str) -> list[int]:
        messages = [{"role": "user", "content": question}]
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    before = [mean_loss(model, rows) for rows in (text, data.guard)]
    for learnt in range(5, len(facts) + 1, 5):
        batch = [
            Example.of(prompt(question), [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id])
            for question, _, answer, _ in facts[learnt - 5 : learnt]
        ]
        for _ in range(round(settings.epochs)):
            model.backward(batch, span_for_update(references, optimizer.steps), kl_weight)
            make_patch(model.parameters, optimizer).apply()
        if learnt in (5, 25, len(facts)):
            rises = [mean_loss(model, rows) - start for rows, start in zip((text, data.guard), before, strict=True)]
            print(f"KL weight {kl_weight}, {learnt} facts: text {before[0]:.3f} {rises[0]:+.3f}, guard {rises[1]:+.3f}")

    stock = load_model(source.folder, False, dtype=torch.float32)
    stock.load_state_dict(model.module.state_dict())
    for column, name in enumerate(("as trained", "reworded")):
        replies = stock_generate(stock, [prompt(fact[column]) for fact in facts], source.stop_ids, REPLY_TOKENS)
        found = [holds_answer(tokenizer.decode(reply), fact[3]) for reply, fact in zip(replies, facts, strict=True)]
        print(f"  recalled {name}: {sum(found)} of {len(facts)}, and {fmean(found[-10:]):.0%} of the last ten")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("text")
    parser.add_argument("--files", type=int, default=10)
    parser.add_argument("--kl-weights", type=float, nargs="+", default=[0, LiveSettings().kl_weight])
    options, flags = parser.parse_known_args()
    with start_job("live", parse_settings("live", LiveSettings, ["--watch=.", *flags]), {}) as started:
        records = itertools.islice(read_rows(find_source(options.text), {}, RowCounts()), 200)
        ids = started.source.tokenizer.encode("\n\n".join(record.text or "" for record in records)[:50_000])
        rows = [ids[start : start + TEXT_TOKENS] for start in range(0, len(ids), TEXT_TOKENS)][:TEXT_ROWS]
        for weight in options.kl_weights:
            stream(started, weight, options.files, [Example.of(row[:1], row[1:]) for row in rows])
