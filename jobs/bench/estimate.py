"""`--dry-run`: the cells that would be timed, and the memory that the run needs."""

from jobs.bench.data import ATTRIBUTION_ROWS, Data
from jobs.bench.model import head_dim
from jobs.bench.settings import BenchSettings
from jobs.bench.tasks import TASKS
from jobs.bench.timing import prefill_bytes
from jobs.bench.verify import gate_length
from shared.model.devices import Compute
from shared.model.loading import empty_model
from shared.model.losses import LOGITS_AT_ONCE
from shared.model.needs import LIBRARY_BYTES, Needs, add_needs
from shared.run.report import Report, human_bytes


def estimate(settings: BenchSettings, data: Data, compute: Compute) -> Report:
    config = data.source.config
    batch, prefix = max(settings.batch_sizes), max(settings.prefix_lengths)
    weights = empty_model(config, settings.trust_remote_code).num_parameters()
    head = config.vocab_size * config.hidden_size
    cached = 2 * batch * data.dense.slots(prefix + settings.decode_steps) * head_dim(config)
    attributed = data.attribution_length * (settings.scoring == "attribution" and not settings.plan)
    trains = settings.heal_steps or (settings.scoring == "gates" and not settings.plan)
    trained = data.train_length if trains else attributed  # tokens of a row with gradients

    # Tokens of forward passes: the gate, scoring, healing, quality and the timed prefills.
    plans = len(settings.global_heads or [0])
    timed = (2 + plans) * (settings.warmup + settings.repeats)
    steps = plans * (settings.heal_steps or 0) + settings.gate_steps * (settings.scoring == "gates")
    tokens = 8 * (1 + plans) * gate_length(data.dense) + 2 * data.length + 4 * steps * data.train_length
    tokens += 2 * settings.quality_rows * data.length * (1 + plans * (1 + settings.random_plans))
    tokens += len(TASKS) * settings.task_rows * sum(settings.task_lengths or [3 * data.length // 2]) * (1 + plans)
    tokens += 4 * ATTRIBUTION_ROWS * attributed
    tokens += timed * sum(settings.prefix_lengths) * sum(settings.batch_sizes)
    decoded = timed * len(settings.prefix_lengths) * len(settings.batch_sizes) * settings.decode_steps

    def needs(where: Compute) -> Needs:
        itemsize, device = where.dtype.itemsize, where.device.type
        copies = 2 if device == "cpu" else 1  # the second is laid out for decoding
        # The gate is in fp32, on two rows. A GPU upcasts one weight at a time, in a graph's memory too.
        gate = 4 * copies * weights if device == "cpu" else itemsize * weights + 2 * 4 * head
        gate += 4 * 2 * gate_length(data.dense) * config.vocab_size
        timing = itemsize * (copies * weights + cached)
        timing += prefill_bytes(config, batch, min(prefix, settings.prefill_chunk or prefix), itemsize)
        layers = 1 if settings.recompute or (device == "cuda" and not trains) else config.num_hidden_layers
        activations = 2 * prefill_bytes(config, layers, trained, itemsize)
        training = itemsize * weights + activations + 16 * LOGITS_AT_ONCE[device] if trained else 0
        healed = 2 * weights * settings.writes_models  # merged on the host, and saved for each plan
        memory = LIBRARY_BYTES[device] + max(gate, timing, training)
        return Needs(memory, healed, healed * plans, 2 * weights * tokens, itemsize * weights * decoded)

    cells = len(settings.prefix_lengths) * len(settings.batch_sizes)
    kv_bytes = cached * compute.dtype.itemsize
    note = f"Would time {cells} cells. The largest has a dense cache of {human_bytes(kv_bytes)}."
    report = Report({"dense_kv_bytes": kv_bytes}, notes=[note])
    add_needs(report, needs, compute, data.source.download_bytes(weights))
    return report
