import math

import pytest
from pydantic import ValidationError

from ovms_py.api.ollama.options import OllamaGeneration, images_of
from ovms_py.engine.protocol import Sampling


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(300, 300), (0.5, 0.5), ("300", 300), ("5m", 300), ("1h30m", 5400), ("1.5h", 5400), ("250ms", 0.25)],
        *[(0, 0), ("0", 0), ("0s", 0), ("300.0s", 300), ("", None), (None, None)],
        *[(forever, math.inf) for forever in (-1, "-1", "-1s", "-1.0m", 10**300)],
    ],
)
def test_keep_alive_as_apps_write_it(given, seconds):
    assert OllamaGeneration(model="m", keep_alive=given).keep_alive == seconds


@pytest.mark.parametrize("given", ["5 minutes", "1d", "m", "1h-5m", True, [5], "9" * 99 + "x"])
def test_what_is_no_duration(given):
    with pytest.raises(ValidationError, match="a duration such as"):
        OllamaGeneration(model="m", keep_alive=given)


def test_each_option_reaches_the_sampling():
    same = {"temperature": 3, "top_k": 7, "top_p": 0.5, "min_p": 0.1, "seed": 9}
    same |= {"frequency_penalty": 0.2, "presence_penalty": 0.3}

    def sampling(**options):
        return OllamaGeneration(model="m", options=options).request("Hi").sampling

    assert sampling(num_predict=4, repeat_penalty=1.1, **same) == Sampling(
        4, repetition_penalty=1.1, stop_token_ids=[], **same
    )
    assert sampling(repeat_penalty=1.1, repeat_last_n=0).repetition_penalty == 1
    assert sampling() == sampling(num_predict=-1, seed=-1, num_ctx=2048) == Sampling(stop_token_ids=[])


def test_an_image_is_base64_or_a_url_and_never_a_path():
    sources = [
        image.source for image in images_of(["/9j/4A", "data:image/png;base64,AA", "https://a.test/b"], "images")
    ]
    assert sources == ["data:;base64,/9j/4A", "data:image/png;base64,AA", "https://a.test/b"]
