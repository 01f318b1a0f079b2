"""Products on tensor cores.

A block stays on its multiprocessor and takes tiles in turn, while a ring of bulk loads runs ahead.
The epilogue runs on the threads that hold the sums, and leaves through shared memory in chunks. A
small result is split along the sum instead, and one whose rows are reduced is split along those.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import product as every
from math import gcd

from fuser_dsl import DataType, FusionDefinition, ParallelType, ScheduleError, TensorView
from fuser_dsl.scheduling import ProductProblem, Space, Tiling, recipes, tensor
from fuser_dsl.scheduling.sizing import ceil_div, round_up

DEPTH = 64  # of a tile: 128 bytes of halves
LINE = 128  # bytes
COLUMNS = (256, 224, 192, 160, 128, 96, 64)
SHARING = ("none", "rows", "columns")
MOST_STAGES = 8
MOST_COLUMNS = 256  # that a warpgroup's registers hold, over all products

# The model that chooses tiles. Its rates are for a multiprocessor of an H100, in a nanosecond.
MULTIPLY_ADDS, LIBRARY_MULTIPLY_ADDS = 3330, 3050  # the second includes all that else it does
LOADED_BYTES = 88  # from the L2 cache, in whole lines
MEMORY_BYTES = 22
INSTRUCTIONS = 200  # of an epilogue, over all threads
STORED_ELEMENTS, EXCHANGED_SUMS = 17, 12
WAIT, LAUNCH = 22, 2400  # nanoseconds: in each step along the sum, and in each kernel
PAIRING = 900  # nanoseconds more, in a kernel whose blocks have partners
MARGIN = 1.04  # for the model's errors, in the library's favour


@dataclass(frozen=True)
class TileParams:
    rows: int = field(metadata={"choices": (64, 128)})
    columns: int = field(metadata={"choices": COLUMNS})
    stages: int  # of the ring
    group: int  # columns of tiles that are finished together, so that factors stay in the L2 cache
    pieces: int  # blocks that share a tile's sum, or else the reduction of a row
    staged: bool  # outputs leave by bulk stores
    # Two blocks that are neighbours along this axis load the factor that they share together.
    partners: str = field(default="none", metadata={"choices": SHARING})


def why_not(product: ProductProblem) -> str | None:
    structure, geometry, target = product.structure, product.geometry, product.problem.target
    if not target.has_tensor_cores:
        return f"we have no matrix instruction for {target.name}"
    if (dtype := structure.dtype(product.left)) not in (DataType.BFloat16, DataType.Half):
        return f"our matrix instruction takes bfloat16 and float16, not {dtype.value}"
    if not (geometry.rows and geometry.columns):
        return "a factor is a vector"
    for tile in structure.tiles:
        name = structure.skeleton.stages[tile].name.removesuffix(".cache")
        if not structure.is_plain(tile):
            return f"the factor {name} must be in memory"
        if not product.contiguous_part(tile, *geometry[1:]):
            return f"the rows of {name} must be contiguous, and begin at multiples of 16 bytes"
    return product.why_not_along_rows()


def why_slower(product: ProductProblem) -> str | None:
    if not (saved := product.bytes_saved()):
        return "nothing is fused with it"
    target, count = product.problem.target, len(product.structure.sums)
    work = count * product.batch * product.m * product.n * product.k / LIBRARY_MULTIPLY_ADDS
    passes = saved / (LOADED_BYTES if saved < target.cache_bytes else MEMORY_BYTES)
    apart = (work + passes) / target.processors + (count + 1) * LAUNCH
    if (ratio := _nanoseconds(product, suggest(product)) / apart) * MARGIN > 1:
        return f"fused, it is expected to take {ratio:.2f} times as long, which is no clear gain"
    return None


def suggest(product: ProductProblem) -> TileParams:
    options = space(product)
    shapes = every(*(map(int, options[name]) for name in ("rows", "columns", "pieces")))
    alone = [_params(product, *x) for x in shapes]
    choices = (replace(x, partners=str(axis)) for axis in options["partners"] for x in alone)
    return min(choices, key=lambda x: _nanoseconds(product, x))


def space(product: ProductProblem) -> Space:
    structure = product.structure
    if structure.folds:
        pieces = range(1, min(ceil_div(product.n, 64), product.problem.target.processors) + 1)
    else:
        pieces = range(1, 2 if structure.sums[1:] else min(ceil_div(product.k, 4 * DEPTH), 16) + 1)
    widest = min((n for n in COLUMNS if n >= product.n), default=max(COLUMNS))
    columns = [n for n in COLUMNS if n <= widest and n * len(structure.sums) <= MOST_COLUMNS]
    return {
        "rows": [128, 64],
        "columns": columns,
        "stages": range(2, MOST_STAGES + 1),
        "group": range(1, min(16, ceil_div(product.n, min(columns))) + 1),
        "pieces": pieces,
        "partners": SHARING[: 2 if structure.folds else 3],
        "staged": [True, False] if _stageable(product) else [False],
    }


def _params(product: ProductProblem, rows: int, columns: int, pieces: int) -> TileParams:
    """With as many stages as fit, and the group nearest to a square that leaves no tile over."""
    staged = _stageable(product)
    chunk, slots = _staging(product, columns)
    staging = sum(slots * rows * chunk * product.structure.dtype(n).itemsize for n in staged)
    room = product.problem.target.near_bytes - 1024 - staging
    stages = min(MOST_STAGES, room // sum(_tile_bytes(product, rows, columns).values()))
    across = ceil_div(product.n, columns)
    square = (product.problem.target.processors * rows / columns) ** 0.5
    group = min(range(min(3, across), 17), key=lambda n: (-across % n, abs(n - square)))
    return TileParams(rows, columns, max(2, stages), group, pieces, bool(staged))


def _staging(product: ProductProblem, columns: int) -> tuple[int, int]:
    """The columns of a chunk, and enough slots that a tile's last is not the next tile's first."""
    itemsize = max((product.structure.dtype(n).itemsize for n in _stageable(product)), default=2)
    chunk = gcd(columns, LINE // itemsize)
    return chunk, next((n for n in (2, 3, 4) if (columns // chunk - 1) % n), 1)


def _tile_bytes(product: ProductProblem, rows: int, columns: int) -> dict[int, int]:
    """Of each factor in one stage. One whose columns are contiguous comes in whole lines."""

    def lines(tile: int) -> int:
        if _side(product, tile) == "rows":
            return rows
        return columns if _is_along_depth(product, tile) else round_up(columns, LINE // 2)

    return {tile: lines(tile) * LINE for tile in product.structure.tiles}


def _side(product: ProductProblem, tile: int) -> str:
    return "rows" if product.geometry.rows[-1] in product.structure.terms[tile] else "columns"


def _is_along_depth(product: ProductProblem, tile: int) -> bool:
    return product.contiguous_part(tile, *product.geometry[1:]) == product.geometry.depth


def _stageable(product: ProductProblem) -> list[int]:
    """The outputs that bulk stores can take, as far as shared memory has room for them."""
    structure, (_, rows, columns, _) = product.structure, product.geometry
    outputs = (n for n in structure.whole if n not in structure.folds)
    final = (n for n in outputs if not structure.skeleton.consumers[n])
    sized = (n for n in final if structure.dtype(n).itemsize in (2, 4))
    return [n for n in sized if product.contiguous_part(n, rows, columns) == columns][:2]


def _nanoseconds(product: ProductProblem, params: TileParams) -> float:
    structure, rows, columns, pieces = product.structure, params.rows, params.columns, params.pieces
    pair = {side: 1 + (side == params.partners) for side in ("rows", "columns")}
    down = product.batch * round_up(ceil_div(product.m, rows), pair["rows"])
    across = ceil_div(product.n, columns)
    steps, elements = ceil_div(product.k, DEPTH), rows * columns
    # With one warpgroup, nothing runs while it waits.
    multiplying = len(structure.sums) * elements * DEPTH / MULTIPLY_ADDS + WAIT * (128 // rows) ** 2
    loading = _loaded_bytes(product, params) / LOADED_BYTES
    finishing = elements * structure.epilogue_cost / INSTRUCTIONS
    finishing += 0 if structure.folds else elements / STORED_ELEMENTS
    if structure.folds:
        blocks, turns, last = down * pieces, ceil_div(across, pieces), LAUNCH
    else:
        blocks, turns = down * round_up(across, params.group * pair["columns"]) * pieces, 1
        steps, last = ceil_div(steps, pieces), 0
        last += LAUNCH + (pieces + 1) * elements // EXCHANGED_SUMS if pieces > 1 else 0

    def wave(share: float) -> float:
        """Fewer blocks find the cache a little less busy."""
        return turns * (steps * max(multiplying, loading * max(share, 0.75)) + finishing) + last

    full, rest = divmod(blocks, processors := product.problem.target.processors)
    start = LAUNCH + (0 if params.partners == "none" else PAIRING)
    return start + full * wave(1) + (wave(rest / processors) if rest else 0)


def _loaded_bytes(product: ProductProblem, params: TileParams) -> float:
    """For a block's step. A row of a tile that begins in the middle of a cache line takes two."""

    def share(tile: int) -> float:
        is_shared = params.partners not in ("none", _side(product, tile))
        return (2 - product.row_alignment(tile) / LINE) / (1 + is_shared)

    tiles = _tile_bytes(product, params.rows, params.columns)
    return sum(size * share(tile) for tile, size in tiles.items())


def schedule(product: ProductProblem, params: TileParams) -> FusionDefinition:
    if product.structure.folds:
        product = ProductProblem(product.problem, Tiling(params.columns, params.pieces))
    structure, fd = product.structure, product.structure.definition()
    if params.partners == "columns" and structure.folds:
        raise ScheduleError("partners along the columns would share the reduction of a row.")
    if params.pieces > 1 and structure.sums[1:] and not structure.folds:
        raise ScheduleError("two products cannot be split along their sums.")
    staged = _stageable(product) if params.staged else []
    sums, stores = (recipes.tensors_of(fd, x) for x in (structure.sums, staged))
    staging = [store.cache_before() for store in stores]
    after = [*staging, *(tensor(fd, n) for n in structure.epilogue if n not in staged)]
    first, (chunk, slots) = sums[0], _staging(product, params.columns)

    for number, tv in zip(structure.sums, sums, strict=True):
        product.name_loops(tv, number)
        outside = _share_out_tiles(tv, product, params)
        recipes.propagate(tv, -1, recipes.tensors_of(fd, structure.tiles_of(number)))
        recipes.split_inner(tv, "columns", line=(chunk, ParallelType.serial))
        recipes.rename(tv, tv.loop_names.index("columns"), "chunk")
        tv.parallelize("chunk", ParallelType.unroll)
    recipes.propagate(first, -1, [*after, *stores])
    for tv in staging:
        tv.set_allocation_domain(["rows", "line"], swizzle=chunk * tv.dtype().itemsize)
    for tv in sums:
        recipes.fragments(tv, "rows", "line")
    recipes.propagate(first, -1, after)
    for tv in recipes.tensors_of(fd, structure.folds):
        tv.reorder(["warp", "row", "quad", "half", "chunk", "octet"])
    for store, tv in zip(stores, staging, strict=True):
        store.reorder(["chunk", "rows"]).parallelize("rows", ParallelType.bulk)
        tv.compute_at(store, "chunk")
        if slots > 1:
            tv.circular_buffer(slots)
    recipes.sweep_together(recipes.tensors_of(fd, structure.whole), outside + (not structure.folds))
    recipes.inline(first, outside, [*sums, *(tv for tv in after if tv not in staging)])

    if params.pieces > 1 and not structure.folds:
        sums = [_split_sum(first, params.pieces, outside)]
    for tv in sums:
        _tensorize(tv)
    for number, tv in zip(structure.sums, sums, strict=True):
        for tile in structure.tiles_of(number):
            _load(tensor(fd, tile), tv, _is_along_depth(product, tile), params.stages)
    return fd


def _share_out_tiles(tv: TensorView, product: ProductProblem, params: TileParams) -> int:
    """Makes the loops over tiles, binds them, and counts those outside the sum."""
    serial = ParallelType.serial
    recipes.split_inner(tv, "m", rows=(params.rows, serial))
    Tiling(params.columns, params.pieces if product.structure.folds else 1).apply(tv)
    recipes.split_inner(tv, "k", step=(DEPTH, serial))
    if params.partners != "none":
        recipes.split_inner(
            tv, "m" if params.partners == "rows" else "n", partner=(2, ParallelType.cluster_x)
        )
    if product.structure.folds:
        recipes.bind(tv, piece=ParallelType.grid_y)
        merged, inner = ["batch", "m"], ["partner", "piece", "n", "k"]
    else:
        recipes.split_inner(tv, "n", member=(params.group, serial))
        merged, inner = ["batch", "n", "m", "member"], ["partner", "k"]
    recipes.merge_in_order(tv, "tile", *merged)
    if product.structure.folds or params.pieces > 1:
        recipes.bind(tv, tile=ParallelType.grid_x)
    else:
        blocks = product.problem.target.processors // (1 + recipes.count(tv, "partner"))
        recipes.split_inner(tv, "tile", block=(max(2, blocks), ParallelType.grid_x))
    return recipes.arrange(tv, "block", "tile", *inner) - 1


def _split_sum(total: TensorView, pieces: int, outside: int) -> TensorView:
    """Each piece leaves its sums as its threads hold them, and the last to finish adds them up."""
    recipes.split_outer(total, "k", "piece", pieces, ParallelType.serial)
    partial = total.rfactor(["k", "step"]).parallelize("piece", ParallelType.grid_y)
    left = partial.cache_after()
    order = ["piece", "chunk", "octet", "half", "warp", "row", "quad", "pair"]
    left.set_allocation_domain([*left.loop_names[:outside], *order])
    return partial.compute_at(left, outside + 1)


def _tensorize(tv: TensorView) -> None:
    recipes.split_inner(tv, "step", depth=(16, ParallelType.serial))
    order = ["k", "step", "warp", "row", "quad", "chunk", "octet", "half", "pair", "depth"]
    tv.reorder(order).parallelize("step", ParallelType.unroll).tensorize("chunk")


def _load(tile: TensorView, reader: TensorView, along_depth: bool, stages: int) -> None:
    side = "rows" if "rows" in tile.loop_names else "columns"
    tile.compute_at(reader, "k")
    recipes.load_tile(tile, *((side, "step") if along_depth else ("step", side)), stages)
