"""Graph rewrites, which produce the form that the lowerings accept. To add a pass, list it in PASSES."""

from nnjit.compiler.passes.attention import fuse_attention
from nnjit.compiler.passes.canonicalization import canonicalize, eliminate_common_subexpressions
from nnjit.compiler.passes.contractions import legalize_contractions
from nnjit.compiler.passes.decomposition import decompose_softmax, pad_symbolic_columns, use_index_maps
from nnjit.compiler.passes.fusion import fuse_elementwise, fuse_reduction_prologues, rematerialize_widening
from nnjit.compiler.passes.manager import Pass, PassContext, run_passes
from nnjit.compiler.passes.padding import merge_sibling_pads
from nnjit.compiler.passes.relaxed import use_coarse_erf, use_int16_products
from nnjit.compiler.passes.relaxed_attention import use_int16_attention
from nnjit.compiler.passes.row_extremes import fuse_row_extremes
from nnjit.compiler.passes.sharing import parameterize_literals
from nnjit.compiler.passes.signedness import unify_signedness
from nnjit.compiler.passes.subsampling import hoist_strides
from nnjit.compiler.passes.transposes import sink_transposes
from nnjit.compiler.passes.upsampling import convolve_before_upsampling
from nnjit.compiler.passes.widening import store_widened_activations
from nnjit.ir import Graph

__all__ = ["PASSES", "PassContext", "optimize_graph"]

PASSES: list[Pass] = [
    fuse_attention,
    use_int16_attention,
    decompose_softmax,
    canonicalize,
    sink_transposes,
    eliminate_common_subexpressions,
    convolve_before_upsampling,
    hoist_strides,
    pad_symbolic_columns,
    unify_signedness,
    legalize_contractions,
    use_int16_products,
    use_coarse_erf,
    use_index_maps,
    rematerialize_widening,
    store_widened_activations,
    fuse_elementwise,
    fuse_reduction_prologues,
    fuse_row_extremes,
    merge_sibling_pads,
    parameterize_literals,
]


def optimize_graph(graph: Graph, context: PassContext) -> Graph:
    return run_passes(PASSES, graph, context)
