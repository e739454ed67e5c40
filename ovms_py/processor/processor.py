"""A model's Processor, made from its files and its settings."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from io_processing import OutputFormat, TagError, Vocabulary
from io_processing.conversation import Conversation
from io_processing.detection import Verdict, detect_reasoning_parser, detect_tool_parser
from io_processing.formats import F, Family, ReasoningFormat, find_family
from io_processing.prompt import ChatTemplate, Prompt, PromptBuilder, PromptError
from io_processing.prompt.probe import after_answer
from ovms_py.errors import InvalidRequest, SetupError, invalid
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.preprocessing.vision import VisionInput
from ovms_py.processor.description import Description
from ovms_py.processor.from_folder import read_folder
from ovms_py.processor.from_gguf import read_gguf
from ovms_py.processor.infill import Infill, InfillFormat
from ovms_py.processor.templates import compile_templates, template_texts
from ovms_py.processor.tokenizer import Encoder
from ovms_py.settings import ModelSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Processor:
    """As in transformers, all that lies between text and token ids: tokenizer, chat template and parsers."""

    folder: ModelFolder
    vocabulary: Vocabulary
    encode: Encoder
    output_format: OutputFormat
    context_length: int | None
    sampling_defaults: Mapping[str, float]
    pad_token: int | None
    tool_parser: Verdict[Family]
    reasoning_parser: Verdict[ReasoningFormat]
    builders: Mapping[str, PromptBuilder]  # under "default" and "tool_use"; empty without a chat template
    template_origins: Mapping[str, str]
    repair: str | None = None
    vision: VisionInput | None = None
    why_no_chat: str = ""  # if there are no builders
    why_no_images: str = ""  # if it is a vision-language model that is served as a text model

    @property
    def takes_images(self) -> bool:
        return self.vision is not None

    @cached_property
    def infill(self) -> InfillFormat | None:
        return InfillFormat.find(self.vocabulary)

    @cached_property
    def _first_ids(self) -> list[int]:
        """What the tokenizer puts before any text, such as a BOS token."""
        framed = self.encode("a", add_special_tokens=True)
        return framed[: framed.index(self.encode("a")[0])]

    def render(self, conversation: Conversation) -> Prompt:
        """Thread-safe. Raises InvalidRequest."""
        if not self.builders:
            raise InvalidRequest(
                f"This model serves only completions, because {self.why_no_chat}. "
                "Put chat_template.jinja in its folder, or start the server with --chat_template.",
                param="messages",
            )
        uses_tools = conversation.tools or any(message.tool_calls for message in conversation.messages)
        builder = self.builders["tool_use" if uses_tools else "default"]
        try:
            prompt = builder.build(conversation, lambda text: self._refuse_if_huge(text, "messages"))
        except PromptError as error:
            raise InvalidRequest(str(error), param=error.field) from error
        # A vision-language model's processor adds them, so the templates of Phi and LLaVA leave them out.
        # So does llama.cpp, for which Unsloth takes them out of the template in a GGUF file.
        may_lack_them = self.folder.is_vision_export or self.folder.is_gguf
        if may_lack_them and prompt.ids[: len(first := self._first_ids)] != first:
            return replace(prompt, text=self.vocabulary.text(*first) + prompt.text, ids=[*first, *prompt.ids])
        return prompt

    def render_text(self, text: str) -> Prompt:
        """The prompt of a completion, whose author may spell control tokens. Raises InvalidRequest."""
        self._refuse_if_huge(text, "prompt")
        return Prompt(text, self.encode(text, add_special_tokens=True))

    def render_infill(self, infill: Infill) -> Prompt:
        """Raises InvalidRequest."""
        if not self.infill:
            raise invalid(
                "suffix",
                "this model cannot write between two texts, as its vocabulary has no fill-in-the-middle tokens. "
                "Use a code model, such as Qwen2.5-Coder or Granite 4, or leave suffix out.",
            )
        self._refuse_if_huge(infill.prefix + infill.suffix, "prompt")
        ids = self._first_ids + self.infill.encode(infill)
        return Prompt(self.vocabulary.text(*ids), ids)

    def is_huge(self, text: str) -> bool:
        """Whether a text is so far past the context that it need not be encoded whole to tell."""
        return bool(self.context_length and self.vocabulary.surely_exceeds(text, self.context_length))

    def _refuse_if_huge(self, text: str, param: str) -> None:
        if self.is_huge(text):
            raise InvalidRequest(
                f"The prompt is too long: it has {len(text)} characters. "
                f"This model's maximum context length is {self.context_length} tokens.",
                param=param,
                code="context_length_exceeded",
            )


def read_processor(settings: ModelSettings, folder: ModelFolder | None = None) -> Processor:
    """Blocks, loads no weights, and raises SetupError."""
    folder = folder or ModelFolder(settings.path)
    described = _describe(folder, generates=settings.kind.writes_text)
    vocabulary = described.tokenizer.vocabulary
    texts = template_texts(settings, described) if settings.kind.writes_text else {}
    templates, why_no_chat = compile_templates(texts, described, is_given=bool(settings.chat_template))

    end_tokens = [*described.end_tokens, *_named_token(described, "eos_token")]
    tools, reasoning = _choose_parsers(settings, templates.get("tool_use"), vocabulary, end_tokens)
    output_format = _output_format(settings, vocabulary, tools, reasoning, end_tokens)
    if templates and (turn_end := _turn_end(templates["default"], output_format)):
        output_format = _output_format(settings, vocabulary, tools, reasoning, end_tokens + turn_end)
    vision, why_no_images = _vision(settings, folder)
    image_tag = vision.tag if vision else None
    builders = {
        use: PromptBuilder(template, output_format, built_in_tools=tools.built_in_tools, image_tag=image_tag)
        for use, template in templates.items()
    }

    if described.repair:
        logger.info("%s: %s", settings.name, described.repair)
    if settings.kind.writes_text:
        logger.info("%s: tool parser %s; reasoning parser %s", settings.name, tools, reasoning)
        if not builders:
            logger.warning("%s serves only completions, because %s.", settings.name, why_no_chat)
    return Processor(
        folder=folder,
        vocabulary=vocabulary,
        encode=described.tokenizer.encode,
        output_format=output_format,
        context_length=min(filter(None, [described.context_length, settings.max_context]), default=None),
        sampling_defaults=described.sampling_defaults,
        pad_token=next(_named_token(described, "pad_token"), None),
        tool_parser=tools,
        reasoning_parser=reasoning,
        builders=builders,
        template_origins={use: text.origin for use, text in texts.items()},
        repair=described.repair,
        vision=vision,
        why_no_chat=why_no_chat,
        why_no_images=why_no_images,
    )


def _vision(settings: ModelSettings, folder: ModelFolder) -> tuple[VisionInput | None, str]:
    """With the reason, if a vision-language model gets none."""
    if not folder.is_vision_export:
        return None, ""
    if settings.text_only:
        return None, "it is served with --text_only"
    if vision := folder.vision:
        return vision, ""
    architecture = " ".join(str(folder.config[key]) for key in ("model_type", "version") if key in folder.config)
    reason = f"images are not supported for its architecture, {architecture}"
    logger.warning("%s is served as a text model: %s.", settings.name, reason)
    return None, reason


def _describe(folder: ModelFolder, *, generates: bool) -> Description:
    if not folder.path.exists():
        raise SetupError(f"there is no model at {folder.path}")
    return read_gguf(folder) if folder.is_gguf else read_folder(folder, generates=generates)


def _choose_parsers(
    settings: ModelSettings, template: ChatTemplate | None, vocabulary: Vocabulary, end_tokens: Sequence[int]
) -> tuple[Verdict[Family], Verdict[ReasoningFormat]]:
    if not settings.kind.writes_text:
        return Verdict(None, "the model writes no text"), Verdict(None, "the model writes no text")
    detected = detect_tool_parser(template, vocabulary, end_tokens)
    tools = _asked_for(settings.tool_parser) or detected
    family = detected.name
    with suppress(ValueError):  # an unknown name is reported when the format is built
        family = find_family(tools.parser).name if tools.parser else family
    return tools, _asked_for(settings.reasoning_parser) or detect_reasoning_parser(
        template, vocabulary, family, end_tokens
    )


def _asked_for(name: str | None) -> Verdict[F] | None:
    return Verdict(None if name == "none" else name, "set by the user") if name else None


def _output_format(
    settings: ModelSettings,
    vocabulary: Vocabulary,
    tools: Verdict[Family],
    reasoning: Verdict[ReasoningFormat],
    end_tokens: list[int],
) -> OutputFormat:
    try:
        return OutputFormat(vocabulary, tools.parser, reasoning.parser, end_tokens)
    except TagError as error:
        raise SetupError(
            f"{settings.path}: {error}. The tool parser is {tools}, and the reasoning parser is {reasoning}; "
            "--tool_parser and --reasoning_parser choose others"
        ) from error
    except ValueError as error:
        raise SetupError(str(error)) from error


def _named_token(described: Description, name: str) -> Iterator[int]:
    if (token := described.tokenizer.vocabulary.control_tokens.get(described.special_tokens.get(name, ""))) is not None:
        yield token


def _turn_end(template: ChatTemplate, format: OutputFormat) -> list[int]:
    """The special token that the template closes an answer with. Fine-tunes often forget to list it as an end.

    One that is part of a tag closes other things too, so the turn may go on after it.
    """
    vocabulary, tags = format.vocabulary, format.tags
    gap, *parts = vocabulary.split(after_answer(template))
    closing = vocabulary.control_tokens[parts[0]] if parts and not gap.strip() else -1
    return [closing] if closing in vocabulary.special and not any(parts[0] in tag for tag in tags) else []
