import sys

import numpy
import openvino
import openvino.opset13 as ops
import psutil
import pytest

from ovms_py.engine.worker import release_mapped_weights


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep the pages")
def test_pages_are_given_back_and_the_weights_stay_whole(tmp_path):
    weights = numpy.arange(2**20, dtype=numpy.float32)
    source = ops.parameter(weights.shape, numpy.float32)
    openvino.save_model(openvino.Model([source + weights], [source]), tmp_path / "openvino_model.xml", False)
    graph = openvino.Core().read_model(tmp_path / "openvino_model.xml")
    (constant,) = (node for node in graph.get_ops() if node.get_type_name() == "Constant")

    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path.startswith(str(tmp_path)))

    assert (constant.data == weights).all()
    assert resident() >= weights.nbytes
    release_mapped_weights()
    assert resident() == 0
    assert (constant.data == weights).all()
