import pytest

from executor.cli.prompts_file import read_prompts
from phases import InvalidInputError


def test_a_prompts_file_as_people_save_it(tmp_path):
    path = tmp_path / "p.jsonl"
    first = '\ufeff{"Prompt": "é\u2028x", "TASK": "t", " Top_P": 0.5, "seed": null, "metadata": {"a": 1}}'
    path.write_bytes(
        f'{first}\r\n\r\n  \r\n{{"messages": [{{"role": "User "}}], "system": ""}}\r\n[1, 2]'.encode()
    )
    assert [(p.content, p.task, p.system, p.sampling) for p in read_prompts(path)] == [
        ("é\u2028x", "t", None, {"top_p": 0.5}),
        ([{"role": "user"}], "all", None, {}),
        ([1, 2], "all", None, {}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'"a"\n\n{"prompt": ', "line 3: not valid JSON"),
        (b'{"text": "a"}', 'line 1: expected either "prompt"'),
        (b'{"prompt": 5}', 'line 1: expected text or token ids as "prompt"'),
        (
            b'{"prompt": "a", "temprature": 1}',
            "line 1: unknown field 'temprature': did you mean .temperature",
        ),
        (
            b'{"prompt": "a", "answer": 1}',
            "line 1: unknown field 'answer': put your own data under .metadata",
        ),
        (b'{"prompt": "a", "logits_processors": []}', "unknown field 'logits_processors'"),
        (b'{"prompt": "a", "system": ["b"]}', 'line 1: expected text as "system"'),
        (b'{"prompt": "a", "id": true}', 'as "id", not True'),
        (b'{"prompt": "a", "Prompt": "b"}', "'prompt' is given twice"),
        (b"[" * 100_000, "line 1: not valid JSON"),
        ('"a"'.encode("utf-16"), "not UTF-8"),
        (b"\n", "holds no prompts"),
    ],
    ids=range(12),
)
def test_a_malformed_prompts_file_is_explained(tmp_path, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        read_prompts(tmp_path / "p.jsonl")
