import asyncio
import io
from contextlib import aclosing

import numpy as np
import psutil
import pytest

from ovms_py.errors import InvalidRequest
from ovms_py.speech.audio.decoding import Decoder
from tests.ovms_py.speech.audio_files import float_wav, overstated_m4a, recorded, silent_flac, tone

pytestmark = pytest.mark.slow


def with_decoder(test):
    async def run():
        async with aclosing(Decoder()) as decoder:
            await test(decoder, lambda data, on_growth=int: decoder.decode(io.BytesIO(data), on_growth))

    return lambda: asyncio.run(run())


@with_decoder
async def test_one_process_serves_short_files_and_refusals_and_is_replaced_if_it_dies(decoder, decode):
    first = decoder.start()
    with pytest.raises(InvalidRequest, match="not audio"):
        await decode(b"Not audio.")
    assert len(await decode(recorded(tone(), "m4a, index last"))) == pytest.approx(16_000, abs=500)
    assert decoder.start() is first
    await first.kill()
    assert np.array_equal(await decode(float_wav(tone())), tone())


@with_decoder
async def test_a_long_file_arrives_whole_and_a_command_does_not_wait_for_it(decoder, decode):
    await decode(float_wav(tone()))
    long = asyncio.create_task(decode(float_wav(tone(100))))
    await asyncio.sleep(0)
    await decode(float_wav(tone()))
    assert not long.done() and np.array_equal(await long, tone(100))


@with_decoder
async def test_cancelling_ends_the_process(decoder, decode):
    pid = decoder.start().pid
    task = asyncio.create_task(decode(silent_flac(1), lambda size: task.cancel()))
    await asyncio.wait([task])
    assert task.cancelled() and not psutil.pid_exists(pid)


@with_decoder
async def test_a_file_that_makes_ffmpeg_take_gigabytes_is_stopped(decoder, decode):
    pid = decoder.start().pid
    with pytest.raises(InvalidRequest, match="its tables"):
        await decode(overstated_m4a())
    assert not psutil.pid_exists(pid)
