"""The texts and images on which a conversion is compared with its source, and what the source computes on them."""

import pickle
from dataclasses import dataclass, field
from typing import Self

import numpy
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ovms_py.repository.export.conversion import Conversion

# Kinds of text that tokenizers split in different ways.
TOKENIZER_TEXTS = (
    "The quick brown fox doesn't jump over the lazy dog; it's tired, and WE'LL wait.",
    'calculate_tip({"bill_amount": 1234.50, "currency": "EUR", "tags": ["a-b", null]})',
    "def area(r):\n\tif r <= 0:\n\t\treturn None\n    return math.pi * r**2  # squared\n\n\nprint(area(3));\r\n",
    "In 1969, 650000000 people watched at 20:17 UTC, for $25.4 billion:   12 of 365 days.",
    "See https://example.org/a_b/index.html?q=1&r=2 or write to first.last@example.org!",
    "Über die Brücke fährt ein Café-Wagen. ¿Dónde está el niño? Ça coûte très cher.",
    "Привет, мир! Καλημέρα κόσμε. مرحبا بالعالم",
    "今天天气很好，我们去公园。東京タワーは高いです。",
    "Well done 👍 — “quoted” … and so on",
)

# It repeats itself, which a model can exploit only if it attends to the right positions.
PASSAGE = (
    "The lighthouse at Cape Verrin was built in 1871 by an engineer named Oda Halloran. Every evening the keeper "
    "climbed the stairs, lit the lamp and wrote the weather in a book. One night a storm broke the glass, and the "
    "keeper had to hold the lamp in his hands until morning.\n\n"
    "Question: Who built the lighthouse at Cape Verrin, and when?\n"
    'Answer: {"engineer": "Oda Halloran", "year": 1871, "place": "Cape Verrin"}\n'
    "Every evening the keeper climbed the stairs, lit the lamp and wrote the weather in a book."
)

QUERY = "How do bees make honey?"
# From an answer to the query down to nonsense, and of different lengths, so that a batch of them is padded.
DOCUMENTS = (
    "Bees make honey by collecting nectar from flowers and fanning it in the comb until most of its water is gone.",
    "Honey is made by bees from nectar.",
    "A hive has one queen and thousands of worker bees.",
    "The central bank raised interest rates by a quarter of a point on Thursday, citing prices in Zürich.",
    "Turn left at the station.",
    "for row in rows: print(row[0], 42)",
)

# The word that follows depends on the image alone.
IMAGE_QUESTION, ANSWER_START = "What colour is the shape?", " The colour of the shape is"


def sample_images() -> list[Image.Image]:
    drawn = []
    for colour, sides in (("red", 40), ("blue", 4), ("green", 3)):
        drawn.append(Image.new("RGB", (448, 336), "white"))
        ImageDraw.Draw(drawn[-1]).regular_polygon((224, 168, 150), sides, fill=colour)
    return drawn


Values = NDArray[numpy.float32]


@dataclass(frozen=True)
class ImageReference:
    logprobs: Values = field(default_factory=lambda: numpy.empty(0, numpy.float32))  # a row for each image
    error: str = ""  # why the source could not be run on them


class StoredReference:
    """It passes between the two stages in a file, since it is too large to go through the pull's process."""

    def save(self, conversion: Conversion) -> None:
        (conversion.scratch / "reference.pickle").write_bytes(pickle.dumps(self))

    @classmethod
    def load(cls, conversion: Conversion) -> Self:
        reference: Self = pickle.loads((conversion.scratch / "reference.pickle").read_bytes())
        return reference


@dataclass(frozen=True)
class Reference(StoredReference):
    ids: list[list[int]]  # of each of TOKENIZER_TEXTS
    passage: list[int]
    # Logits at each position of the passage, or each document's score, or its hidden states padded with zeros.
    values: Values = field(default_factory=lambda: numpy.empty(0, numpy.float32))
    missing: list[str] = field(default_factory=list)  # weights that the output needs and the source lacks
    error: str = ""  # why the source could not be run
    images: ImageReference = field(default_factory=ImageReference)
