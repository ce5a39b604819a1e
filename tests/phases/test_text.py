import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phases import InvalidInputError
from phases.host.text import TextStream, Vocabulary


def from_bytes(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


class Bytes(Vocabulary):
    """Ids below 256 are bytes, and 256 is special."""

    def __init__(self):
        self.special_ids = {"<end>": 256}

    def token_bytes(self, token, *, first=False):
        return bytes([token]) if token < 256 else b""


@pytest.fixture(params=[from_bytes, Bytes()], ids=["function", "vocabulary"], scope="module")
def decode(request):
    return request.param


def stream_of(decode, stops):
    return TextStream.after([], decode, stops)


def push_all(stream, text, may_stop=True):
    return [stream.push(byte, may_stop=may_stop) for byte in text.encode()]


def test_a_character_is_shown_once_it_is_whole(decode):
    pieces = [piece for piece, _ in push_all(stream_of(decode, ()), "a€😀")]
    assert pieces == ["a", "", "", "€", "", "", "", "😀"]


def test_the_start_of_a_stop_string_is_held_until_it_is_settled(decode):
    pushed = push_all(stream_of(decode, ("<e>",)), "<a<<e>")
    assert pushed == [("", False), ("<a", False), ("", False), ("<", False), ("", False), ("", True)]


def test_the_stop_string_that_starts_first_wins(decode):
    assert push_all(stream_of(decode, ("b", "ab")), "ab")[-1] == ("", True)


def test_a_stop_string_that_came_too_early_is_text_and_does_not_count_later(decode):
    stream = stream_of(decode, ("ab", "abcd"))
    pushed = push_all(stream, "ab", may_stop=False) + push_all(stream, "cx")
    assert "".join(piece for piece, _ in pushed) == "abcx"
    assert not any(stopped for _, stopped in pushed)


@pytest.mark.parametrize(("tokens", "rest"), [(b"x<", "<"), (b"<\xe2\x82", "<\ufffd")])
def test_what_is_held_comes_out_at_the_end(decode, tokens, rest):
    stream = stream_of(decode, ("<e>",))
    for token in tokens:
        stream.push(token, may_stop=True)
    assert stream.rest() == rest


def test_a_leading_space_that_depends_on_the_previous_token_is_kept():
    stream = TextStream.after([1], lambda tokens: " ".join(map(str, tokens)), ())
    assert [stream.push(token, may_stop=True)[0] for token in (2, 3)] == [" 2", " 3"]


def test_invalid_bytes_do_not_stall_the_stream(decode):
    stream = stream_of(decode, ())
    assert len("".join(stream.push(0xFF, may_stop=True)[0] for _ in range(100))) >= 80


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"aé€😀\ufffd".encode(), 0xFF, 256]), max_size=60))
def test_the_pieces_join_to_the_text_of_all_tokens(decode, tokens):
    stream = stream_of(decode, ("é!",))
    pieces = [stream.push(token, may_stop=True)[0] for token in tokens]
    assert "".join(pieces) + stream.rest() == from_bytes(tokens)


@pytest.mark.parametrize("run", [[256], [0xFF], [0xE2, 256], [0xE2, 0x82]])
def test_the_work_for_a_token_does_not_grow_in_a_run_without_whole_characters(run):
    lengths = []
    stream = stream_of(lambda tokens: lengths.append(len(tokens)) or from_bytes(tokens), ())
    tokens = list(itertools.islice(itertools.cycle(run), 500))
    text = "".join(stream.push(token, may_stop=True)[0] for token in tokens) + stream.rest()
    assert text == from_bytes(tokens)
    assert max(lengths) < 20


@pytest.mark.parametrize(
    ("output", "text"), [(b"\xac!", "€!"), (b"!", "!"), ("é".encode(), "é"), ([256], ""), (b"\xff", "\ufffd")]
)
def test_a_character_that_the_prompt_began_is_shown_only_if_the_output_finishes_it(output, text):
    stream = TextStream.after([*b"a\xe2", 256, 0x82], Bytes(), ())
    assert "".join(stream.push(token, may_stop=True)[0] for token in output) + stream.rest() == text


def test_a_stop_string_that_spells_a_special_token_stops_at_that_token():
    stream = stream_of(Bytes(), ("<end>",))
    pushed = [stream.push(256, may_stop=False), *push_all(stream, "<"), stream.push(256, may_stop=True)]
    assert pushed == [("", False), ("", False), ("<", True)]


def test_a_special_token_cannot_be_part_of_a_stop_string():
    Bytes().check_stops(["<end>", "<en", "d>"])
    with pytest.raises(InvalidInputError, match="'<end>' must be a stop string of its own"):
        Bytes().check_stops(["<end>", "<end>\n"])
