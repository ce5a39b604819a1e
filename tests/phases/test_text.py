import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phases.host.text import TextStream


def from_bytes(tokens):
    return bytes(tokens).decode(errors="replace")


def push_all(stream, text, may_stop=True):
    return [stream.push(byte, may_stop=may_stop) for byte in text.encode()]


def test_a_character_is_shown_once_it_is_whole():
    pieces = [piece for piece, _ in push_all(TextStream(from_bytes, ()), "a€😀")]
    assert pieces == ["a", "", "", "€", "", "", "", "😀"]


def test_the_start_of_a_stop_string_is_held_until_it_is_settled():
    pushed = push_all(TextStream(from_bytes, ("<e>",)), "<a<<e>")
    assert pushed == [("", False), ("<a", False), ("", False), ("<", False), ("", False), ("", True)]


def test_the_stop_string_that_starts_first_wins():
    assert push_all(TextStream(from_bytes, ("b", "ab")), "ab")[-1] == ("", True)


def test_a_stop_string_that_came_too_early_is_text_and_does_not_count_later():
    stream = TextStream(from_bytes, ("ab", "abcd"))
    pushed = push_all(stream, "ab", may_stop=False) + push_all(stream, "cx")
    assert "".join(piece for piece, _ in pushed) == "abcx"
    assert not any(stopped for _, stopped in pushed)


@pytest.mark.parametrize(("tokens", "rest"), [(b"x<", "<"), (b"<\xe2\x82", "<\ufffd")])
def test_what_is_held_comes_out_at_the_end(tokens, rest):
    stream = TextStream(from_bytes, ("<e>",))
    for token in tokens:
        stream.push(token, may_stop=True)
    assert stream.rest() == rest


def test_a_leading_space_that_depends_on_the_previous_token_is_kept():
    stream = TextStream(lambda tokens: " ".join(map(str, tokens)), ())
    stream.follow(1)
    assert [stream.push(token, may_stop=True)[0] for token in (2, 3)] == [" 2", " 3"]


def test_invalid_bytes_do_not_stall_the_stream():
    stream = TextStream(from_bytes, ())
    assert len("".join(stream.push(0xFF, may_stop=True)[0] for _ in range(10))) >= 7


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(list("aé€😀\ufffd".encode() + b"\xff")), max_size=12))
def test_the_pieces_join_to_the_text_of_all_tokens(tokens):
    stream = TextStream(from_bytes, ("é!",))
    pieces = [stream.push(token, may_stop=True)[0] for token in tokens]
    assert "".join(pieces) + stream.rest() == from_bytes(tokens)
