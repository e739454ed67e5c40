"""Score a server's tool calls with the official BFCL harness.

  scripts/bfcl --sample 100                       starts this server on the default model
  scripts/bfcl --categories live,multi_turn_base --sample 20 --model small
  scripts/bfcl --sample 100 --no-aids             the model's own score, as on the leaderboard
  scripts/bfcl --url http://127.0.0.1:8080/v1 --model NAME --out results/other
  scripts/bfcl compare .results/bfcl --against results/other

Run the same command again to resume. The exit status is 1 if a request failed, other than by overflowing the context.
"""

import argparse
import json
import math
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from scripts.accuracy import aids, card, environment, results, scores
from scripts.accuracy.cases import DEFAULT_CATEGORIES, POOLS, sample
from scripts.support.checkout import ROOT
from scripts.support.command import ScriptError, argument_parser, json_object, positive, run
from scripts.support.launcher import MODEL, serve_model
from scripts.support.tested_models import model_folder

# A run that differs in any of these gives other answers or times, and so cannot be resumed into this one.
_SETTINGS = ("url", "model", "server_flags", "api", "card_prompt", "temperature", "max_tokens", "extra_body")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argument_parser("bfcl", __doc__)
    add = parser.add_argument_group("cases").add_argument
    add(
        "--categories",
        default=DEFAULT_CATEGORIES,
        help="or the groups non_live, live, multi_turn, memory (%(default)s)",
    )
    add("--sample", type=positive, metavar="N", help="N random cases, spread evenly over the categories (all)")
    add("--seed", type=int, default=0, help="of the sample (%(default)s)")
    add("--pool", choices=POOLS, default="all", help="tune on 'tuning', report on 'held-out' (%(default)s)")
    add("--out", type=Path, default=ROOT / ".results" / "bfcl", help="where the run is kept (.results/bfcl)")
    add = parser.add_argument_group("server").add_argument
    add("--model", help="a folder, a Hugging Face repository or a role in models/tested.toml; with --url, its name")
    add("--server-flags", default="", metavar="FLAGS", help="for the server that is started: --server-flags='--a b'")
    add("--no-aids", action="store_true", help="no retries, least probability, thinking budget or loop guard")
    add("--url", help="use a running server, such as http://127.0.0.1:8000/v1")
    add("--api-key", default="unused", help="for --url; OPENAI_API_KEY is not read")
    add = parser.add_argument_group("requests").add_argument
    add("--api", choices=["chat", "chat-stream", "responses"], default="chat")
    add("--card-prompt", action="store_true", help="prompt and parse in the client, as SmolLM2's model card does")
    add("--clients", type=positive, default=1, help="concurrent requests (%(default)s)")
    add("--temperature", type=float, default=0.0, help="the harness's own is 0.001 (%(default)s)")
    add("--max-tokens", type=positive, default=512, help="the harness itself sets no limit (%(default)s)")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="merged into every request")
    arguments = parser.parse_args(argv)
    if arguments.url and (not arguments.model or arguments.server_flags):
        parser.error("--url needs --model, and takes no --server-flags")
    if arguments.card_prompt and arguments.api != "chat":
        parser.error("--card-prompt works only with --api chat")
    return arguments


def main(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    folder = arguments.out.resolve()
    cases = sample(environment.load_cases(arguments.categories), arguments.sample, arguments.seed, arguments.pool)
    if not cases:
        raise ScriptError(f"{arguments.categories} has no case in the pool '{arguments.pool}'.")
    flags = [*(aids.OFF_FLAGS if arguments.no_aids else ()), *shlex.split(arguments.server_flags)]
    if arguments.no_aids and arguments.url:
        arguments.extra_body = {**aids.OFF_FIELDS, **arguments.extra_body}
    settings = {name: getattr(arguments, name) for name in _SETTINGS}
    settings["aids"] = aids.known(None if arguments.url else flags, arguments.extra_body)
    answered = results.resume(folder, settings)
    waiting = sum(case.id not in answered for case in cases)
    print(f"{len(cases)} cases, {waiting} still to run, in {folder}", flush=True)

    ids: dict[str, list[str]] = {}
    for case in cases:
        ids.setdefault(case.category, []).append(case.id)
    job = settings | {"folder": str(folder), "ids": ids, "clients": arguments.clients, "api_key": arguments.api_key}
    job["card_prompt"] = card.download_prompt() if arguments.card_prompt else None
    with ExitStack() as stack:
        if not arguments.url:
            # With nothing left to ask, no server is started, but the harness wants an address even to score.
            job |= {"model": MODEL, "url": "http://127.0.0.1:0"}
            if waiting:
                model = model_folder(arguments.model or "default")
                server = serve_model(model, *flags, seconds=math.inf)
                job["url"] = f"{stack.enter_context(server).url}/v1"
        environment.run_harness(job)

    outcomes = results.read_outcomes(folder, cases)
    (folder / results.OUTCOMES).write_text(json.dumps([vars(it) for it in outcomes], indent=1), encoding="utf-8")
    print(f"\n{scores.report(outcomes)}\n\nAids: {aids.describe(results.stored_settings(folder))}")
    return int(any(outcome.failure == results.REQUEST_ERROR for outcome in outcomes))


if __name__ == "__main__":
    run(main)
