"""The default KV cache on a CPU takes only as much as is reused. Sizes are the engine's own count of its blocks."""

import random

import pytest

from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.settings import ModelSettings, SchedulerSettings
from tests.support.engine import batching, plan_of
from tests.support.miniatures import miniature

CONTEXT, BLOCK = 4096, 32


class Cache:
    def __init__(self, **scheduler):
        settings = ModelSettings("m", miniature("llama"), device="CPU", scheduler=SchedulerSettings(**scheduler))
        self.batch, self._chance = batching(settings, CONTEXT), random.Random(0)
        plan = plan_of(settings, CONTEXT).batching.kv_cache
        self._token_bytes = plan.total_bytes / plan.blocks / BLOCK

    @property
    def tokens(self):
        return self.batch.pipeline.get_metrics().cache_size_in_bytes / self._token_bytes

    def text(self, length):
        return self._chance.choices(range(300, 20_000), k=length)

    def ask(self, prompt, tokens=2):
        (reply,) = self.batch.complete([Generate(prompt, tokens, 0, Sampling())])
        return reply

    def take_turns(self, talks):
        """How many of them resumed."""
        resumed = 0
        for talk in talks:
            reply = self.ask(talk)
            resumed += reply.cached >= len(talk) - 40 - BLOCK
            talk += [*reply.ids, *self.text(39)]
        return resumed


def test_prompts_that_never_come_back_take_turns_in_the_same_blocks():
    cache = Cache()
    opening = cache.text(4 * BLOCK)
    replies = [cache.ask(opening + cache.text(300)) for _ in range(15)]
    assert [reply.cached for reply in replies[1:]] == [len(opening)] * 14
    assert cache.tokens < 6 * 300 + len(opening)
    assert cache.batch.limits.cache_tokens == 4 * CONTEXT


@pytest.mark.parametrize(("count", "first_resumed"), [(4, 4), (8, 3)])
def test_conversations_that_take_turns_resume(count, first_resumed):
    cache = Cache()
    talks = [cache.text(200) for _ in range(count)]
    assert [cache.take_turns(talks) for _ in range(4)] == [0, first_resumed, count, count]
    assert cache.tokens < 1.5 * sum(map(len, talks))


def test_prompts_that_were_only_warmed_are_all_kept():
    cache = Cache()
    prompts = [cache.text(4 * BLOCK) for _ in range(8)]
    for prompt in prompts:
        cache.ask(prompt, tokens=1)
    assert cache.ask(prompts[0] + cache.text(5)).cached == 4 * BLOCK


def test_it_grows_ahead_of_a_long_reply():
    cache = Cache()
    talks = [cache.text(100)]
    cache.take_turns(talks)
    cache.ask(cache.text(5), tokens=400)
    assert cache.tokens >= 500
    assert cache.take_turns(talks) == 1


@pytest.mark.slow
def test_it_stops_at_its_limit():
    cache = Cache()
    talks = [cache.text(CONTEXT - 200) for _ in range(5)]
    for _ in range(2):
        cache.take_turns(talks)
    assert cache.tokens == cache.batch.limits.cache_tokens


def test_a_given_size_is_kept_whether_it_is_reused_or_not():
    cache = Cache(cache_size=0.01)
    first, *others = (cache.text(2 * BLOCK + 1) for _ in range(10))
    for prompt in (first, *others):
        cache.ask(prompt)
    assert (cache.tokens, cache.ask(first).cached) == (cache.batch.limits.cache_tokens, 2 * BLOCK)
