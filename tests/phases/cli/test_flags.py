import pytest

from phases.cli.flags import as_flags

NAMES = ("kv_tokens", "max_batch", "quantize", "draft_quantize", "backend", "draft", "model")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("lower kv_tokens or max_batch.", "lower --kv-tokens or --max-batch."),
        ("backend='auto' took the cpu back end", "--backend auto took the cpu back end"),
        ('try quantize="int8", or draft=None', "try --quantize int8, or --draft none"),
        ("draft_quantize must be 'int8'", "--draft-quantize must be 'int8'"),
        ("quantize must be 'int8'", "--quantize must be 'int8'"),
        ("set quantize to int8", "set --quantize to int8"),
        ("give its path as `draft`", "give its path as --draft"),
        ("a draft head is no whole model", None),
        ("--kv-tokens and --draft must stay", None),
        ("no model at 'kv_tokens', runs/max_batch or max_batch.json", None),
        ("num_hidden_layers=2 is not supported", None),
    ],
)
def test_only_arguments_become_flags(message, expected):
    assert as_flags(message, NAMES) == (expected or message)
