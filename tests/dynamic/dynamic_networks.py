"""Networks whose sizes pass through many layers, as functions of two sizes."""

from dynamic_models import apply, get_shape, get_size, make_floats, make_window_options, pack

from support import Constant, random


def create_weights(*shape):
    return Constant(random(shape, "float32", -0.15, 0.15))


def convolve(x, channels, kernel=(3, 3), padding="SAME", stride=1, **options):
    """`channels` is the pair of the input's and the output's channel counts."""
    filters, bias = create_weights(channels[1], *kernel, channels[0]), create_weights(channels[1])
    return apply("CONV_2D", x, filters, bias, **make_window_options(padding, stride, **options))


def pool(x, size, padding):
    return apply("MAX_POOL_2D", x, filter_height=size, filter_width=size, **make_window_options(padding, 2))


def build_speech_encoder(n, m):
    x = convolve(make_floats(1, 1, 400 + 317 * n, 1), (1, 8), (1, 10), "VALID", 5)
    for width in (3, 3, 3, 3, 2, 2):
        x = convolve(apply("GELU", x), (8, 8), (1, width), "VALID", 2)
    return x


def build_inception(n, m):
    x = make_floats(1, 40 + n, 40 + m, 8)
    for _ in range(3):
        x = convolve(x, (8, 8), padding="VALID")
        build_branches = convolve(x, (8, 4), padding="VALID", stride=2), convolve(pool(x, 3, "VALID"), (8, 4), (1, 1))
        x = apply("CONCATENATION", *build_branches, axis=3)
    return apply("MEAN", x, [1, 2])


def build_unet(n, m):
    x, skips = make_floats(1, n + 1, m + 1, 8), []
    for _ in range(4):
        skips.append(convolve(x, (8, 8)))
        x = pool(skips[-1], 2, "SAME")
    for level, skip in enumerate(reversed(skips)):
        if level % 2:
            x = apply("RESIZE_BILINEAR", x, pack(get_size(skip, 1), get_size(skip, 2)))
        else:
            filters = create_weights(8, 3, 3, 8)
            x = apply("TRANSPOSE_CONV", get_shape(skip), filters, x, output="float32", **make_window_options("SAME", 2))
        x = convolve(apply("CONCATENATION", x, skip, axis=3), (16, 8))
    return x


def build_causal_convolutions(n, m):
    x = make_floats(1, 1, 10 + n, 8)
    for dilation in (1, 2, 4, 8) * 2:
        padded = apply("PAD", x, [[0, 0], [0, 0], [dilation, 0], [0, 0]])
        y = convolve(padded, (8, 8), (1, 2), "VALID", dilation_w_factor=dilation)
        tail = apply("STRIDED_SLICE", x, [0, 0, 1, 0], [0] * 4, [1] * 4, end_mask=0b1111)
        x = apply("ADD", tail, apply("STRIDED_SLICE", y, [0] * 4, [0, 0, -1, 0], [1] * 4, end_mask=0b1011))
    return x


def build_atrous_convolutions(n, m):
    """Dilated convolutions as the converter writes them for a dynamic size, with computed paddings."""
    x = make_floats(1, n + 1, m + 1, 4)
    for rate in (2, 4, 3, 6):
        remainders = [apply("FLOOR_MOD", apply("ADD", get_size(x, axis), 2 * rate), rate) for axis in (1, 2)]
        rows, columns = (apply("FLOOR_MOD", apply("SUB", rate, y, output="int32"), rate) for y in remainders)
        paddings = pack(rate, apply("ADD", rows, rate), rate, apply("ADD", columns, rate))
        blocks = apply("SPACE_TO_BATCH_ND", x, [rate, rate], apply("RESHAPE", paddings, [2, 2]))
        crops = apply("RESHAPE", pack(0, rows, 0, columns), [2, 2])
        x = apply("BATCH_TO_SPACE_ND", convolve(blocks, (4, 4), padding="VALID"), [rate, rate], crops)
    return x


NETWORKS = [build_speech_encoder, build_inception, build_unet, build_causal_convolutions, build_atrous_convolutions]
