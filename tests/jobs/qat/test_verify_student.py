from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.qat.gguf import container
from jobs.qat.gguf.container import Value
from jobs.qat.gguf.converter import find_layout
from jobs.qat.verify_student import check_match
from shared.errors import InputError
from shared.model.loading import open_model

SCALARS = st.integers() | st.floats() | st.booleans() | st.text(max_size=4)
KEYS = ["general.architecture", "llama.block_count", "llama.attention.head_count_kv", "llama.rope.scaling.type"]


@pytest.fixture(scope="module")
def match(finished_qat, narrow_model):
    file, teacher = container.read(finished_qat / "model.gguf"), open_model(str(narrow_model()))
    layout = find_layout(teacher)

    def match(values):
        metadata = file.metadata | {key: Value(item, b"") for key, item in values.items()}
        check_match(replace(file, metadata=metadata), teacher, layout)

    match({})
    return match


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(KEYS), (SCALARS | st.lists(SCALARS, max_size=2)).filter(lambda item: item not in (2, "none")))
def test_a_value_of_any_type_that_differs_is_named(match, key, item):
    with pytest.raises(InputError, match=f"does not match .*its {key} is"):
        match({key: item})


def test_a_negative_count_of_spare_blocks_hides_no_missing_layer(match):
    with pytest.raises(InputError, match="block_count is 1, and the teacher's is 2"):
        match({"llama.nextn_predict_layers": -1, "llama.block_count": 1})
