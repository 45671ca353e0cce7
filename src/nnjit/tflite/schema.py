"""The fields of the .tflite format that nnjit reads, under the format's own names."""

from dataclasses import replace

from nnjit.support.flatbuffer import (
    BOOL,
    BYTE,
    FLOAT,
    INT,
    LONG,
    STRING,
    UINT,
    ULONG,
    UNION,
    UNION_KIND,
    Field,
    Table,
    array,
    enum,
    numbers,
    table,
    tables,
)
from nnjit.tflite.codes import TENSOR_TYPES

INTS = numbers("i")
LONGS = numbers("q")
BYTES = array("u1")

BLOCKWISE = Table("BlockwiseQuantization", scales=INT, zero_points=INT, block_size=INT, block_shape=INTS)
QUANTIZATION = Table(
    "QuantizationParameters",
    min=None,
    max=None,
    scale=array("<f4"),
    zero_point=array("<i8"),
    details_type=UNION_KIND,
    details=UNION,
    quantized_dimension=INT,
)
QUANTIZATION_DETAILS = {1: "custom", 2: "blockwise", 3: "multi-axis"}

INDEX_VECTORS = {
    1: Table("Int32Vector", values=array("<i4")),
    2: Table("Uint16Vector", values=array("<u2")),
    3: Table("Uint8Vector", values=BYTES),
}
DIMENSION = Table(
    "DimensionMetadata",
    format=enum("DENSE", "SPARSE_CSR"),
    dense_size=INT,
    array_segments_type=UNION_KIND,
    array_segments=UNION,
    array_indices_type=UNION_KIND,
    array_indices=UNION,
)
SPARSITY = Table("SparsityParameters", traversal_order=INTS, block_map=INTS, dim_metadata=tables(DIMENSION))

TENSOR = Table(
    "Tensor",
    shape=INTS,
    type=BYTE,
    buffer=UINT,
    name=STRING,
    quantization=table(QUANTIZATION),
    is_variable=BOOL,
    sparsity=table(SPARSITY),
    shape_signature=INTS,
    has_rank=None,
    variant_tensors=None,
    external_buffer=UINT,
)
OPERATOR = Table(
    "Operator",
    opcode_index=UINT,
    inputs=INTS,
    outputs=INTS,
    builtin_options_type=UNION_KIND,
    builtin_options=UNION,
    custom_options=BYTES,
    custom_options_format=None,
    mutating_variable_inputs=None,
    intermediates=INTS,
    large_custom_options_offset=ULONG,
    large_custom_options_size=ULONG,
    builtin_options_2_type=UNION_KIND,
    builtin_options_2=UNION,
)
OPERATOR_CODE = Table(
    "OperatorCode", deprecated_builtin_code=BYTE, custom_code=STRING, version=Field("i", 1), builtin_code=INT
)
SUBGRAPH = Table("SubGraph", tensors=tables(TENSOR), inputs=INTS, outputs=INTS, operators=tables(OPERATOR), name=STRING)
TENSOR_MAPS = tables(Table("TensorMap", name=STRING, tensor_index=UINT))
SIGNATURE = Table(
    "SignatureDef",
    inputs=TENSOR_MAPS,
    outputs=TENSOR_MAPS,
    signature_key=STRING,
    deprecated_tag=None,
    subgraph_index=UINT,
)
MODEL = Table(
    "Model",
    version=UINT,
    operator_codes=tables(OPERATOR_CODE),
    subgraphs=tables(SUBGRAPH),
    description=STRING,
    buffers=tables(Table("Buffer", data=BYTES, offset=ULONG, size=ULONG)),
    metadata_buffer=None,
    metadata=tables(Table("Metadata", name=STRING, buffer=UINT)),
    signature_defs=tables(SIGNATURE),
)

SECOND_UNION = 256
"""Added to the kind of a table in `builtin_options_2`, so that one number names any table of options."""

OPTIONS: dict[str, tuple[int, Table]] = {}
"""For each operator that has options: the kind of their table, and its fields."""


def _options(kind: int, name: str, operators: str, /, **fields: Field | None) -> None:
    OPTIONS.update(dict.fromkeys(operators.split(), (kind, Table(f"{name}Options", **fields))))


def _stablehlo_options(kind: int, name: str, operator: str, /, **fields: Field | None) -> None:
    _options(SECOND_UNION + kind, f"Stablehlo{name}", f"STABLEHLO_{operator}", **fields)


ONE = Field("i", 1)
TRUE = Field("?", True)
TYPE = enum(*TENSOR_TYPES)
PADDING = enum("SAME", "VALID")
STRIDED = {"padding": PADDING, "stride_w": INT, "stride_h": INT}
DILATED = {"dilation_w_factor": ONE, "dilation_h_factor": ONE}
FUSED = {"fused_activation_function": enum("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT")}
HYBRID = {"asymmetric_quantize_inputs": BOOL}
CLIPPED = {"cell_clip": FLOAT, "proj_clip": FLOAT}
SAMPLED = {"align_corners": BOOL, "half_pixel_centers": BOOL}
MASKS = dict.fromkeys(["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"], INT)

# fmt: off
_options(1, "Conv2D", "CONV_2D", **STRIDED, **FUSED, **DILATED, quantized_bias_type=TYPE)
_options(2, "DepthwiseConv2D", "DEPTHWISE_CONV_2D", **STRIDED, depth_multiplier=INT, **FUSED, **DILATED)
_options(4, "LSHProjection", "LSH_PROJECTION", type=enum("UNKNOWN", "SPARSE", "DENSE"))
_options(5, "Pool2D", "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", **STRIDED, filter_width=INT, filter_height=INT, **FUSED)
_options(6, "SVDF", "SVDF", rank=INT, **FUSED, **HYBRID)
_options(7, "RNN", "RNN", **FUSED, **HYBRID)
_options(8, "FullyConnected", "FULLY_CONNECTED", **FUSED, weights_format=enum("DEFAULT", "SHUFFLED4x16INT8"),
         keep_num_dims=BOOL, **HYBRID, quantized_bias_type=TYPE, quant_spec=BYTES)
_options(9, "Softmax", "SOFTMAX", beta=FLOAT)
_options(10, "Concatenation", "CONCATENATION", axis=INT, **FUSED)
_options(11, "Add", "ADD", **FUSED, pot_scale_int16=TRUE)
_options(12, "L2Norm", "L2_NORMALIZATION", **FUSED)
_options(13, "LocalResponseNormalization", "LOCAL_RESPONSE_NORMALIZATION", radius=INT, bias=FLOAT, alpha=FLOAT,
         beta=FLOAT)
_options(14, "LSTM", "LSTM", **FUSED, **CLIPPED, kernel_type=enum("FULL", "BASIC"), **HYBRID)
_options(15, "ResizeBilinear", "RESIZE_BILINEAR", new_height=None, new_width=None, **SAMPLED)
_options(17, "Reshape", "RESHAPE", new_shape=INTS)
_options(18, "SkipGram", "SKIP_GRAM", ngram_size=INT, max_skip_size=INT, include_all_ngrams=BOOL)
_options(19, "SpaceToDepth", "SPACE_TO_DEPTH", block_size=INT)
_options(20, "EmbeddingLookupSparse", "EMBEDDING_LOOKUP_SPARSE", combiner=enum("SUM", "MEAN", "SQRTN"))
_options(21, "Mul", "MUL", **FUSED)
_options(23, "Gather", "GATHER", axis=INT, batch_dims=INT)
_options(27, "Reducer", "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL", keep_dims=BOOL)
_options(28, "Sub", "SUB", **FUSED, pot_scale_int16=TRUE)
_options(29, "Div", "DIV", **FUSED)
_options(30, "Squeeze", "SQUEEZE", squeeze_dims=INTS)
_options(31, "SequenceRNN", "UNIDIRECTIONAL_SEQUENCE_RNN", time_major=BOOL, **FUSED, **HYBRID)
_options(32, "StridedSlice", "STRIDED_SLICE", **MASKS, offset=BOOL)
_options(35, "Split", "SPLIT", num_splits=INT)
_options(40, "ArgMax", "ARG_MAX", output_type=TYPE)
_options(49, "TransposeConv", "TRANSPOSE_CONV", **STRIDED, **FUSED, quantized_bias_type=TYPE)
_options(50, "SparseToDense", "SPARSE_TO_DENSE", validate_indices=BOOL)
_options(55, "Shape", "SHAPE", out_type=TYPE)
_options(57, "ArgMin", "ARG_MIN", output_type=TYPE)
_options(58, "FakeQuant", "FAKE_QUANT", min=FLOAT, max=FLOAT, num_bits=INT, narrow_range=BOOL)
_options(59, "Pack", "PACK", values_count=INT, axis=INT)
_options(61, "OneHot", "ONE_HOT", axis=INT)
_options(64, "Unpack", "UNPACK", num=INT, axis=INT)
_options(69, "BidirectionalSequenceLSTM", "BIDIRECTIONAL_SEQUENCE_LSTM", **FUSED, **CLIPPED, merge_outputs=BOOL,
         time_major=TRUE, **HYBRID)
_options(70, "BidirectionalSequenceRNN", "BIDIRECTIONAL_SEQUENCE_RNN", time_major=BOOL, **FUSED, merge_outputs=BOOL,
         **HYBRID)
_options(71, "UnidirectionalSequenceLSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", **FUSED, **CLIPPED, time_major=BOOL,
         **HYBRID, diagonal_recurrent_tensors=BOOL)
_options(74, "ResizeNearestNeighbor", "RESIZE_NEAREST_NEIGHBOR", **SAMPLED)
_options(75, "LeakyRelu", "LEAKY_RELU", alpha=FLOAT)
_options(77, "MirrorPad", "MIRROR_PAD", mode=enum("REFLECT", "SYMMETRIC"))
_options(79, "SplitV", "SPLIT_V", num_splits=INT)
_options(80, "Unique", "UNIQUE", idx_out_type=replace(TYPE, default="int32"))
_options(87, "ReverseSequence", "REVERSE_SEQUENCE", seq_dim=INT, batch_dim=INT)
_options(92, "If", "IF", then_subgraph_index=INT, else_subgraph_index=INT)
_options(93, "While", "WHILE", cond_subgraph_index=INT, body_subgraph_index=INT)
_options(94, "DepthToSpace", "DEPTH_TO_SPACE", block_size=INT)
_options(101, "BatchMatMul", "BATCH_MATMUL", adj_x=BOOL, adj_y=BOOL, **HYBRID)
_options(102, "Cumsum", "CUMSUM", exclusive=BOOL, reverse=BOOL)
_options(103, "CallOnce", "CALL_ONCE", init_subgraph_index=INT)
_options(106, "Conv3D", "CONV_3D CONV_3D_TRANSPOSE", padding=PADDING, stride_d=INT, stride_w=INT, stride_h=INT, **FUSED,
         dilation_d_factor=ONE, **DILATED)
_options(107, "Hashtable", "HASHTABLE", table_id=INT, key_dtype=TYPE, value_dtype=TYPE)
_options(111, "VarHandle", "VAR_HANDLE", container=STRING, shared_name=STRING)
_options(114, "Random", "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL", seed=LONG, seed2=LONG)
_options(115, "Bucketize", "BUCKETIZE", boundaries=numbers("f"))
_options(116, "Gelu", "GELU", approximate=BOOL)
_options(SECOND_UNION + 20, "ReduceWindow", "REDUCE_WINDOW",
         reduce_function=enum("UNSUPPORTED", "ADD", "MUL", "MINIMUM", "MAXIMUM", "ALL", "ANY", code="i"))
_options(SECOND_UNION + 21, "StableHLOComposite", "STABLEHLO_COMPOSITE", name=STRING, decomposition_subgraph_index=INT)
_stablehlo_options(1, "Concatenate", "CONCATENATE", dimension=LONG)
_stablehlo_options(2, "BroadcastInDim", "BROADCAST_IN_DIM", broadcast_dimensions=LONGS)
_stablehlo_options(3, "Slice", "SLICE", start_indices=LONGS, limit_indices=LONGS, strides=LONGS)
_stablehlo_options(4, "Convolution", "CONVOLUTION", window_strides=LONGS, padding=LONGS, lhs_dilation=LONGS,
                   rhs_dilation=LONGS, window_reversal=numbers("?"), input_batch_dimension=LONG,
                   input_feature_dimension=LONG, input_spatial_dimensions=LONGS, kernel_input_feature_dimension=LONG,
                   kernel_output_feature_dimension=LONG, kernel_spatial_dimensions=LONGS, output_batch_dimension=LONG,
                   output_feature_dimension=LONG, output_spatial_dimensions=LONGS, feature_group_count=LONG,
                   batch_group_count=LONG)
_stablehlo_options(6, "Reduce", "REDUCE", dimensions=LONGS, body_subgraph_index=INT)
_stablehlo_options(7, "Scatter", "SCATTER", indices_are_sorted=None, update_window_dims=LONGS,
                   inserted_window_dims=LONGS, scatter_dims_to_operand_dims=LONGS, index_vector_dim=LONG,
                   unique_indices=None, update_computation_subgraph_index=INT)
_stablehlo_options(8, "Compare", "COMPARE", comparison_direction=enum("EQ", "NE", "GE", "GT", "LE", "LT", code="I"),
                   compare_type=enum("NOTYPE", "FLOAT", "FLOAT_TOTAL_ORDER", "SIGNED", "UNSIGNED", code="I"))
_stablehlo_options(9, "DynamicSlice", "DYNAMIC_SLICE", slice_sizes=LONGS)
_stablehlo_options(10, "Pad", "PAD", edge_padding_low=LONGS, edge_padding_high=LONGS, interior_padding=LONGS)
_stablehlo_options(11, "Iota", "IOTA", iota_dimension=LONG)
_stablehlo_options(12, "DotGeneral", "DOT_GENERAL", lhs_batching_dimensions=LONGS, rhs_batching_dimensions=LONGS,
                   lhs_contracting_dimensions=LONGS, rhs_contracting_dimensions=LONGS)
_stablehlo_options(13, "ReduceWindow", "REDUCE_WINDOW", window_dimensions=LONGS, window_strides=LONGS,
                   base_dilations=LONGS, window_dilations=LONGS, padding=LONGS, body_subgraph_index=INT)
_stablehlo_options(14, "Sort", "SORT", dimension=LONG, is_stable=None, comparator_subgraph_index=INT)
_stablehlo_options(15, "While", "WHILE", cond_subgraph_index=INT, body_subgraph_index=INT)
_stablehlo_options(16, "Gather", "GATHER", offset_dims=LONGS, collapsed_slice_dims=LONGS, start_index_map=LONGS,
                   index_vector_dim=LONG, slice_sizes=LONGS)
_stablehlo_options(17, "Transpose", "TRANSPOSE", permutation=LONGS)
_stablehlo_options(19, "RngBitGenerator", "RNG_BIT_GENERATOR", algorithm=enum("DEFAULT", "PHILOX", "THREEFRY"))
_stablehlo_options(23, "Case", "CASE", branch_subgraph_indices=INTS)
# fmt: on
