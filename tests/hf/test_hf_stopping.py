"""`generate` ends at the same token on all replicas."""

import pytest
import torch
from harness import run
from hf_models import IDS, line, tiny, transformers

import poptorch_shard as ps


def generated(model, **options):
    return model.generate(IDS, **{"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, **options})


def make():
    torch.manual_seed(0)
    return tiny("llama").eval()


@pytest.mark.parametrize("beams", [1, 2])
def test_one_replicas_clock_or_criterion_stops_all(beams):
    def after_three(ids, scores, **_):
        return torch.full((len(ids),), ids.shape[1] >= IDS.shape[1] + 3)

    late, cancelled = {"max_time": 0.0}, {"stopping_criteria": transformers.StoppingCriteriaList([after_three])}

    def body(group):
        model = ps.parallelize(make(), line())
        clock = generated(model, num_beams=beams, max_time=0.0 if group.rank == 1 else 1e6)
        return clock.tolist(), generated(model, num_beams=beams, **(cancelled if group.rank == 2 else {})).tolist()

    expected = tuple(generated(make(), num_beams=beams, **options).tolist() for options in (late, cancelled))
    assert [len(rows[0]) - IDS.shape[1] for rows in expected] == [1, 3]
    assert run(body, 3) == [expected] * 3
