import pytest

from tests.io_processing.prompt.templates import PLAIN, refuse_if, rendered, user

PRINTS = "{{ reasoning_effort | default('medium') }}|" + PLAIN


def knowing(*levels):
    return refuse_if(f"reasoning_effort is defined and reasoning_effort not in {list(levels)}") + PRINTS


@pytest.mark.parametrize(
    ("source", "asked", "used"),
    [
        (knowing("low", "medium", "xhigh"), "high", "xhigh"),
        (knowing("low", "medium", "xhigh"), "medium", "medium"),
        (knowing("low", "medium"), "max", "medium"),
        (knowing("none", "high"), "low", "high"),
        (knowing("none", "high"), "none", "none"),
        (knowing("low", "high"), "none", "low"),
        (PRINTS, "high", "high"),
        (PRINTS, "xhigh", "high"),
        (PRINTS, "minimal", "low"),
        (PRINTS, "a level of its own", "a level of its own"),
    ],
)
def test_a_level_becomes_the_nearest_that_the_template_knows(source, asked, used):
    assert rendered(source, user("Q"), reasoning_effort=asked).partition("|")[0] == used
