from hypothesis import given
from hypothesis import strategies as st

from ovms_py.text.reader import StopStrings


def cut_at_first_stop(text, stops, include):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if include else end - max(map(len, found))]
    return text


@given(st.lists(st.text("abc", max_size=5)), st.lists(st.text("abc", min_size=1, max_size=4)), st.booleans())
def test_the_result_does_not_depend_on_the_pieces(pieces, stops, include):
    matcher = StopStrings(stops, include=include)
    sent = "".join(matcher.feed(piece) for piece in pieces if not matcher.found) + matcher.flush()
    assert sent == cut_at_first_stop("".join(pieces), stops, include)


def test_only_what_could_start_a_stop_string_is_held():
    matcher = StopStrings(["END"], include=False)
    assert [matcher.feed(piece) for piece in ("the E", "N", "V")] == ["the ", "", "ENV"]
