"""How the architectures whose encoder reads one small tile at a time lay an image out on a grid of them.

Each also reads an overview, which is the whole image at the size of about one tile. The rounding is the makers' own,
since a pixel more can give another grid.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Size = tuple[int, int]  # width and height

PHI_TILE, _PHI_TILE_TOKENS = 336, 12  # along one side
_MINICPM_ASPECT = 100  # a thinner image would have ever more patches in a tile


@dataclass(frozen=True)
class Tiling:
    grid: Size  # in tiles
    tile: Size
    content: Size  # the image is resized to this, and centred on the grid
    overview: Size | None  # None if the server need not make one
    tokens: int
    background: str = "black"
    is_transposed: bool = False  # while it is resized, which changes the rounding
    margin: Size = (0, 0)  # the embeddings at each edge of the grid that show only the background, and are dropped

    @property
    def canvas(self) -> Size:
        return self.grid[0] * self.tile[0], self.grid[1] * self.tile[1]


def internvl(size: Size, side: int, tile_tokens: int, tiles: range, has_overview: bool) -> Tiling:
    """Stretched over the grid of the nearest shape. Of two such grids it takes the larger, if it half fills that."""
    grid, least_error = (1, 1), math.inf
    for columns, rows in _grids(tiles):
        error = abs(size[0] / size[1] - columns / rows)
        if error < least_error or (error == least_error and 2 * math.prod(size) > columns * rows * side**2):
            grid, least_error = (columns, rows), error
    overview = (side, side) if has_overview and grid != (1, 1) else None
    tokens = tile_tokens * (math.prod(grid) + bool(overview))
    return Tiling(grid, (side, side), (grid[0] * side, grid[1] * side), overview, tokens)


def phi3(size: Size, most_tiles: int) -> Tiling:
    """As large as the tiles allow, in its own shape. A separator ends each row of embeddings, and the grid."""
    aspect = max(size) / min(size)
    along = max(count for count in range(1, most_tiles + 1) if count * math.ceil(count / aspect) <= most_tiles)
    content = along * PHI_TILE, max(1, int(along * PHI_TILE / aspect))
    grid = along, math.ceil(content[1] / PHI_TILE)
    if is_tall := size[0] < size[1]:
        grid, content = grid[::-1], content[::-1]
    tokens = 1 + sum(rows * _PHI_TILE_TOKENS * (columns * _PHI_TILE_TOKENS + 1) for columns, rows in (grid, (1, 1)))
    return Tiling(grid, (PHI_TILE, PHI_TILE), content, None, tokens, "white", is_tall)


def llava_next(size: Size, side: int, patch: int, canvases: Sequence[Size]) -> Tiling:
    """On the smallest of the canvases that keep the most detail. A separator ends each row of embeddings."""
    width, height = size

    def scale(canvas: Size) -> float:
        return min(canvas[0] / width, canvas[1] / height)

    def detail(canvas: Size) -> int:
        return min(int(width * scale(canvas)) * int(height * scale(canvas)), width * height)

    canvas = max(canvases, key=lambda each: (detail(each), -math.prod(each)))
    content = min(math.ceil(width * scale(canvas)), canvas[0]), min(math.ceil(height * scale(canvas)), canvas[1])
    grid = canvas[0] // side, canvas[1] // side
    columns, rows = (tiles * (side // patch) for tiles in grid)
    if width * rows > height * columns:
        margin = 0, (rows - height * columns // width) // 2
    else:
        margin = (columns - width * rows // height) // 2, 0
    tokens = (side // patch) ** 2 + (rows - 2 * margin[1]) * (columns - 2 * margin[0] + 1)
    return Tiling(grid, (side, side), content, (side, side), tokens, margin=margin)


def minicpm(size: Size, side: int, patch: int, most_tiles: int, tile_tokens: int) -> Tiling:
    """On about as many tiles as it fills, which have the area of a square of `side` and any shape.

    Two tokens frame each tile, and a newline parts the rows.
    """
    width, height = (min(length, _MINICPM_ASPECT * min(size)) for length in size)

    def tile_of(columns: int, rows: int) -> Size:
        aspect = round(width / columns) / round(height / rows)
        high = int(side / math.sqrt(aspect))
        return max(1, round(int(high * aspect) / patch)) * patch, max(1, round(high / patch)) * patch

    whole, filled = tile_of(1, 1), min(math.ceil(width * height / side**2), most_tiles)
    if filled == 1:
        return Tiling((1, 1), whole, whole, None, tile_tokens + 2)
    grids = _grids(range(max(2, filled - 1), min(filled + 1, most_tiles) + 1))
    columns, rows = min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))
    tile, tokens = tile_of(columns, rows), (1 + columns * rows) * (tile_tokens + 2) + rows - 1
    return Tiling((columns, rows), tile, (columns * tile[0], rows * tile[1]), whole, tokens)


def _grids(tiles: range) -> Iterator[Size]:
    """All that have such a number of tiles, the smallest first."""
    return ((columns, count // columns) for count in tiles for columns in range(1, count + 1) if count % columns == 0)
