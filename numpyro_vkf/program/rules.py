"""How dependence passes through the operations that are not elementwise."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_vkf.program import degrees
from numpyro_vkf.program.degrees import CHOICE, JUMP, NONLINEAR, PRODUCT, SELECTION, SUMMED
from numpyro_vkf.program.labels import Dependence, broadcast, compact, join, namespace
from numpyro_vkf.runtime.eager import fetched


class Operation(NamedTuple):
    """An equation, as a rule sees it."""

    name: str
    params: dict[str, Any]
    operands: list[Dependence]
    inputs: list[Any]  # their shapes and types
    outputs: list[Any]
    value: Callable[[int], Any]  # an operand's value if the data give it, or else None
    predicate: Callable[[int], Any]  # the same, but None too unless the analysis is skipping zeros
    nonzero: Callable[[int], Any]  # where an operand may be other than zero, at its full rank or as one flag

    def whole(self, position: int) -> Dependence:
        """An operand in its full shape."""
        return Dependence(*(broadcast(x, self.inputs[position].shape) for x in self.operands[position]))


def _broadcast_in_dim(x: Any, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    x = x.transpose(np.argsort(broadcast_dimensions).tolist())
    return broadcast(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: Any, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# These only rearrange one array. NumPy does that to a broadcast array without writing it out.
REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "slice": _slice,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "squeeze": lambda x, dimensions, **_: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "rev": lambda x, dimensions, **_: namespace(x).flip(x, tuple(dimensions)),
    "tile": lambda x, reps, **_: namespace(x).tile(x, reps),
    "split": lambda x, sizes, axis, **_: namespace(x).split(x, np.cumsum(sizes)[:-1].tolist(), axis),
    "unstack": lambda x, axis, **_: list(namespace(x).moveaxis(x, axis, 0)),
}


def _rearrange(op: Operation) -> list[Dependence]:
    fields = [REARRANGEMENTS[op.name](x, **op.params) for x in op.whole(0)]
    each = zip(*fields) if isinstance(fields[0], list) else [fields]
    return [Dependence(*map(compact, parts)) for parts in each]


def _concatenate(op: Operation) -> Dependence:
    is_stack = op.name == "stack"
    axis = op.params["axis" if is_stack else "dimension"]
    sizes = [1 if is_stack else x.shape[axis] for x in op.inputs]

    def concatenate(parts: Sequence[Any]) -> Any:
        xp = namespace(*parts)
        parts = [xp.expand_dims(x, axis) for x in parts] if is_stack else parts
        shape = np.max([x.shape for x in parts], 0).tolist()
        parts = [broadcast(x, [*shape[:axis], n, *shape[axis + 1 :]]) for x, n in zip(parts, sizes)]
        return xp.concatenate(parts, axis)

    return Dependence(*map(concatenate, zip(*op.operands)))


def _pad(op: Operation) -> Dependence:
    def pad(x: Any, filler: Any) -> Any:
        xp = namespace(x, filler)
        for axis, (low, high, gap) in enumerate(op.params["padding_config"]):
            if low or high or gap:
                size = op.inputs[0].shape[axis]
                source, offset = np.divmod(np.arange(op.outputs[0].shape[axis]) - low, gap + 1)
                is_kept = ((offset == 0) & (source >= 0) & (source < size)).reshape(-1, *[1] * (x.ndim - axis - 1))
                x = xp.where(is_kept, xp.take(x, source.clip(0, x.shape[axis] - 1), axis), filler)
        return x

    return Dependence(*map(pad, *op.operands))


def _on_device(function: Callable[..., Any], *operands: Dependence) -> Dependence:
    """`function` of each field. The result comes back to NumPy if it can, with its repeats dropped."""

    def apply(*fields: Any) -> Any:
        result = fetched(function(*fields))
        for axis in range(result.ndim if isinstance(result, np.ndarray) else 0):
            first = result.take([0], axis)
            result = first if (result == first).all() else result
        return result

    return Dependence(*map(apply, *operands))


def _any_of(options: Dependence, axes: Sequence[int]) -> Dependence:
    """Some element along `axes`. Links are undone only if all the elements have the same one."""
    kinds = sum((options.degree == x).any() for x in (degrees.AFFINE, degrees.EXPONENTIAL, degrees.LOGISTIC))
    degree = namespace(options.degree).where(kinds > 1, options.through(SUMMED).degree, options.degree)
    return options._replace(degree=degree).mixed(axes)


def _gather(op: Operation) -> Dependence:
    numbers, indices, source = op.params["dimension_numbers"], op.value(1), op.operands[0]
    if indices is None:
        indices, source = np.zeros(op.inputs[1].shape, op.inputs[1].dtype), _any_of(source, numbers.start_index_map)
    params = op.params | {"fill_value": 0}

    def gather(x: Any) -> Any:
        return lax.gather_p.bind(jnp.broadcast_to(x, op.inputs[0].shape), indices, **params)

    chosen = op.operands[1].map(lambda x: namespace(x).expand_dims(x.max(-1), tuple(numbers.offset_dims)))
    return chosen.through(SELECTION, _on_device(gather, source))


def _dynamic_slice(op: Operation) -> Dependence:
    starts, result = [op.value(i) for i in range(1, len(op.inputs))], op.operands[0]
    for axis, (start, size) in enumerate(zip(starts, op.outputs[0].shape)):
        if (slack := op.inputs[0].shape[axis] - size) and start is None:
            result = _any_of(result, [axis])
        elif slack:
            index = start.clip(0, slack) + np.arange(size)
            taken = [x if x.shape[axis] == 1 else namespace(x, index).take(x, index, axis) for x in result]
            result = Dependence(*taken)
    return join(*op.operands[1:], Dependence.none(0)).through(SELECTION, result)


def _dynamic_update_slice(op: Operation) -> Dependence:
    starts = [op.value(i) for i in range(2, len(op.inputs))]
    if not any(start is None for start in starts):
        return _on_device(lambda x, y: lax.dynamic_update_slice_p.bind(x, y, *starts), op.whole(0), op.whole(1))
    movable = np.flatnonzero(np.not_equal(op.inputs[0].shape, op.inputs[1].shape)).tolist()
    either = op.operands[0].through(CHOICE, _any_of(op.operands[1], movable))
    return join(*op.operands[2:]).through(SELECTION, either)


def _scatter(op: Operation) -> Dependence:
    numbers, indices = op.params["dimension_numbers"], op.value(1)
    places = np.zeros(op.inputs[1].shape, op.inputs[1].dtype) if indices is None else indices

    def place(updates: Any) -> Any:
        nothing, updates = jnp.zeros(op.inputs[0].shape, np.int32), jnp.broadcast_to(updates, op.inputs[2].shape)
        return lax.scatter_max(nothing, places, updates, numbers, mode=op.params["mode"])

    chosen = op.operands[1].map(lambda x: namespace(x).expand_dims(x.max(-1), tuple(numbers.update_window_dims)))
    placed = _on_device(place, chosen.through(SELECTION, op.operands[2]))
    if indices is None:
        placed = placed.through(SUMMED).mixed(numbers.scatter_dims_to_operand_dims)
    elif op.name == "scatter":
        return _where(op.operands[0], fetched(place(np.int32(1))) == 0).through(CHOICE, placed)
    is_linear = op.name in ("scatter", "scatter-add", "scatter-sub")
    return op.operands[0].through(SUMMED if is_linear else NONLINEAR, placed)


def _where(x: Dependence, counts: Any) -> Dependence:
    counts = compact(counts)
    return x if namespace(counts) is np and counts.all() else x.map(lambda field: field * counts)


def _multiply(op: Operation) -> Dependence:
    return _where(_where(op.operands[0].through(PRODUCT, op.operands[1]), op.nonzero(0)), op.nonzero(1))


def _select(op: Operation) -> Dependence:
    which, result = op.predicate(0), Dependence.none(0)
    for position, case in enumerate(op.operands[1:]):
        result = result.through(CHOICE, case if which is None else _where(case, compact(which) == position))
    return op.operands[0].through(SELECTION, result)


def _dot(op: Operation) -> Dependence:
    contracted, batch = op.params["dimension_numbers"]

    def aligned(x: Any, side: int) -> Any:
        """With the result's axes, and then the contracted ones."""
        free = [axis for axis in range(x.ndim) if axis not in (*batch[side], *contracted[side])]
        others = op.outputs[0].ndim - len(batch[side]) - len(free)
        first = len(batch[side]) + len(free) * (side == 0)
        x = x.transpose(*batch[side], *free, *contracted[side])
        return namespace(x).expand_dims(x, tuple(range(first, first + others)))

    def contract(side: int) -> Dependence:
        counts, axes = compact(op.nonzero(1 - side)), tuple(range(-len(contracted[side]), 0))
        counts = aligned(counts, 1 - side) if counts.ndim else counts

        def largest(x: Any) -> Any:
            x = aligned(x, side)
            shape = np.broadcast_shapes(x.shape, counts.shape)
            return namespace(x, counts).max(broadcast(x, shape), axes, where=counts, initial=0)

        return op.operands[side].map(largest).through(SUMMED)

    return contract(0).through(PRODUCT, contract(1))


def _windows(x: Dependence, shape: Sequence[int], *window: Any) -> Dependence:
    """The join over each window of an array of `shape`. `window` are the arguments of `lax.reduce_window`."""
    return _on_device(lambda x: lax.reduce_window(jnp.broadcast_to(x, shape), np.int32(0), lax.max, *window), x)


def _reduce_window(op: Operation) -> Dependence:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    result = _windows(op.operands[0], op.inputs[0].shape, *(op.params[name] for name in names))
    return result.through(SUMMED if op.name.endswith("sum") else NONLINEAR)


def _convolve(op: Operation) -> Dependence:
    """An output reads a window of its group's input features, and the whole of its own kernel."""
    params, numbers = op.params, op.params["dimension_numbers"]
    if params["batch_group_count"] > 1:
        return tie_everything(op.operands, op.outputs[0].ndim)
    shape = [op.inputs[0].shape[axis] for axis in numbers.lhs_spec]
    features, group, *taps = (op.inputs[1].shape[axis] for axis in numbers.rhs_spec)
    signal = op.operands[0].map(lambda x: x.transpose(numbers.lhs_spec))
    strides, padding = (1, group, *params["window_strides"]), ((0, 0), (0, 0), *params["padding"])
    dilations = (1, 1, *params["lhs_dilation"]), (1, 1, *params["rhs_dilation"])
    signal = _windows(signal, shape, (1, group, *taps), strides, padding, *dilations)
    signal = signal.map(lambda x: x.repeat(features // x.shape[1], 1))
    kernel = op.operands[1].map(lambda x: x.transpose(numbers.rhs_spec)).mixed(range(1, len(shape)))
    result = signal.through(SUMMED).through(PRODUCT, kernel.through(SUMMED).map(lambda x: x.swapaxes(0, 1)))
    return result.map(lambda x: x.transpose(np.argsort(numbers.out_spec).tolist()))


def _table_of(op: Operation) -> np.ndarray:
    """For an output that is drawn from many elements."""
    if op.outputs[0].dtype.kind not in "fc":
        return JUMP
    return SUMMED if op.name in ("reduce_sum", "cumsum", "fft") else NONLINEAR


def _reduce(op: Operation) -> Dependence:
    axes = tuple(op.params["axes"])
    result = op.operands[0].mixed(axes).map(lambda x: x.squeeze(axes))
    is_copy = math.prod(op.inputs[0].shape[axis] for axis in axes) == 1 and op.name.startswith("reduce")
    return result if is_copy else result.through(_table_of(op))


def _accumulate(op: Operation) -> Dependence:
    axis = op.params["axis"]
    flips = (axis,) if op.params["reverse"] else ()

    def running_join(x: Any) -> Any:
        xp = namespace(x)
        return xp.flip(xp.maximum.accumulate(xp.flip(x, flips), axis), flips)

    return op.operands[0].map(running_join).through(_table_of(op))


def _sort(op: Operation) -> list[Dependence]:
    """Sorted keys are continuous. What is sorted along with them jumps where two keys cross."""
    axes, operands = [op.params.get("dimension", op.params.get("axis", -1))], op.operands
    keys = join(*operands[: op.params.get("num_keys", 1)]).mixed(axes)
    carried = [keys.through(SELECTION, _any_of(x, axes)) for x in operands[1:]] or [keys.through(JUMP)]
    return [keys.through(NONLINEAR), *carried]


def _on_trailing_axes(op: Operation) -> list[Dependence]:
    """Linear algebra and Fourier transforms keep their leading axes apart."""
    own = len(op.params["fft_lengths"]) if op.name == "fft" else 1 if op.name in _ON_VECTORS else 2
    batch = tuple(range(op.inputs[0].ndim - own))
    result = join(*(x.map(lambda f: f.max(tuple(range(len(batch), f.ndim)))) for x in op.operands))

    def as_output(like: Any) -> Dependence:
        expanded = result.map(lambda x: x.reshape(x.shape + (1,) * (like.ndim - x.ndim)))
        return expanded.through(_table_of(op._replace(outputs=[like])))

    return list(map(as_output, op.outputs))


def _triangular_solve(op: Operation) -> Dependence:
    matrix = op.operands[0].mixed([-2, -1]).through(NONLINEAR)
    return matrix.through(PRODUCT, op.operands[1].mixed([-2 if op.params["left_side"] else -1]).through(SUMMED))


def tie_everything(operands: Sequence[Dependence], rank: int) -> Dependence:
    """The rule for an unknown operation."""
    return join(Dependence.none(rank), *(x.map(lambda field: field.max()) for x in operands)).through(JUMP)


_ON_VECTORS = ("lu_pivots_to_permutation", "tridiagonal_solve")
_ON_MATRICES = "cholesky eig eigh fft geqrf geqp3 hessenberg householder_product lu qr schur svd tridiagonal"
_REDUCTIONS = "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin"

RULES: dict[str, Callable[[Operation], Any]] = {
    **dict.fromkeys(REARRANGEMENTS, _rearrange),
    **dict.fromkeys(["concatenate", "stack"], _concatenate),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"], _scatter),
    **dict.fromkeys(_REDUCTIONS.split(), _reduce),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], _accumulate),
    **dict.fromkeys(["reduce_window_sum", "reduce_window_max", "reduce_window_min"], _reduce_window),
    **dict.fromkeys([*_ON_MATRICES.split(), *_ON_VECTORS], _on_trailing_axes),
    **dict.fromkeys(["sort", "top_k"], _sort),
    **dict.fromkeys(["optimization_barrier", "device_put"], lambda op: op.operands),
    "pad": _pad,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "mul": _multiply,
    "select_n": _select,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "triangular_solve": _triangular_solve,
}
