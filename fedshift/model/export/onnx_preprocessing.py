"""Fitting an image to a square inside an ONNX graph, pixel for pixel as datasets/images/decode.py does it.

ONNX's own Resize rounds differently from Pillow, and a vision transformer notices. So each of Pillow's two passes is a
product with a matrix of its fixed-point weights, which the graph computes from the image's shape.
"""

import re
from collections.abc import Mapping
from string import Template

import numpy as np
import onnx
from onnx import compose, inliner, parser
from PIL import Image

from fedshift.datasets.images.decode import MOST_PIXELS

SQUARES = "squares"  # what the network's input must be called

# From an axis's `length`, and the image's `shorter` and `longer` side: the `span` that is read, and its `fitted` size.
_FITS = {
    "stretch": "span = Identity(length)  fitted = Identity(side)",
    "crop": "span = Identity(shorter)  fitted = Identity(side)",
    "pad": """
        span = Identity(length)
        enlarged = Mul(side, length)
        exact = Div(enlarged, longer)
        rounded = Round(exact)
        fitted = Max(rounded, one)
    """,
}

# One pass: the first axis of `source` is resized, padded and cropped, and becomes the second. Type 11 is double.
_NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "white": 255, "unit": 2**22}
_CUBIC = {"c1": 1.5, "c2": 2.5, "c3": -0.5, "c4": 4}
_PASS = """
<domain: "fedshift", opset_import: ["" : $opset]>
Pass (source, shorter, longer) => (resized)
{
    $constants
    first_axis = Constant<value_int = 0>()
    rows = Constant<value_ints = [0]>()
    columns = Constant<value_ints = [1]>()

    shape = Shape(source)
    count = Gather(shape, first_axis)
    length = Cast<to = 11>(count)
    $fit

    # Each output pixel's place in the fitted image, and its centre in the source
    border = Sub(side, fitted)
    half_border = Mul(border, half)
    padding = Floor(half_border)
    in_square = Range(start, stop, one)
    place = Sub(in_square, padding)
    middle = Add(place, half)
    scale = Div(span, fitted)
    unread = Sub(length, span)
    margin = Mul(unread, half)
    in_span = Mul(middle, scale)
    centre = Add(margin, in_span)

    # Its distance x from each source pixel. In shrinking, the filter widens.
    source_centre = Range(half, length, one)
    source_column = Unsqueeze(source_centre, columns)
    offset = Sub(source_column, centre)
    distance = Abs(offset)
    widening = Max(scale, one)
    x = Div(distance, widening)

    # The bicubic filter: (1.5x - 2.5)x^2 + 1 below 1, and ((2.5 - 0.5x)x - 4)x + 2 below 2
    near1 = Mul(c1, x)  near2 = Sub(near1, c2)  near3 = Mul(near2, x)  near4 = Mul(near3, x)  near = Add(near4, one)
    far1 = Mul(c3, x)  far2 = Add(far1, c2)  far3 = Mul(far2, x)  far4 = Sub(far3, c4)  far5 = Mul(far4, x)
    far = Add(far5, two)
    is_near = Less(x, one)
    is_reached = Less(x, two)
    cubic = Where(is_near, near, far)
    filter = Where(is_reached, cubic, zero)

    # Weights in fixed point. Those of the padding are 0, so it is black.
    total = ReduceSum(filter, rows)
    share = Div(filter, total)
    in_units = Mul(share, unit)
    whole_units = Round(in_units)
    fixed = Div(whole_units, unit)
    has_begun = Greater(middle, zero)
    has_not_ended = Less(middle, fitted)
    is_inside = And(has_begun, has_not_ended)
    weights = Where(is_inside, fixed, zero)

    # The product, rounded to 8 bits
    lines = Transpose<perm = [1, 2, 0]>(source)
    sums = MatMul(lines, weights)
    raised = Add(sums, half)
    levels = Floor(raised)
    clipped = Clip(levels, zero, white)
    resized = Transpose<perm = [0, 2, 1]>(clipped)
}
"""

_FROM_AN_IMAGE = """
from_an_image () => (float[1, 3, $size, $size] square)
<float brightest = {255}, int64[1] batch_axis = {0}, int64 of_height = {0}, int64 of_width = {1}>
{
    bytes = OptionalGetElement(image)
    pixels = Cast<to = 11>(bytes)
    height_and_width = Shape<end = 2>(pixels)
    length = Cast<to = 11>(height_and_width)
    shorter = ReduceMin<keepdims = 0>(length)
    longer = ReduceMax<keepdims = 0>(length)
    $constants
    $fit

    # Newer releases of Pillow begin with the height if it loses over twice as many pixels as the width.
    lost = Sub(length, fitted)
    rows_lost = Gather(lost, of_height)
    columns_lost = Gather(lost, of_width)
    doubled = Mul(two, columns_lost)
    limit = Max(doubled, least_limit)
    is_tall = Greater(rows_lost, limit)
    planes = If(is_tall) <
        then_branch = height_first () => (double[3, $size, $size] tall) {
            lowered = fedshift.Pass(pixels, shorter, longer)
            upright = fedshift.Pass(lowered, shorter, longer)
            tall = Transpose<perm = [2, 0, 1]>(upright)
        },
        else_branch = width_first () => (double[3, $size, $size] wide) {
            by_column = Transpose<perm = [1, 0, 2]>(pixels)
            narrowed = fedshift.Pass(by_column, shorter, longer)
            turned = fedshift.Pass(narrowed, shorter, longer)
            wide = Transpose<perm = [2, 1, 0]>(turned)
        }
    >
    floats = Cast<to = 1>(planes)
    scaled = Div(floats, brightest)
    square = Unsqueeze(scaled, batch_axis)
}
"""

_INPUTS = """
<ir_version: 10, opset_import: ["" : $opset, "fedshift" : 1]>
inputs (optional(float[batch, 3, $size, $size]) images, optional(uint8[height, width, 3]) image)
    => (float[batch, 3, $size, $size] $squares)
{
    has_image = OptionalHasElement(image)
    $squares = If(has_image) <
        then_branch = $from_an_image,
        else_branch = as_given () => (float[batch, 3, $size, $size] given) { given = OptionalGetElement(images) }
    >
}
"""


def preprocessing(fit: str, side: int, size: int, opset: int) -> onnx.ModelProto:
    """From `image`, which is fitted to `side` and cropped to `size`, or else from `images`, to SQUARES."""
    start = (side - size) // 2
    numbers = _NUMBERS | _CUBIC | {"side": side, "start": start, "stop": start + size}
    numbers["least_limit"] = 0 if _pillow_may_begin_with_the_height() else MOST_PIXELS
    shared = {"fit": _FITS[fit], "opset": opset, "size": size, "squares": SQUARES}
    from_an_image, one_pass = (_filled(part, shared, numbers) for part in (_FROM_AN_IMAGE, _PASS))
    text = Template(_INPUTS).substitute(shared, from_an_image=from_an_image) + one_pass
    return inliner.inline_local_functions(parser.parse_model(text))


def _filled(template: str, values: Mapping[str, object], numbers: Mapping[str, float]) -> str:
    """Only the numbers that it names become constants, since onnxruntime warns of each unused one."""
    text = Template(template).safe_substitute(values)
    used = [name for name in numbers if re.search(rf"[( ]{name}[,)]", text)]
    constants = "\n".join(f"{name} = Constant<value = double {{{numbers[name]}}}>()" for name in used)
    return Template(text).substitute(constants=constants)


def _pillow_may_begin_with_the_height() -> bool:
    """The order of the passes changes the rounding, and the graph follows the Pillow that `predict` uses here."""
    tall = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 12, 3), dtype=np.uint8))
    bicubic = Image.Resampling.BICUBIC
    return tall.resize((8, 8), bicubic) != tall.resize((8, 64), bicubic).resize((8, 8), bicubic)


def put_in_front(network: onnx.ModelProto, fit: str, side: int, size: int) -> None:
    """The network's names get a prefix, so that none is used twice."""
    opset = next(each.version for each in network.opset_import if not each.domain)
    front = preprocessing(fit, side, size, opset).graph
    graph = compose.add_prefix_graph(network.graph, "network/", rename_inputs=False, rename_outputs=False, inplace=True)
    nodes = [*front.node, *graph.node]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    graph.input.extend(front.input)
    graph.value_info.extend(front.output)
