"""The quick part of `scripts/check miniatures`: architectures that the installed transformers converts."""

import pytest

from ovms_py.kinds import TEXT
from ovms_py.model_files import graph_facts
from ovms_py.model_files.layout import language_graph
from ovms_py.repository.export.conversion import Conversion, ExportSettings, optimum_arguments
from scripts.correctness import miniatures
from scripts.support import miniature_source as sources
from scripts.support.tested_models import pulled
from tests.support.miniatures import convert, miniature, miniature_source

pytestmark = pytest.mark.slow


def test_glm_replies_as_transformers_does(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    sources.build("glm-4.5", pulled("small"), source)
    convert(Conversion(TEXT, source, output, optimum_arguments(TEXT, ExportSettings("fp32"))))
    outcome = miniatures.compare(miniatures.saved_cases(source), output)
    assert outcome.agrees, outcome


def test_a_hybrid_with_rotary_positions_and_no_input_for_them_is_not_batched(tmp_path):
    """As optimum itself exports LFM2 and Qwen3-Next."""
    graph = language_graph(miniature("granite-4-h")).read_text(encoding="utf-8")
    rotary = graph.replace('name="position_ids"', 'name="other"').replace('type="Sqrt"', 'type="Sin"', 1)
    for text, ignores in ((graph, False), (rotary, True)):
        (tmp_path / "graph.xml").write_text(text, encoding="utf-8")
        assert graph_facts.of_xml(tmp_path / "graph.xml").ignores_positions is ignores


def test_only_the_replies_of_the_served_model_count_as_equal():
    right, wrong = (sources.cases(miniature_source(name)) for name in ("qwen3", "llama"))
    outcome = miniatures.compare(right + wrong, miniature("qwen3"))
    assert (outcome.equal, outcome.replies, outcome.agrees) == (12, 24, False)


def test_an_unknown_name_is_refused_with_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        miniatures.main(["nemotron"])
    assert "nemotron-nano-v2" in capsys.readouterr().err
