from dataclasses import replace

import pytest

from io_processing.conversation import Conversation, Image
from io_processing.prompt import PromptError
from io_processing.prompt.images import ImageTag, with_words
from tests.io_processing.prompt.templates import OPEN_TURN, PLAIN, builder, calling, result, user, with_tools

TAG = ImageTag("[GO]", "(<|user|>[GO])", "[GO]")
IMAGES_FIRST = (
    "{% for m in messages %}{% for part in m.content if part.type == 'image' %}[GO] {% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}<|end|>{% endfor %}" + OPEN_TURN
)


def showing(message, **places):
    return replace(message, images=[Image("", name, at) for name, at in places.items()])


def build(source, *messages, tag=TAG):
    return builder(source, image_tag=tag).build(Conversation(messages))


def test_a_template_that_knows_images_places_them():
    assert build(IMAGES_FIRST, showing(user("ab"), one=1)).text.startswith("(<|user|>[GO]) ab<|end|>")


def test_any_other_gets_the_tag_in_the_text():
    assert "user:a(<|user|>[GO])b<|end|>" in build(PLAIN, showing(user("ab"), one=1)).text


def test_images_follow_their_results_into_the_order_of_the_calls():
    results = showing(result("B", 1), second=1), showing(result("A", 0), first=0)
    prompt = build(with_tools(), user("Q"), calling("{}", "{}"), *results)
    assert [image.field for image in prompt.images] == ["first", "second"]
    assert "[GO])A<|end|><|turn|>tool:B(<|user|>" in prompt.text


def test_a_spelled_tag_stays_text_beside_a_real_one():
    made = builder(PLAIN, image_tag=TAG)
    prompt = made.build(Conversation([showing(user("[GO] and "), one=9)]))
    assert "user:[GO] and (<|user|>[GO])" in prompt.text
    assert prompt.ids.count(made._format.vocabulary.require("[GO]")) == 1


def test_a_tag_may_number_the_images_of_all_turns():
    turns = showing(user("{a}"), one=0), replace(user("b"), role="assistant"), showing(user("c"), two=0)
    text = build(PLAIN, *turns, tag=ImageTag("[GO]", "#{number}[GO]", "[GO]")).text
    assert text.index("#0[GO]{a}") < text.index("#1[GO]c")


def test_bare_tags_never_touch():
    prompt = build(PLAIN, showing(user(""), one=0, two=0), tag=ImageTag("[GO]", "[GO]", "[GO]"))
    assert "[GO]\n[GO]" in prompt.text


def test_an_image_that_the_template_drops_is_an_error():
    with pytest.raises(PromptError, match="each of the images"):
        build("{{ messages[-1].content }}", showing(user("a"), one=0), replace(user("b"), role="assistant"), user("c"))


def test_words_in_place_of_one_image_move_the_next():
    message = with_words(showing(user("abc"), one=1, two=2), lambda image: "..." if image.field == "one" else None)
    assert (message.content, message.images) == ("a...bc", [Image("", "two", 5)])
