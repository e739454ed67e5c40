"""usage: wyoming_client.py URI

Has a Wyoming server speak a command and hear it again, and leaves it in command.pcm, at 16 kHz.
Run it with a Python that has wyoming.
"""

import asyncio
import sys
from pathlib import Path

from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioChunkConverter, AudioStart, AudioStop
from wyoming.client import AsyncClient
from wyoming.info import Describe, Info
from wyoming.tts import Synthesize, SynthesizeVoice

_COMMAND = "Turn on the porch lamp."
_FORMAT = {"rate": 16000, "width": 2, "channels": 1}


async def main(uri: str) -> None:
    async with AsyncClient.from_uri(uri) as client:
        await client.write_event(Describe().event())
        voices = [voice.name for voice in Info.from_event(await client.read_event()).tts[0].voices]
    for voice in reversed(voices):
        sound = await _speak(uri, voice)
        heard = await _hear(uri, sound)
        assert heard.lower().strip(" .") == _COMMAND.lower().strip("."), heard
    assert not await _hear(uri, bytes(64000)), "silence gave words"
    Path("command.pcm").write_bytes(sound)
    print(f"{' and '.join(voices)} were heard to say {heard!r}, and silence gave no words")


async def _speak(uri: str, voice: str) -> bytes:
    converter, sound = AudioChunkConverter(**_FORMAT), b""
    async with AsyncClient.from_uri(uri) as client:
        await client.write_event(Synthesize(_COMMAND, SynthesizeVoice(voice)).event())
        while not AudioStop.is_type((event := await client.read_event()).type):
            if AudioChunk.is_type(event.type):
                sound += converter.convert(AudioChunk.from_event(event)).audio
    return sound


async def _hear(uri: str, sound: bytes) -> str:
    async with AsyncClient.from_uri(uri) as client:
        for message in (
            Transcribe(language="en"),
            AudioStart(**_FORMAT),
            AudioChunk(audio=sound, **_FORMAT),
            AudioStop(),
        ):
            await client.write_event(message.event())
        while not Transcript.is_type((event := await client.read_event()).type):
            pass
    return str(Transcript.from_event(event).text)


if __name__ == "__main__":
    asyncio.run(asyncio.wait_for(main(*sys.argv[1:]), 300))
