"""Several tokens in one step, for a job that has the engine to itself.

The job starts again, with its reply so far and a guess as its prompt. The prefix cache holds all but the guess, and the
engine echoes how likely each guessed token was. Unlike the engine's own prompt lookup, this costs nothing under load,
rules out no kind of request, and leaves the reply in the cache for the next turn.
"""

from collections.abc import Callable
from itertools import takewhile

from openvino_genai import ContinuousBatchingPipeline
from openvino_genai.py_openvino_genai import GenerationHandle

from ovms_py.engine.genai import certainty
from ovms_py.engine.genai.cache_layout import CPU_BLOCK
from ovms_py.engine.genai.intake import Intake
from ovms_py.engine.genai.running import Running
from ovms_py.engine.guesser import Guesser
from ovms_py.engine.protocol import Generate

_MOST_REREAD = 8  # tokens; more cost as much as the plain step that spares them
_CONTEXT_PER_STEP, _DEAREST_CHECK = 1000, 8


def shortest_guess(context: int) -> int:
    """What a check costs, in plain steps. The engine attends to a long context far more slowly for several tokens."""
    return min(_DEAREST_CHECK, 1 + context // _CONTEXT_PER_STEP)


class Guessing:
    """For one job. `add` gives the engine a task, and says whether it is to echo."""

    def __init__(
        self,
        running: Running,
        pipeline: ContinuousBatchingPipeline,
        intake: Intake,
        add: Callable[[Generate, bool], GenerationHandle],
    ) -> None:
        self.running, self._pipeline, self._intake, self._add = running, pipeline, intake, add
        task = running.run.task
        self._guesser = Guesser(intake.ids.plain(task.prompt), task.outlines, task.likely_values)
        self._seen = 0  # of the tokens that the present run has written
        self._reread = 0  # the engine files a part-filled block anew only in a plain step, so a restart reads these

    def step(self) -> None:
        running = self.running
        running.collect()
        self._guesser.extend(running.run.reply[self._seen :])
        self._seen = running.run.written
        task = running.run.task
        room = task.max_tokens - running.run.written - 1
        guess = list(takewhile(lambda token: token not in task.sampling.stop_token_ids, self._guesser.guess()[:room]))
        if len(guess) >= shortest_guess(running.run.computed) and self._reread <= _MOST_REREAD:
            self._check(guess)
        else:
            self._pipeline.step()
            self._reread = 0

    def _check(self, guess: list[int]) -> None:
        running = self.running
        rest = running.run.task.continued(running.run.reply)
        written, logprobs = self._restart(rest, guess, echo=True)
        # Where an earlier reply left the guess in the cache, the engine has not read it, and tells nothing of it.
        is_judged = len(logprobs) > len(guess)
        guessed = logprobs[-len(guess) - 1 : -1] if is_judged else []
        kept = certainty.count_certain(rest, guessed)
        if is_judged:
            self._guesser.learn(kept, len(guess))
        if kept < len(guess):
            written, logprobs = self._restart(rest, guess[:kept], echo=False)
        running.ids += guess[:kept]
        running.logprobs += guessed[:kept]
        running.add(written[-1:], logprobs[-1:])
        self._guesser.extend(guess[:kept])
        reread = self._reread + 1 + kept
        is_new_block = reread > len(running.run.task.prompt) % CPU_BLOCK  # which is filed at once
        self._seen, self._reread = 0, 0 if is_new_block else reread

    def _restart(self, rest: Generate, more: list[int], *, echo: bool) -> tuple[list[int], list[float]]:
        """Runs to the first token, which is the last of what it gives."""
        running = self.running
        running.handle.cancel()
        self._pipeline.step()  # with nothing to run, it only frees the blocks
        running.run = self._intake.restart(running.run, rest.continued(more))
        running.handle = self._add(running.run.task, echo)
        while running.is_running and not running.handle.can_read():
            self._pipeline.step()
        outputs = list(running.handle.read().values()) if running.handle.can_read() else []
        return (outputs[0].generated_ids, outputs[0].generated_log_probs) if outputs else ([], [])
