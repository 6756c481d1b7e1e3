"""One form of kernel for three back ends of Pallas: Triton, Mosaic GPU and a TPU's Mosaic.

Each program of a grid folds a sequence of blocks into a few arrays. Integer tables say which blocks
and how many, so a kernel reads pages and experts in place. Without the device, it is interpreted.

JAX's own paged attention takes no tree's mask, and its products do not take specdec's formats.

XLA takes over for what a back end cannot tile, such as four bits in groups of 16, and for attention
with a position bias. A head's size must be a power of two for Triton, a multiple of 32 up to 256
for Mosaic GPU, and a multiple of 128 for a TPU. On a mesh that splits layers, dense products go to
XLA too, while attention and experts keep their kernels. No tile size has been tuned on a device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specdec.ops.native import vary, varying_axes
from specdec.ops.platforms import precision_for, tuning


class Steps(NamedTuple):
    """What a step needs that each back end does in its own way."""

    dot: Callable[..., Array]
    """`dot(total, left, rights, transposed=False)` adds `left @ concatenate(rights)` to `total`.

    Operands are arrays or blocks. With `transposed`, the right one is.
    """
    rows: Callable[[Any, int, int], Array]
    """Of a block: from that row on, so many."""
    repeated: Callable[[Any, int, int], Array]
    """Of a block: that row so many times, in float32."""


class Block(NamedTuple):
    """A part of an array's last two axes."""

    array: Array
    shape: tuple[int, int]
    locate: Callable[..., tuple[Any, ...]]
    """From the program's indices, the step and the tables: leading indices, then the block's."""
    is_fixed: bool = False
    """The same left operand at every step."""


class Total(NamedTuple):
    """A float32 array that each program carries from step to step."""

    shape: tuple[int, ...]
    start: float = 0.0
    columns: int = 0
    """Of the result, in which a matrix lies beside those of the grid's last axis."""


class Fold(NamedTuple):
    name: str
    grid: tuple[int, ...]
    steps: Callable[..., Any]
    """From the program's indices and the tables: how many steps it takes."""
    most_steps: Array | int
    step: Callable[..., tuple[Array, ...]]
    """From `Steps`, the indices, the step, the tables, the blocks and the totals: new totals."""
    tables: Sequence[Array]
    blocks: Sequence[Block]
    totals: Sequence[Total]


def run(fold: Fold, backend: str) -> list[Array]:
    """Gives `[*grid, rows]` for a vector, and `[*grid[:-1], rows, columns]` for a matrix."""
    call = {"triton": _on_triton, "mosaic": _on_mosaic_gpu, "tpu": _on_tpu}[backend]
    is_interpreted = jax.default_backend() == "cpu" and not tuning().is_absent
    operands = *fold.tables, *(block.array for block in fold.blocks)
    return [vary(x, varying_axes(operands)) for x in call(fold, is_interpreted)(*operands)]


def spread(values: Array, shape: tuple[int, ...]) -> Array:
    """A vector total along the rows of a matrix. On a TPU it already has a last axis of 1."""
    return lax.broadcast_in_dim(values, shape, tuple(range(values.ndim)))


def _plain_dot(total: Array, left: Any, rights: Sequence[Any], transposed: bool = False) -> Array:
    right = rights[0][...] if len(rights) == 1 else jnp.concatenate([x[...] for x in rights])
    return total + lax.dot_general(
        left[...],
        right.astype(left.dtype),
        (((1,), (int(transposed),)), ((), ())),
        precision=precision_for(left.dtype),
        preferred_element_type=jnp.float32,
    )


def _results(fold: Fold) -> list[Any]:
    shapes = (
        (*fold.grid[:-1], x.shape[0], x.columns) if x.columns else (*fold.grid, *x.shape)
        for x in fold.totals
    )
    return [jax.core.ShapedArray(shape, jnp.float32) for shape in shapes]


def _parted(fold: Fold, refs: Sequence[Any]) -> tuple[Any, Any, Any]:
    """Tables, operands and results."""
    first, second = len(fold.tables), len(fold.tables) + len(fold.blocks)
    return refs[:first], refs[first:second], refs[second:]


def _place(ref: Any, shape: tuple[int, ...], index: tuple[Any, ...]) -> tuple[Any, ...]:
    """A block that would overhang steps back, so its columns are computed twice."""
    from jax.experimental import pallas as pl

    def cut(number: Any, size: int, whole: int) -> Any:
        first = number * size
        if whole % size:
            first = pl.multiple_of(jnp.minimum(first, whole - size), math.gcd(size, whole))
        return pl.ds(first, size)

    return *index[:-2], *map(cut, index[-2:], shape, ref.shape[-2:])


def _result_view(ref: Any, total: Total, ids: tuple[Any, ...]) -> Any:
    return ref.at[_place(ref, total.shape, (*ids[:-1], 0, ids[-1])) if total.columns else ids]


class _Window:
    """A block for Triton, which cannot index a view of a reference."""

    def __init__(self, ref: Any, place: tuple[Any, ...]) -> None:
        self._ref, self._place = ref, place
        self.shape, self.dtype = (place[-2].size, place[-1].size), ref.dtype

    def __getitem__(self, _: Any) -> Array:
        return self._ref[self._place]

    def part(self, axis: int, first: int, size: int) -> Array:
        place = list(self._place)
        place[axis] = type(place[axis])(place[axis].start + first, size)
        return self._ref[tuple(place)]


def _on_triton(fold: Fold, is_interpreted: bool) -> Any:
    from jax.experimental import pallas as pl

    def dot(total: Array, left: Any, rights: Sequence[Any], transposed: bool = False) -> Array:
        size = rights[0].shape[0]  # Triton cannot concatenate.
        for i, right in enumerate(rights):
            own = left if len(rights) == 1 else left.part(-1, i * size, size)
            total = _plain_dot(total, own, [right], transposed)
        return total

    def repeated(block: _Window, row: int, count: int) -> Array:
        return jnp.broadcast_to(block.part(-2, row, 1).astype(jnp.float32), (count, block.shape[1]))

    steps = Steps(dot, lambda block, first, count: block.part(-2, first, count), repeated)

    def kernel(*refs: Any) -> None:
        tables, operands, results = _parted(fold, refs)
        ids = _unravelled(pl.program_id(0), fold.grid)

        def view(ref: Any, block: Block, step: Any) -> Any:
            return _Window(ref, _place(ref, block.shape, block.locate(ids, step, tables)))

        pairs = list(zip(operands, fold.blocks, strict=True))
        fixed = [view(*pair, 0)[...] if pair[1].is_fixed else None for pair in pairs]

        def one(step: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
            blocks = [view(*p, step) if x is None else x for p, x in zip(pairs, fixed, strict=True)]
            return fold.step(steps, ids, step, tables, blocks, totals)

        start = tuple(jnp.full(x.shape, x.start, jnp.float32) for x in fold.totals)
        found = lax.fori_loop(0, fold.steps(ids, tables), one, start)
        for ref, total, values in zip(results, fold.totals, found, strict=True):
            _result_view(ref, total, ids)[...] = values

    settings: Any = {"interpret": True}
    if not is_interpreted:
        from jax.experimental.pallas import triton

        settings = {"compiler_params": triton.CompilerParams(num_warps=4, num_stages=_stages(fold))}
    grid = (math.prod(fold.grid),)
    return pl.pallas_call(kernel, _results(fold), grid=grid, name=fold.name, **settings)


def _on_mosaic_gpu(fold: Fold, is_interpreted: bool) -> Any:
    """With the `mma` of every card from Ampere on, which suits products of few rows."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu

    gpu: Any = mosaic_gpu  # An older JAX, which never comes here, lacks much of this.

    def tiled(shape: tuple[int, ...], dtype: Any) -> tuple[Any, ...]:
        size = jnp.dtype(dtype).itemsize
        if shape[0] < 16:  # Scales, which are read row by row.
            return ()
        # Before Hopper, each of four warps copies whole tiles.
        swizzle = math.gcd(shape[1] * size // (1 + (shape[0] < 32)), 128)
        return gpu.TilingTransform((8, swizzle // size)), gpu.SwizzleTransform(swizzle)

    def layout(kind: Any, rows: int, dtype: Any = jnp.bfloat16) -> Any:
        return kind(dtype, m_warps=math.gcd(rows // 16, 4))

    def part(block: Any, first: int, count: int) -> Array:
        wanted = layout(gpu.Layout.MMA_ACC, 16)
        return gpu.load(block.at[pl.ds(first, count)], layout=wanted, optimized=False)

    def repeated(block: Any, row: int, count: int) -> Array:
        wanted = layout(gpu.Layout.MMA_ACC, 16)
        values = gpu.load(block.at[row], layout=wanted.reduce(0), optimized=False)
        values = lax.broadcast_in_dim(values.astype(jnp.float32), (count, block.shape[1]), (1,))
        return gpu.layout_cast(values, wanted)

    def loaded(parts: Sequence[Any], wanted: Any, transposed: bool = False) -> Array:
        """Computed arrays reach the layout that `mma` wants through shared memory."""
        if not isinstance(parts[0], jax.Array) or isinstance(parts[0], jax.Ref):
            return gpu.load(parts[0].T if transposed else parts[0], layout=wanted)
        (rows, columns), dtype = parts[0].shape, parts[0].dtype

        def through(scratch: Any) -> Array:
            for i, values in enumerate(parts):
                scratch[pl.ds(i * rows, rows)] = values
            return gpu.load(scratch, layout=wanted)

        shape = rows * len(parts), columns
        return pl.run_scoped(through, gpu.SMEM(shape, dtype, transforms=tiled(shape, dtype)))

    def kernel(*refs: Any) -> None:
        tables, operands, results = _parted(fold, refs)
        ids, rows = _unravelled(lax.axis_index("program"), fold.grid), fold.totals[0].shape[0]
        pairs = list(zip(operands, fold.blocks, strict=True))
        moving = [pair for pair in pairs if not pair[1].is_fixed]
        fixed = [
            gpu.load(
                ref.at[_place(ref, block.shape, block.locate(ids, 0, tables))],
                layout=layout(gpu.Layout.MMA_LHS, rows, ref.dtype),
                optimized=False,
            )
            if block.is_fixed
            else None
            for ref, block in pairs
        ]

        def dot(total: Array, left: Any, rights: Sequence[Any], transposed: bool = False) -> Array:
            if not any(left is x for x in fixed):
                left = loaded([left], layout(gpu.Layout.MMA_LHS, rows, left.dtype))
            right = loaded(rights, layout(gpu.Layout.MMA_RHS, rows, left.dtype), transposed)
            if is_interpreted:  # The interpreter lacks `mma`.
                return _plain_dot(total, left, [right])
            return gpu.mma(gpu.layout_cast(total, layout(gpu.Layout.MMA_ACC, rows)), left, right)

        def one(step: tuple[Array], *rest: Any) -> tuple[Array, ...]:
            arrived = iter(rest[:-1])
            blocks = [next(arrived) if x is None else x for x in fixed]
            return fold.step(Steps(dot, part, repeated), ids, step[0], tables, blocks, rest[-1])

        def spec(ref: Any, block: Block) -> Any:
            return gpu.BlockSpec(
                (*[None] * (ref.ndim - 2), *block.shape),
                lambda step: block.locate(ids, step, tables),
                transforms=tiled(block.shape, ref.dtype),
                oob_fill_mode=gpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )

        found = gpu.emit_pipeline(
            one,
            grid=(fold.steps(ids, tables),),
            in_specs=[spec(*pair) for pair in moving],
            max_concurrent_steps=_stages(fold),
            init_carry=tuple(jnp.full(x.shape, x.start, jnp.float32) for x in fold.totals),
        )(*(ref for ref, _ in moving))
        for ref, total, values in zip(results, fold.totals, found, strict=True):
            gpu.store(_result_view(ref, total, ids), values, optimized=False)

    return gpu.kernel(
        kernel,
        out_type=_results(fold),
        grid=(math.prod(fold.grid),),
        grid_names=("program",),
        kernel_name=fold.name,
        interpret=gpu.InterpretGPUParams() if is_interpreted else None,
    )


def _on_tpu(fold: Fold, is_interpreted: bool) -> Any:
    """The steps are the grid's last axis. A spare one names the same blocks, and so reads none."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu

    def repeated(block: Any, row: int, count: int) -> Array:
        values = block[...].astype(jnp.float32)[row : row + 1]
        return jnp.broadcast_to(values, (count, block.shape[1]))

    steps = Steps(_plain_dot, lambda block, first, count: block[pl.ds(first, count), :], repeated)
    rank = len(fold.grid)

    def kernel(*refs: Any) -> None:
        tables, blocks, results = _parted(fold, refs)
        ids, step = tuple(map(pl.program_id, range(rank))), pl.program_id(rank)

        @pl.when(step == 0)
        def _() -> None:
            for ref, total in zip(results, fold.totals, strict=True):
                ref[...] = jnp.full(ref.shape, total.start, jnp.float32)

        @pl.when(step < fold.steps(ids, tables))
        def _() -> None:
            totals = tuple(ref[...] for ref in results)
            found = fold.step(steps, ids, step, tables, blocks, totals)
            for ref, values in zip(results, found, strict=True):
                ref[...] = values

    def operand(block: Block) -> Any:
        def index(*place: Any) -> tuple[Any, ...]:
            ids, tables = place[:rank], place[rank + 1 :]
            last = jnp.maximum(fold.steps(ids, tables) - 1, 0)
            return block.locate(ids, jnp.minimum(place[rank], last), tables)

        return pl.BlockSpec((*[None] * (block.array.ndim - 2), *block.shape), index)

    def result(total: Total) -> Any:
        if total.columns:
            shape = *[None] * (rank - 1), *total.shape
            return pl.BlockSpec(shape, lambda *at: (*at[: rank - 1], 0, at[rank - 1]))
        return pl.BlockSpec((*[None] * rank, *total.shape, 1), lambda *at: (*at[:rank], 0, 0))

    pairs = list(zip(_results(fold), fold.totals, strict=True))
    semantics: Any = ("parallel",) * rank + ("arbitrary",)
    call = pl.pallas_call(
        kernel,
        [x if total.columns else x.update(shape=(*x.shape, 1)) for x, total in pairs],
        grid_spec=tpu.PrefetchScalarGridSpec(
            len(fold.tables),
            (*fold.grid, fold.most_steps),
            [*map(operand, fold.blocks)],
            [*map(result, fold.totals)],
        ),
        compiler_params=tpu.CompilerParams(semantics),
        name=fold.name,
        interpret=tpu.InterpretParams() if is_interpreted else False,
    )
    return lambda *x: [y.reshape(like.shape) for y, (like, _) in zip(call(*x), pairs, strict=True)]


def _unravelled(program: Array, grid: tuple[int, ...]) -> tuple[Array, ...]:
    return tuple(
        lax.rem(lax.div(program, math.prod(grid[i + 1 :])), size) for i, size in enumerate(grid)
    )


def _stages(fold: Fold) -> int:
    """How many steps' blocks are under way at once, in 64 kB of shared memory."""
    size = sum(math.prod(x.shape) * x.array.dtype.itemsize for x in fold.blocks if not x.is_fixed)
    return min(max(65_536 // size, 2), 4)
