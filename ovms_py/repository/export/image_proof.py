"""Compares how a converted vision-language model answers about pictures, as the server runs it, with its source."""

import shutil
from collections.abc import Mapping
from typing import Any

import numpy
import PIL.Image

from io_processing.conversation import Conversation, Image, Message
from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.load_plan import plan_load
from ovms_py.engine.link import cause
from ovms_py.engine.protocol import Generate, Load, Sampling, Tokens
from ovms_py.errors import InvalidRequest, SetupError
from ovms_py.images import Picture
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.provenance import Check
from ovms_py.processor import Processor, read_processor
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.expected import Seen
from ovms_py.repository.export.samples import ANSWER_START, PICTURE_QUESTION, pictures
from ovms_py.settings import ModelSettings, SchedulerSettings
from ovms_py.text import prompt_images

_NAME = "images"
# Above what quantisation was measured to give (see docs/models.md). A model that sees nothing gives at least 1.
_MOST_DIVERGENCE, _MOST_IF_COARSE = 0.5, 0.9
_LEAST_SWAY = 0.05  # or rounding would fail a source that hardly tells the pictures apart
_CANDIDATES, _CONTEXT = 16, 4096


def compare(conversion: Conversion, seen: Seen, exact: Mapping[str, Any]) -> Check:
    """The squared error of the likeliest words' log-probabilities, as a share of that of a guess without pictures."""
    try:
        if not ModelFolder(conversion.output).vision:
            return Check(_NAME, "not run", "only the text of this architecture is served")
        if seen.obstacle:
            return Check(_NAME, "not run", f"transformers cannot show the source a picture ({seen.obstacle})")
        answers = _answers(conversion, exact)
    except (RuntimeError, SetupError, InvalidRequest) as error:
        return Check(_NAME, "failed", f"the converted model takes no picture: {cause(error)[:300]}")
    ids, ours = numpy.array([answer.ids for answer in answers]), numpy.array([answer.logprobs for answer in answers])
    theirs, blind = numpy.take_along_axis(seen.logprobs, ids, 1), seen.logprobs.mean(0)[ids]
    divergence = ((ours - theirs) ** 2).mean() / max(((blind - theirs) ** 2).mean(), _LEAST_SWAY)
    same = (ids[:, 0] == seen.logprobs.argmax(1)).sum()
    most = _MOST_IF_COARSE if conversion.is_coarse else _MOST_DIVERGENCE
    detail = f"divergence {divergence:.3f}, at most {most}; {same} of {len(ids)} top tokens agree"
    return Check(_NAME, "passed" if divergence <= most else "failed", detail)


def _answers(conversion: Conversion, exact: Mapping[str, Any]) -> list[Tokens]:
    scheduler = SchedulerSettings(max_num_seqs=_CANDIDATES, enable_prefix_caching=False)
    model = ModelSettings(
        conversion.output.name, conversion.output, device="CPU", plugin_config=exact, scheduler=scheduler
    )
    try:
        processor, batch = read_processor(model), Batching(plan_load(Load.alone(model, _CONTEXT)))
        beams = min(_CANDIDATES, batch.limits.max_beams)
        return [batch.complete([_question(picture, processor, beams)])[0] for picture in pictures()]
    finally:
        for rewritten in conversion.output.glob(".*"):
            shutil.rmtree(rewritten, ignore_errors=True)


def _question(drawn: PIL.Image.Image, processor: Processor, beams: int) -> Generate:
    """A beam search of one step, which is the engine's only way to tell more than the chosen token's chance."""
    conversation = Conversation([Message("user", PICTURE_QUESTION, images=[Image("", "picture")])])
    prompt, images = prompt_images.render(conversation, [Picture(*drawn.size, drawn.tobytes(), b"")], processor)
    # Encoded in its place, since some tokenizers begin a text with a blank.
    asked, begun = (processor.encode(prompt.text + start, add_special_tokens=False) for start in ("", ANSWER_START))
    sampling = Sampling(logprobs=True, best_of=beams)
    return Generate([*prompt.ids, *begun[len(asked) :]], 1, 0, sampling, choices=beams, images=images)
