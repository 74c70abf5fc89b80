"""The custom-op form of a deformable convolution, for runtimes that have no DeformConv kernel."""

import onnx
import onnx.parser

DOMAIN = "demur"
OPSET = 20

# A runtime needs no plug-in for this op: its body is an ONNX function of standard operators.
_FUNCTION = f"""
<domain: "{DOMAIN}", opset_import: ["" : {OPSET}]>
DeformConv3x3 <dilation> (x, weight, offsets) => (y) {{
    half = Constant <value_float = 0.5> ()
    one = Constant <value_float = 1.0> ()
    step = Constant <value_float: float = @dilation> ()
    last = Constant <value_ints = [-1]> ()
    tap_rows = Constant <value = float[9, 1, 1] {{-1, -1, -1, 0, 0, 0, 1, 1, 1}}> ()
    tap_columns = Constant <value = float[9, 1, 1] {{-1, 0, 1, -1, 0, 1, -1, 0, 1}}> ()
    even = Constant <value_ints = [0, 2, 4, 6, 8, 10, 12, 14, 16]> ()
    odd = Constant <value_ints = [1, 3, 5, 7, 9, 11, 13, 15, 17]> ()

    size = Shape <start = 2> (x)
    extent = Cast <to = 1> (size)
    heights, widths = Split <num_outputs = 2> (extent)
    height = Squeeze (heights)
    width = Squeeze (widths)
    row_line = Range (half, height, one)
    rows = Unsqueeze (row_line, last)
    columns = Range (half, width, one)

    row_steps = Mul (tap_rows, step)
    column_steps = Mul (tap_columns, step)
    base_rows = Add (rows, row_steps)
    base_columns = Add (columns, column_steps)
    dy = Gather <axis = 1> (offsets, even)
    dx = Gather <axis = 1> (offsets, odd)
    py = Add (base_rows, dy)
    px = Add (base_columns, dx)
    sy = Div (py, height)
    sx = Div (px, width)
    uy = Unsqueeze (sy, last)
    ux = Unsqueeze (sx, last)
    fractions = Concat <axis = -1> (ux, uy)
    doubled = Add (fractions, fractions)
    centred = Sub (doubled, one)
    grid_shape = Constant <value_ints = [0, 9, -1, 2]> ()
    grid = Reshape (centred, grid_shape)

    taps = GridSample <mode = "linear", padding_mode = "zeros", align_corners = 0> (x, grid)
    leading = Constant <value_ints = [0, -1]> ()
    stacked_shape = Concat <axis = 0> (leading, size)
    stacked = Reshape (taps, stacked_shape)
    kernel_shape = Constant <value_ints = [0, -1, 1, 1]> ()
    kernel = Reshape (weight, kernel_shape)
    y = Conv (stacked, kernel)
}}
"""


def use_custom_op(model: onnx.ModelProto) -> None:
    """Replace each DeformConv node of `model` with the custom op, in place."""
    function = onnx.parser.parse_function(_FUNCTION)
    nodes = [node for node in model.graph.node if node.op_type == "DeformConv"]
    for node in nodes:
        dilation = onnx.helper.get_node_attr_value(node, "dilations")[0]
        node.ClearField("attribute")
        node.attribute.append(onnx.helper.make_attribute("dilation", float(dilation)))
        node.domain = DOMAIN
        node.op_type = function.name
    if nodes:
        model.functions.append(function)
        model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))
