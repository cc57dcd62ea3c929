"""A ticket router that a tiny model learns in a second."""

import csv
import itertools

TOPICS = {"refund": "billing", "crash": "technical", "parcel": "shipping"}
LEARNING = {"max_steps": 60, "lr": 1e-2, "batch_size": 8, "eval_share": 0.25, "eval_every": 60}


def ticket_rows(count=96):
    topics = itertools.islice(itertools.cycle(TOPICS), count)
    return [{"prompt": f"{number} {topic}", "answer": TOPICS[topic]} for number, topic in enumerate(topics)]


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path
