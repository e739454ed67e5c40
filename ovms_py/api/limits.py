"""What one request may hold. Each limit lies well above real use, and docs/api.md states it."""

import re

BODY_BYTES = 16 * 2**20  # without its images
IMAGE_BYTES = 96 * 2**20  # all of a body's images, in base64
# What counts as an image: the string or the list that opens so, in any of the protocols.
IMAGE_FIELD = re.compile(rb'"(?:(?:url|image_url|data)"\s{0,99}:\s{0,99}"|images"\s{0,99}:\s{0,99}\[)')
ORDINARY_BODY_BYTES = 2**18
UPLOAD_BYTES = 256 * 2**20  # what all bodies that are being read may together hold beyond ORDINARY_BODY_BYTES each
FORM_BYTES = 2**18  # without its file, whose limit is a setting
ORDINARY_AUDIO_BYTES = 2**22  # a minute of samples
UPLOAD_STALL_SECONDS = 30
JSON_DEPTH = 128
JSON_VALUES = 500_000  # counted by their commas; arrays and objects are counted again, by their brackets
NUMBER_LENGTH = 400  # of an integer; the largest double, written out, has 309 digits
MESSAGES = 10_000
TOOLS = 1024
NAME_LENGTH = 512  # of a model or a tool
STOP_STRINGS = 64
STOP_LENGTH = 1024
STOP_TOKENS = 256
BIASED_TOKENS = 1024
TOOL_CALL_RETRIES = 5
TOP_LOGPROBS = 20
LOGPROBS = 500_000  # tokens times their alternatives, in all the choices: once for the prompts, once for the rest
CHOICES = 128  # n, times the number of prompts
ECHOED_LENGTH = 16 * 2**20  # characters, in all the choices together
TEXTS = 2048  # to embed, rank or tokenize
TOKENIZED_LENGTH = 2 * 2**20  # characters; encoding takes some hundred times a text's size in memory

STORED_RESPONSES = 1000
STORED_BYTES = 64 * 2**20
