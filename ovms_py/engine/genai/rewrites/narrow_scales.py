"""Keeps the 16-bit scales of grouped weights from being in memory twice, which is a tenth of a 4-bit model's size.

The CPU plugin widens each to 32 bits in its copy of the graph, and then repacks them for its kernel. It can repack from
16 bits as well, with the same result, if two marks keep the scales as they are in the mapped file. A graph's file
cannot hold those marks, so this is no `Rewrite`: the hook on the logits applies it while the graph is compiled.
"""

from collections.abc import Iterable

import openvino
import openvino.opset15 as op

# From a product back to its scales: the input to follow, and the operation that is there.
_PATH = ((1, "Convert"), (0, "Reshape"), (0, "Multiply"), (1, "Constant"))


def keep_narrow(nodes: Iterable[openvino.Node]) -> None:
    for scales in filter(None, map(_scales_of, nodes)):
        readers, wide = list(scales.output(0).get_target_inputs()), op.convert(scales, "f32")
        scales.rt_info["keep_const_precision_0"] = wide.rt_info["DisableConstantFolding_0"] = ""
        for reader in readers:  # the plugin drops this second conversion as it widens the graph
            reader.replace_source_output(op.convert(wide, "f16").output(0))


def _scales_of(node: openvino.Node) -> openvino.Node | None:
    """Those of a product with one matrix. The scales of experts, and of whole rows, have another rank."""
    if node.get_type_name() != "MatMul":
        return None
    for port, kind in _PATH:
        if (node := node.input_value(port).get_node()).get_type_name() != kind:
            return None
    return node if node.get_element_type() == openvino.Type.f16 and len(node.shape) == 3 else None
