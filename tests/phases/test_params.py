import math

import pytest

from phases import InvalidInputError, SamplingParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0),
        ("max_tokens", 1.5),
        ("max_tokens", True),
        ("min_tokens", 257),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", 10**400),
        ("temperature", "1"),
        ("top_k", -2),
        ("top_p", 0),
        ("min_p", 1.1),
        ("seed", 2**64),
        ("stop", [""]),
        ("stop", [1]),
        ("stop", ["a"] * 65),
        ("stop_token_ids", 3),
        ("stop_token_ids", [-1]),
        ("ignore_eos", "no"),
        ("repetition_penalty", 0),
        ("frequency_penalty", 2.1),
        ("presence_penalty", -2.1),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {"1": 1}),
        ("logprobs", 21),
        ("speculate", None),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(InvalidInputError, match=name.removesuffix("s").replace("_", ".")):
        SamplingParams(**{name: value})


def test_one_stop_string_is_not_a_list_of_characters():
    assert SamplingParams(stop="end").stop == ("end",)


def test_options_do_not_change_with_the_callers_containers():
    stop, bias = ["a"], {1: 2}
    params = SamplingParams(stop=stop, logit_bias=bias)
    stop.clear(), bias.clear()
    assert (params.stop, params.logit_bias) == (("a",), {1: 2.0})


@pytest.mark.parametrize(("temperature", "greedy"), [(0, True), (1e-30, True), (0.01, False)])
def test_a_vanishing_temperature_is_greedy(temperature, greedy):
    assert SamplingParams(temperature=temperature).greedy is greedy
