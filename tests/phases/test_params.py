import copy
import math
import pickle
from fractions import Fraction

import attrs
import pytest

from phases import InvalidInputError, PureProcessor, SamplingParams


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
        ("logits_processors", [3]),
        ("prediction", [1, 2.0]),
        ("prediction", [1, True]),
        ("prediction", [1, -1]),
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


@pytest.mark.parametrize("name", attrs.fields_dict(SamplingParams))
@pytest.mark.parametrize("digits", [400, 5000])
def test_a_huge_number_is_refused_wherever_it_stands(name, digits):
    value = 10**digits
    with pytest.raises(InvalidInputError):
        SamplingParams(**{"max_tokens": None, name: [value] * 99 if name == "json_schema" else value})


@pytest.mark.parametrize(
    ("options", "temperature"),
    [
        ({}, 0),
        ({"top_p": 0.95}, 1),
        ({"top_k": 5}, 1),
        ({"min_p": 0.1}, 1),
        ({"top_p": 0.95, "temperature": None}, 1),
        ({"top_p": 0.95, "temperature": 0}, 0),
        ({"top_p": 0.95, "temperature": 0.5}, 0.5),
        ({"top_p": 1, "top_k": -1, "min_p": 0}, 0),
    ],
)
def test_a_filter_without_a_temperature_samples_at_1(options, temperature):
    default = pickle.loads(pickle.dumps(SamplingParams()))
    for params in (SamplingParams(**options), attrs.evolve(default, **options)):
        assert (params.temperature, params.greedy) == (temperature, temperature == 0)
        assert attrs.evolve(params, max_tokens=3).temperature == temperature


def test_a_seed_of_minus_1_is_no_seed():
    assert [SamplingParams(seed=seed).seed for seed in (-2, -1, 0)] == [-2, None, 0]


def test_numbers_are_stored_as_plain_ones():
    params = SamplingParams(temperature=Fraction(1, 2), top_p=Fraction(1, 4), presence_penalty=1)
    assert {type(params.temperature), type(params.top_p), type(params.presence_penalty)} == {float}


@pytest.mark.parametrize(
    "change",
    [
        lambda bias: bias.__setitem__(3, 1),
        lambda bias: bias.__delitem__(1),
        lambda bias: bias.__ior__({3: 1}),
        lambda bias: bias.clear(),
        lambda bias: bias.pop(1),
        lambda bias: bias.popitem(),
        lambda bias: bias.setdefault(3, 1),
        lambda bias: bias.update({3: 1}),
    ],
)
def test_a_bias_cannot_be_changed_even_in_a_copy_of_the_options(change):
    params = SamplingParams(logit_bias={1: 2}, logits_processors=[PureProcessor(max)])
    for other in (params, pickle.loads(pickle.dumps(params)), copy.deepcopy(params), attrs.evolve(params)):
        with pytest.raises(TypeError, match="cannot be changed"):
            change(other.logit_bias)
        assert (other, hash(other), other.logit_bias) == (params, hash(params), {1: 2})


def test_only_pure_processors_allow_speculation():
    lists = [], [PureProcessor(max)], [PureProcessor(max), min]
    assert [SamplingParams(logits_processors=own).may_speculate for own in lists] == [True, True, False]
    assert not SamplingParams(speculate=False).may_speculate
    with pytest.raises(InvalidInputError, match="takes a function"):
        PureProcessor(3)


@pytest.mark.parametrize(("properties", "may_speculate"), [(128, True), (129, False)])
def test_a_very_wide_schema_does_not_speculate(properties, may_speculate):
    params = SamplingParams(json_schema={"items": {"properties": dict.fromkeys(range(properties), True)}})
    assert params.may_speculate == pickle.loads(pickle.dumps(params)).may_speculate == may_speculate
