import pytest
import torch

from page_files import DAMAGE, page_files
from systems import linux_only
from tightkv import SnapshotError
from tightkv._measure.quality.stepping import stepping
from tightkv.transformers import ModelStore, TightCache
from tightkv.transformers._keyword import passing
from tiny_models import long_model, random_ids

PROMPT, ANSWER = random_ids(6020).split(6000, dim=1)


@pytest.fixture
def model():
    return long_model()


def having_read(model, **options):
    cache = TightCache(model, **options)
    model(PROMPT, **passing(cache))
    return cache


def decoded(model, cache):
    return torch.cat([model(token, **passing(cache)).logits for token in ANSWER.split(1, 1)], 1)


def test_it_is_off_by_default_and_a_larger_share_is_nearer(model):
    whole = decoded(model, having_read(model))
    distances = [
        (decoded(model, having_read(model, working_set=share)) - whole).norm()
        for share in (1, 0.9, 0.1)
    ]
    assert 0 == distances[0] < distances[1] < distances[2]


def test_the_measurements_way_of_stepping_is_decoding(model):
    cache = having_read(model, format="exact", working_set=0.1)
    at_once = model(ANSWER, **passing(stepping(cache))).logits
    torch.testing.assert_close(at_once, decoded(model, cache), atol=1e-4, rtol=0)


def test_with_a_store_pages_leave_memory_and_the_answer_stays(model, tmp_path):
    def answer(**options):
        cache = TightCache(model, format="exact", working_set=0.1, **options)
        tokens = model.generate(PROMPT, max_new_tokens=20, do_sample=False, **passing(cache))
        return tokens.tolist(), cache

    # A hit chooses its pages from fewer tokens than a miss does, so each has its own answer.
    in_memory = ModelStore(model, format="exact", working_set=0.1)
    whole = answer()[1].stats().bytes
    for _ in "miss", "hit":
        tokens, cache = answer(store=tmp_path)
        assert tokens == answer(store=in_memory)[0]
        assert cache.stats().bytes < 0.75 * whole


@linux_only
def test_a_damaged_page_fails_the_call_and_leaves_the_rows_as_they_were(model, tmp_path):
    cache = having_read(model, working_set=0.1, page_folder=tmp_path)
    DAMAGE["damaged"](*page_files(tmp_path))
    with pytest.raises(SnapshotError, match="damaged"):
        model(ANSWER, **passing(cache))
    assert cache.get_seq_length() == PROMPT.shape[1]
