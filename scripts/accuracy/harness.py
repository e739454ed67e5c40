"""Runs inside the harness's own environment. The installed package stays as it is: our model is registered in memory.

Reads one job as JSON from standard input. `environment.py` is the other end.
"""

import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from scripts.accuracy import card
from scripts.accuracy.cases import REGISTRY_NAME

# The harness imports these at start-up for other vendors' models, and never calls them here.
UNUSED_MODULES = """
    anthropic anthropic.types boto3 cohere cohere.types datamodel_code_generator datamodel_code_generator.model
    datamodel_code_generator.parser datamodel_code_generator.parser.jsonschema google google.genai google.genai.types
    mistralai qwen_agent qwen_agent.llm writerai
""".split()  # noqa: SIM905


def write_cases(names: list[str], target: Path) -> None:
    from bfcl_eval.constants import category_mapping as known
    from bfcl_eval.constants.enums import ModelStyle
    from bfcl_eval.constants.type_mappings import GORILLA_TO_OPENAPI
    from bfcl_eval.model_handler.utils import convert_to_tool
    from bfcl_eval.utils import load_dataset_entry

    supported = known.SINGLE_TURN_CATEGORY + known.MULTI_TURN_CATEGORY + known.MEMORY_CATEGORY  # not web search
    categories = {category for name in names for category in known.TEST_COLLECTION_MAPPING.get(name, [name])}
    if unknown := sorted(categories - set(supported)):
        choices = ", ".join(["non_live", "live", "multi_turn", "memory", *supported])
        sys.exit(f"Cannot run {', '.join(unknown)}. Choose from {choices}.")
    cases = [
        {
            "id": entry["id"],
            "category": category,
            "messages": entry["question"][0],
            "tools": convert_to_tool(entry["function"], GORILLA_TO_OPENAPI, ModelStyle.OPENAI_COMPLETIONS),
        }
        for category in categories
        for entry in load_dataset_entry(category, include_prereq=False)
    ]
    target.write_text(json.dumps(cases), encoding="utf-8")


def register_model(job: dict[str, Any]) -> None:
    from bfcl_eval.constants.model_config import MODEL_CONFIG_MAPPING, ModelConfig
    from bfcl_eval.model_handler.api_inference.openai_completion import OpenAICompletionsHandler
    from bfcl_eval.model_handler.api_inference.openai_response import OpenAIResponsesHandler
    from bfcl_eval.model_handler.api_inference.qwen import QwenAPIHandler  # the harness's streaming chat client
    from openai import OpenAI

    bases = {"chat": OpenAICompletionsHandler, "chat-stream": QwenAPIHandler, "responses": OpenAIResponsesHandler}
    limit = {"max_output_tokens" if job["api"] == "responses" else "max_completion_tokens": job["max_tokens"]}

    base: Any = bases[job["api"]]

    class Handler(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            # Replaces the vendor's address that the streaming handler has built in. A retry would hide a failure.
            self.client = OpenAI(base_url=job["url"], api_key=job["api_key"], max_retries=0, timeout=3600)

        def generate_with_backoff(self, **request: Any) -> Any:
            request.update(model=job["model"], temperature=self.temperature, extra_body=limit | job["extra_body"])
            if job["api"] == "chat-stream":  # the harness would time a stream only up to its headers
                started = time.perf_counter()
                chunks = list(super().generate_with_backoff(**request)[0])
                return chunks, time.perf_counter() - started
            if not job["card_prompt"]:
                return super().generate_with_backoff(**request)
            messages = [turn if isinstance(turn, dict) else turn.model_dump() for turn in request["messages"]]
            request["messages"] = card.with_tools(job["card_prompt"], messages, request.pop("tools", []))
            response, seconds = super().generate_with_backoff(**request)
            extract_calls(response.choices[0].message)
            return response, seconds

    MODEL_CONFIG_MAPPING[REGISTRY_NAME] = ModelConfig(
        model_name=job["model"],
        display_name=job["model"],
        url=job["url"],
        org="local",
        license="unknown",
        model_handler=Handler,
        is_fc_model=True,
        underscore_to_dot=True,  # requests carry "a_b" where the answer key says "a.b"
    )


def extract_calls(message: Any) -> None:
    from openai.types.chat import ChatCompletionMessageToolCall as Call
    from openai.types.chat.chat_completion_message_tool_call import Function

    if calls := card.read_calls(message.content or ""):
        message.content = None
        message.tool_calls = [
            Call(id=f"call_{index}", type="function", function=Function(name=str(name), arguments=arguments))
            for index, (name, arguments) in enumerate(calls)
        ]


def with_prerequisites(category: str, ids: list[str]) -> list[str]:
    """A memory question needs the conversations that fill the memory, and the harness runs only what it is given."""
    from bfcl_eval.utils import load_dataset_entry

    entries = (entry for entry in load_dataset_entry(category) if entry["id"] in ids)
    return sorted({*ids, *(needed for entry in entries for needed in entry.get("depends_on", ()))})


def generate_and_evaluate(job: dict[str, Any], folder: Path) -> None:
    register_model(job)
    from bfcl_eval.__main__ import cli

    ids = {category: with_prerequisites(category, ids) for category, ids in job["ids"].items()}
    (folder / "test_case_ids_to_generate.json").write_text(json.dumps(ids), encoding="utf-8")
    generate = ["generate", "--run-ids", "--temperature", str(job["temperature"]), "--num-threads", str(job["clients"])]
    cli([*generate, "--model", REGISTRY_NAME], standalone_mode=False)
    evaluate = ["evaluate", "--partial-eval", "--test-category", ",".join(job["ids"])]
    # With exactly one timed request its latency table fails, after the scores are written.
    with (
        (folder / "evaluate.log").open("w", encoding="utf-8") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
        contextlib.suppress(statistics.StatisticsError),
    ):
        cli([*evaluate, "--model", REGISTRY_NAME], standalone_mode=False)


def main() -> None:
    job = json.load(sys.stdin)
    folder = Path(job["folder"])
    # The harness reads these as it is imported. Its clients demand keys, and must not pick up the user's real ones.
    os.environ.update(BFCL_PROJECT_ROOT=str(folder), OPENAI_API_KEY="unused", QWEN_API_KEY="unused")
    os.environ.pop("WANDB_BFCL_PROJECT", None)  # would upload the scores
    sys.modules.update({name: MagicMock() for name in UNUSED_MODULES})
    if "ids" in job:
        generate_and_evaluate(job, folder)
    else:
        write_cases(job["categories"], folder / "cases.json")


if __name__ == "__main__":
    main()
