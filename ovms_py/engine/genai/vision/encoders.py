"""Pixels to embeddings, for the architectures whose images the worker encodes itself.

An export's graphs encode one tile. The order of the tiles' embeddings, and the separators between them, are left to
whoever runs the graphs.
"""

from collections.abc import Mapping
from typing import Any

import numpy
import openvino
from numpy.typing import NDArray

from ovms_py.engine.genai.configs import plugin_properties
from ovms_py.engine.genai.vision.token_ids import vocabulary_of
from ovms_py.engine.protocol import PromptImage
from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.preprocessing.tiling import PHI_TILE, Size

Floats = NDArray[numpy.float32]

_MIDPOINT = numpy.array([-3, 19, 19, -3], numpy.float32) / 32  # PyTorch's bicubic weights, halfway between two pixels


def role_properties(properties: Mapping[str, Any], role: str) -> dict[str, Any]:
    """For one of an export's graphs, which `role` names as the engine does."""
    return plugin_properties({**properties, **properties.get("MODEL_PROPERTIES", {}).get(role, {})})


class Encoder:
    """LLaVA's, which reads an image whole. The others derive from it. One thread at a time may encode."""

    def __init__(self, folder: ModelFolder, device: str, properties: Mapping[str, Any]) -> None:
        assert folder.vision and folder.vision.normalization
        self._folder, self._device, self._properties = folder, device, properties
        self._mean, self._deviation = (numpy.array(each, numpy.float32) for each in folder.vision.normalization)
        self._tower = self._compile("vision_embeddings")

    def encode(self, image: PromptImage) -> Floats:
        """A row for each of its tokens."""
        rows = self._encode(image).astype(numpy.float32, copy=False)
        if len(rows) != image.end - image.start:
            raise RuntimeError(f"an image has {len(rows)} tokens, but config.json implies {image.end - image.start}")
        return rows

    def _encode(self, image: PromptImage) -> Floats:
        return self._features(self._canvas(image))

    def _compile(self, role: str) -> openvino.CompiledModel:
        graph = self._folder.path / f"openvino_{role}_model.xml"
        return openvino.Core().compile_model(graph, self._device, role_properties(self._properties, role))

    def _features(self, pixels: Floats) -> Floats:
        """Of one tile. All at once would take many times the memory, and be no faster."""
        return _output(self._tower, numpy.ascontiguousarray(pixels.transpose(2, 0, 1)[None]))

    def _normalized(self, rgb: bytes, size: Size) -> Floats:
        pixels = numpy.frombuffer(rgb, numpy.uint8).reshape(size[1], size[0], 3)
        return numpy.asarray((pixels / numpy.float32(255) - self._mean) / self._deviation)

    def _canvas(self, image: PromptImage) -> Floats:
        return self._normalized(image.rgb, (image.width, image.height))

    def _tiles(self, image: PromptImage) -> list[list[Floats]]:
        """The features of each, row by row."""
        assert image.tiling
        columns, rows = image.tiling.grid
        bands = numpy.split(self._canvas(image), rows)
        return [[self._features(tile) for tile in numpy.split(band, columns, 1)] for band in bands]

    def _overview(self, image: PromptImage) -> list[Floats]:
        """Its features, if it has one."""
        size = image.tiling and image.tiling.overview
        return [self._features(self._normalized(image.overview, size))] if size else []


class _InternVl(Encoder):
    def _encode(self, image: PromptImage) -> Floats:
        return numpy.concatenate([*(tile for row in self._tiles(image) for tile in row), *self._overview(image)])


class _LlavaNext(Encoder):
    def _encode(self, image: PromptImage) -> Floats:
        assert image.tiling
        grid, (left, top) = _joined(self._tiles(image)), image.tiling.margin
        shown = grid[top : grid.shape[0] - top, left : grid.shape[1] - left]
        return numpy.concatenate([*self._overview(image), _in_lines(shown, self._folder.config["image_newline"])])


class _Phi3(Encoder):
    def __init__(self, folder: ModelFolder, device: str, properties: Mapping[str, Any]) -> None:
        super().__init__(folder, device, properties)
        self._projection = self._compile("vision_projection")

    def _encode(self, image: PromptImage) -> Floats:
        overview = self._features(_shrunk(_shrunk(self._canvas(image), 0), 1))
        line_end, grid_end = (
            numpy.array(self._folder.config[key], "f4").reshape(1, -1) for key in ("sub_GN", "glb_GN")
        )
        grid, whole = (_in_lines(_merged(_joined(tiles)), line_end) for tiles in (self._tiles(image), [[overview]]))
        return _output(self._projection, numpy.concatenate([grid, grid_end, whole])[None])


class _MiniCpm(Encoder):
    """It also gives the embeddings of the tokens that frame the tiles."""

    _MARKS = ("<image>", "</image>", "<slice>", "</slice>", "\n")

    def __init__(self, folder: ModelFolder, device: str, properties: Mapping[str, Any]) -> None:
        super().__init__(folder, device, properties)
        self._resampler = self._compile("resampler")
        vocabulary = vocabulary_of(folder)
        if missing := [mark for mark in self._MARKS if mark.encode() not in vocabulary]:
            raise SetupError(f"{folder.path}: the tokenizer lacks {missing[0]!r}. --text_only serves text.")
        ids = numpy.array([[vocabulary[mark.encode()] for mark in self._MARKS]], numpy.int64)
        self._marks = _output(self._compile("text_embeddings"), ids)[:, None]

    def _encode(self, image: PromptImage) -> Floats:
        start, end, tile_start, tile_end, newline = self._marks
        tiles = self._tiles(image)
        if not (overview := self._overview(image)):
            return numpy.concatenate([start, tiles[0][0], end])
        parts = [start, *overview, end]
        for row in tiles:
            parts += [*(part for tile in row for part in (tile_start, tile, tile_end)), newline]
        return numpy.concatenate(parts[:-1])

    def _features(self, pixels: Floats) -> Floats:
        """The tower takes the patches in one line, each with its place on a fixed grid. The resampler pools them."""
        config = self._folder.config
        patch = config["vision_config"]["patch_size"]
        rows, columns = (length // patch for length in pixels.shape[:2])
        line = pixels.reshape(rows, patch, columns * patch, 3).transpose(3, 1, 0, 2).reshape(1, 3, patch, -1)
        row, column = numpy.divmod(numpy.arange(rows * columns), columns)
        side = config["vision_config"]["image_size"] // patch
        places = _buckets(rows, side)[row] * side + _buckets(columns, side)[column]
        present = numpy.ones((1, rows * columns), numpy.float32)
        patches = {"pixel_values": line, "patch_attention_mask": present[None], "position_ids": places[None]}
        waves = numpy.concatenate([_sinusoids(axis, config["hidden_size"] // 4) for axis in (column, row)], 1)
        features = {"image_feature": _output(self._tower, patches)[None], "pos_embed": waves[:, None]}
        return _output(self._resampler, features | {"key_padding_mask": 1 - present})


_ENCODERS = {
    "internvl_chat": _InternVl,
    "llava": Encoder,
    "llava_next": _LlavaNext,
    "minicpmv": _MiniCpm,
    "phi3_v": _Phi3,
}


def load_encoder(folder: ModelFolder, device: str, properties: Mapping[str, Any]) -> Encoder:
    return _ENCODERS[folder.config["model_type"]](folder, device, properties)


def _output(graph: openvino.CompiledModel, inputs: Any) -> Floats:
    """For a batch of one."""
    return numpy.asarray(graph(inputs)[0][0])


def _joined(tiles: list[list[Floats]]) -> Floats:
    """The features of square tiles as one picture: rows, columns, width."""
    side = round(len(tiles[0][0]) ** 0.5)
    return numpy.vstack([numpy.hstack([tile.reshape(side, side, -1) for tile in row]) for row in tiles])


def _merged(grid: Floats) -> Floats:
    """Each square of four features as one."""
    rows, columns = grid.shape[0] // 2, grid.shape[1] // 2
    return grid.reshape(rows, 2, columns, 2, -1).swapaxes(1, 2).reshape(rows, columns, -1)


def _in_lines(grid: Floats, line_end: Any) -> Floats:
    rows, _, width = grid.shape
    ends = numpy.broadcast_to(numpy.asarray(line_end, numpy.float32), (rows, 1, width))
    return numpy.reshape(numpy.concatenate([grid, ends], 1), (-1, width))


def _shrunk(pixels: Floats, axis: int) -> Floats:
    """To the length of one tile, as Phi's processor does: bicubic, but without Pillow's antialiasing."""
    step = pixels.shape[axis] // PHI_TILE
    centres = numpy.arange(PHI_TILE) * step + step // 2
    if step % 2:
        return numpy.asarray(pixels.take(centres, axis))
    neighbours = [pixels.take(centres + shift, axis, mode="clip") for shift in range(-2, 2)]
    return numpy.asarray(numpy.stack(neighbours, -1) @ _MIDPOINT)


def _buckets(count: int, buckets: int) -> NDArray[numpy.intp]:
    """In 32-bit floats, as MiniCPM-V was trained: their rounding decides for a patch on the edge between two."""
    starts = numpy.arange(count, dtype=numpy.float32) * numpy.float32(1 / count)
    return numpy.searchsorted((numpy.arange(1, buckets) / buckets).astype(numpy.float32), starts, "right")


def _sinusoids(places: NDArray[numpy.int64], count: int) -> Floats:
    angles = numpy.outer(places, 10_000.0 ** -(numpy.arange(count) / count))
    return numpy.concatenate([numpy.sin(angles), numpy.cos(angles)], 1, dtype=numpy.float32)
