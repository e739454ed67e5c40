from io_processing.conversation import Conversation, Message
from ovms_py.engine.protocol import Limits
from ovms_py.processor import read_processor
from ovms_py.settings import ModelSettings
from ovms_py.text.plan import plan
from ovms_py.text.request import Request


def test_a_response_format_gives_the_engine_its_outlines(small_model):
    def outlined(response_format):
        request = Request(Conversation([Message("user", "Where?")]), response_format=response_format)
        [task] = plan(request, processor.render(request.prompt), [], None, model, processor, Limits("CPU", "batching"))
        return [[processor.vocabulary.text(*run) for run in outline] for outline in task.outlines]

    processor = read_processor(model := ModelSettings("m", small_model))
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
    assert outlined({"type": "json_object", "schema": schema}) == [['{\n  "city": "', '"\n}'], ['{"city": "', '"}']]
    assert outlined({"type": "json_object"}) == outlined(None) == []
