"""The kind of each of JAX's primitives."""

from __future__ import annotations

from dbgext.operators.reading import by_name
from dbgext.runs.kinds import Kind

_KINDS: dict[str, Kind] = by_name(
    {
        "dot_general": Kind.MATMUL,
        "conv_general_dilated": Kind.CONVOLUTION,
        "reduce_window_max reduce_window_min reduce_window_sum select_and_scatter_add": Kind.POOLING,
        "tanh logistic erf erfc": Kind.ACTIVATION,
        """reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or cumsum cumprod cummax cummin
        cumlogsumexp""": Kind.REDUCTION,
        """add add_any sub mul div rem pow integer_pow square sqrt rsqrt cbrt exp exp2 expm1 log log1p neg abs
        max min clamp sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh erf_inv lgamma digamma
        one_minus_square real imag conj complex""": Kind.ELEMENTWISE,
        """eq ne lt le gt ge eq_to lt_to le_to and or xor not is_finite sign floor ceil round argmax argmin
        sort top_k shift_left shift_right_logical shift_right_arithmetic""": Kind.DECISION,
        "convert_element_type reduce_precision": Kind.CAST,
        "select_n gather scatter scatter-add dynamic_slice dynamic_update_slice": Kind.GATHER,
        "concatenate stack scan_stack pad rev tile": Kind.REARRANGE,
        """reshape broadcast_in_dim squeeze transpose slice split unstack scan_row stop_gradient name
        sharding_constraint reshard optimization_barrier""": Kind.VIEW,
        "copy device_put": Kind.COPY,
        "iota platform_index": Kind.CONSTANT,
        "empty empty2": Kind.ALLOCATION,
        "jit scan while cond shard_map pallas_call custom_linear_solve": Kind.COMPILED,
    }
)


def kind_of(op: str, has_only_literals: bool) -> Kind:
    if op.startswith(("random_", "threefry", "rng_")):
        return Kind.RANDOM
    return Kind.CONSTANT if op == "broadcast_in_dim" and has_only_literals else _KINDS.get(op, Kind.OTHER)
