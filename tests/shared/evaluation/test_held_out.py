from contextlib import nullcontext
from types import SimpleNamespace

from shared.data.encoder import Encoder
from shared.data.rows import Row
from shared.data.template_probes import turn
from shared.evaluation.held_out import HeldOutAccuracy, HeldOutRows
from shared.evaluation.in_torch import TransformersTokenizer
from shared.evaluation.local import LocalModel
from shared.evaluation.settings import HeldOutAccuracySettings
from shared.model.tiny import tiny_tokenizer
from tests.helpers import CPU


def test_only_a_model_that_reasons_gets_the_room_for_it():
    tokenizer, rooms = tiny_tokenizer(), []
    tokenizer.chat_template += "{# it has a place for <think> and </think> #}"
    scripts = {"ramble": "word " * 900, "reason": f"<think>{'word ' * 99}</think>yes<|im_end|>"}

    def generate(prompts, room, _):
        rooms.append((len(prompts), room > 2048))
        asked = [next(name for name in scripts if name in tokenizer.decode(prompt)) for prompt in prompts]
        return [tokenizer.encode(scripts[name])[:room] for name in asked]

    runtime = SimpleNamespace(generate=generate)
    model = LocalModel("", TransformersTokenizer(Encoder(tokenizer, 512)), [2], 4096, lambda: nullcontext(runtime))
    rows = [Row("", [turn("user", name), turn("assistant", "yes")]) for name in scripts]
    accuracy = HeldOutAccuracy(HeldOutAccuracySettings(), HeldOutRows("exact", [], rows), model, CPU)
    assert accuracy.metric.score(accuracy.questions, accuracy.replies(model, "")) == [False, True]
    assert rooms == [(2, False), (1, True)]
