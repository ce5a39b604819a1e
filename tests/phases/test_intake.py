import pytest

from phases import Config, InvalidInputError, Loop, SamplingParams
from phases.scheduling.intake import new_request, request_seed
from phases.toy import ToyExecutor

CONFIG = Config(max_context=10, pages=2, page_size=4, eos_token_ids={0})
PLAIN = SamplingParams()


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], PLAIN, "empty"),
        ([1] * 10, PLAIN, "10 tokens, but the context holds 10"),
        ([1] * 8, PLAIN, "8 tokens, but the KV pool holds 8"),
        ([12], PLAIN, "in the prompt .* from 0 to 11"),
        ([-1], PLAIN, "in the prompt"),
        ([1.0], PLAIN, "in the prompt"),
        ([1], {"max_tokens": 1}, "not dict"),
        ([1], SamplingParams(stop_token_ids=[12]), "stop_token_ids"),
        ([1], SamplingParams(logit_bias={12: 1}), "logit_bias"),
        ([1], SamplingParams(prediction=[0, 12]), "prediction"),
        ([1], SamplingParams(min_tokens=1, stop_token_ids=list(range(1, 12))), "cannot be met"),
        ([1], SamplingParams(stop="a"), "need a tokenizer"),
    ],
)
def test_one_bad_request_refuses_its_whole_list(prompt, params, message):
    loop = Loop(ToyExecutor(CONFIG), CONFIG)
    with pytest.raises(InvalidInputError, match=message):
        loop.submit_all([([1], PLAIN), (prompt, params)])
    assert not loop.busy


@pytest.mark.parametrize(("max_tokens", "pages", "limit"), [(3, 9, 5), (None, 9, 10), (None, 2, 8)])
def test_the_limit_is_the_least_of_tokens_context_and_pool(max_tokens, pages, limit):
    config = Config(max_context=10, pages=pages, page_size=4)
    assert new_request(0, [1, 2], SamplingParams(max_tokens=max_tokens), config, None).limit == limit


def test_the_callers_prompt_is_left_alone():
    prompt, loop = [1, 2], Loop(ToyExecutor(CONFIG), CONFIG)
    loop.submit(prompt, PLAIN)
    assert loop.step()[0].token_ids
    assert prompt == [1, 2]


def test_a_requests_seed_covers_the_users_seed_and_every_token_of_the_prompt():
    prompts = [1], [2], [1, 0], [0, 1], [1, 2], [2, 1], [1] * 99, [1] * 98 + [2], [2] + [1] * 98
    options = [SamplingParams(temperature=1, seed=seed) for seed in (0, 1, 2, -2, 2**63, 2**64 - 1)]
    seeds = [request_seed(prompt, params) for prompt in prompts for params in options]
    assert len(set(seeds)) == len(seeds)


def test_a_requests_seed_is_the_same_in_every_process_and_release():
    assert request_seed([1, 2], SamplingParams(temperature=1, seed=1)) == 6765351965625244492


@pytest.mark.parametrize("wrong", [True, 1.0, "1", None, -1, 12])
@pytest.mark.parametrize("place", [0, 5, 9])
def test_one_wrong_id_among_right_ones_is_named(wrong, place):
    ids, loop = [*[1] * place, wrong, *[1] * (9 - place)], Loop(ToyExecutor(CONFIG), CONFIG)
    with pytest.raises(InvalidInputError, match=f"in prediction .* not {wrong!r}"):
        loop.submit([1], SamplingParams(prediction=ids))
    with pytest.raises(InvalidInputError, match=f"in the prompt .* not {wrong!r}"):
        loop.submit(ids[max(0, place - 1) : place + 2], PLAIN)
