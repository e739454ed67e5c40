import json

import pytest

from io_processing.conversation import Conversation, Message, Tool, ToolCall
from ovms_py.text.retries import CallReview

PAY = {"properties": {"to": {"type": "string"}, "amount": {"type": "integer"}}, "required": ["to", "amount"]}
TOOLS = [Tool("pay", parameters=PAY), Tool("confirm")]
CONFIRM = ToolCall("confirm", "{}")


def pay(to, amount):
    return ToolCall("pay", json.dumps({"to": to, "amount": amount}))


def after(*calls):
    review = CallReview(TOOLS)
    for call in calls:
        review.admits(call, may_hold=True)
    return review


@pytest.mark.parametrize(
    "repeat",
    [
        pay("Ada Byron", 5),
        ToolCall("pay", '{"amount":5.0,"to":"Ada Byron"}'),
        pay("ada byron", 5),
        pay("Ada", 5),
        pay("Ada Byron", 20),
        pay("Ada Byron and Bob", 5),
        ToolCall("confirm", "{}"),
    ],
    ids=str,
)
def test_a_sent_call_in_other_words_or_the_next_step_replaces_nothing(repeat):
    review = after(pay("Ada Byron", 5), pay("Bob", "20"))
    assert not review.admits_again(repeat)
    assert review.admits_again(pay("Bob", 20))
    assert not review.is_holding


def test_a_sent_call_is_not_repeated_in_place_of_one_that_is_just_like_it():
    review = after(pay("Ada", 5), pay("Ada", "5"))
    assert not review.admits_again(pay("Ada", 5))
    assert not review.admits_again(pay("ada", 5))


def test_each_held_call_is_replaced_once_by_the_call_that_is_nearest_to_it():
    review = after(pay("Ada", "5"), pay("Bob", "20"))
    assert review.admits_again(pay("Bob", 20))
    assert not review.admits_again(pay("Bob", 20))
    assert review.give_up() == [pay("Ada", "5")]


def test_a_call_that_is_as_near_to_a_sent_one_as_to_the_held_one_is_a_repeat():
    assert not after(pay("Ada", 5), pay("Bob", "20")).admits_again(pay("Ada", 20))


@pytest.mark.parametrize("first", [pay("Ada", 5), ToolCall("pay", '{"to": "Ada"}')], ids=["sent", "held"])
def test_a_missing_value_may_be_that_of_another_call(first):
    review = after(first, ToolCall("pay", '{"to": "Bob"}'))
    review.admits_again(pay("Ada", 5))
    assert review.admits_again(pay("Bob", 5))
    assert not review.is_holding


def test_a_call_that_was_written_twice_is_replaced_twice():
    review = after(pay("Ada", "five"), pay("Ada", "five"))
    assert [review.admits_again(pay("Ada", 5)) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    ("first", "retry", "sent"),
    [
        ([pay("Bob", "20")], [CONFIRM], [CONFIRM]),
        ([pay("Bob", "20")], [CONFIRM, pay("Bob", 20)], [pay("Bob", 20)]),
        ([pay("Ada", 5), pay("Bob", "20")], [CONFIRM], []),
        ([pay("Ada", 5), ToolCall("approve", "{}")], [pay("Ada", 5), CONFIRM], [CONFIRM]),
    ],
)
def test_another_tool_takes_a_calls_place_only_as_a_last_resort(first, retry, sent):
    review = after(*first)
    assert [*filter(review.admits_again, retry), *review.end_retry()] == sent


@pytest.mark.parametrize(
    ("words", "is_answer"),
    [
        ('The function "pay" needs an amount.', True),
        ('Sorry, here it is: {"name": "pay", "arguments": {"to": "Bob", "amount": 20}}', False),
        ('I meant pay(to="Bob", amount=20)', False),
    ],
)
def test_a_call_without_its_markup_is_no_answer_in_words(words, is_answer):
    review = after(pay("Bob", "20"))
    assert (review.yields_to(words), review.is_holding) == (is_answer, not is_answer)


def test_the_model_is_shown_each_call_with_its_result_in_the_turn_that_the_client_began():
    review = after(pay("Bob", "20"), pay("Ada", 5))
    begun = Conversation([Message("user", "Pay both."), Message("assistant", "Very")], TOOLS, prefill=True)
    told = review.with_feedback(begun, Message("assistant", "well."))
    _, turn, sent, refused = told.messages
    assert turn.content.split() == ["Very", "well."] and not told.prefill
    assert turn.tool_calls == [pay("Ada", 5), pay("Bob", "20")]
    assert "Not run" not in sent.content
    assert "Not run" in refused.content and '"amount" must be an integer' in refused.content
