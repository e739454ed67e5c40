"""usage: home_assistant.py ollama URL KEY MODEL | wyoming PORT

Takes a recipe's steps through Home Assistant's own config flows, and has the assistant switch a lamp on. Through
Wyoming, the command is the one in command.pcm, and the answer is left in answer.wav. Run it with a Python that has
homeassistant, and the requirements of its ollama, conversation, ai_task, wyoming and hassio integrations, and ffmpeg.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from homeassistant import bootstrap, config_entries, core, core_config, loader, setup
from homeassistant.components import assist_pipeline, stt, tts
from homeassistant.components.homeassistant.exposed_entities import async_expose_entity

_LAMP = "input_boolean.porch_lamp"
_TRIES = 20  # the integration samples, and a small model often makes up a room for the lamp
_CONFIG: dict[str, Any] = {
    "homeassistant": {},
    "http": {"server_host": "127.0.0.1"},
    "input_boolean": {"porch_lamp": {"name": "Porch lamp"}},
}


async def ollama(url: str, key: str, model: str) -> None:
    hass = await _started()
    form = await hass.config_entries.flow.async_init("ollama", context={"source": "user"})
    entry = (await hass.config_entries.flow.async_configure(form["flow_id"], {"url": url, "api_key": key}))["result"]
    for kind, options in (("conversation", {"llm_hass_api": ["assist"]}), ("ai_task_data", {})):
        flows = hass.config_entries.subentries
        form = await flows.async_init((entry.entry_id, kind), context={"source": "user"})
        offered = {each["label"]: each["value"] for each in form["data_schema"].schema["model"].config["options"]}
        (chosen,) = (value for label, value in offered.items() if model in label and "(downloaded)" in label)
        await flows.async_configure(form["flow_id"], {"name": "Local", "model": chosen, **options})
        await hass.async_block_till_done()
    async_expose_entity(hass, "conversation", _LAMP, True)

    async def call(domain: str, service: str, **data: object) -> Any:
        return await hass.services.async_call(domain, service, data, blocking=True, return_response=True)

    switched = 0
    for _ in range(_TRIES):
        await hass.services.async_call("input_boolean", "turn_off", {"entity_id": _LAMP}, blocking=True)
        answer = await call("conversation", "process", agent_id="conversation.local", text="Turn on the porch lamp.")
        assert answer["response"]["response_type"] == "action_done", answer
        switched += hass.states.is_state(_LAMP, "on")
    assert switched, "the lamp stayed off"
    structure = {"colour": {"required": True, "selector": {"select": {"options": ["red", "green", "blue"]}}}}
    task = {"task_name": "colour", "instructions": "What colour is grass?", "structure": structure}
    result = await call("ai_task", "generate_data", entity_id="ai_task.local", **task)
    assert result["data"].keys() == {"colour"}, result
    print(f"the lamp went on in {switched} of {_TRIES} tries, and the task gave {result['data']}")
    await hass.async_stop(force=True)


async def wyoming(port: str) -> None:
    hass = await _started()
    form = await hass.config_entries.flow.async_init("wyoming", context={"source": "user"})
    await hass.config_entries.flow.async_configure(form["flow_id"], {"host": "127.0.0.1", "port": int(port)})
    await hass.async_block_till_done()
    async_expose_entity(hass, "conversation", _LAMP, True)
    engines = [engine for domain in ("stt", "tts") for engine in hass.states.async_entity_ids(domain)]
    pipeline = await assist_pipeline.async_create_default_pipeline(hass, *engines, "Local")

    async def microphone() -> AsyncIterator[bytes]:
        sound = bytes(16000) + Path("command.pcm").read_bytes() + bytes(64000)
        for start in range(0, len(sound), 640):
            yield sound[start : start + 640]

    events: dict[str, Any] = {}
    await assist_pipeline.async_pipeline_from_audio_stream(
        hass,
        context=core.Context(),
        event_callback=lambda event: events.update({event.type: event.data}),
        stt_metadata=stt.SpeechMetadata("en", "wav", "pcm", 16, 16000, 1),
        stt_stream=microphone(),
        pipeline_id=pipeline.id,
        tts_audio_output="wav",
    )
    assert hass.states.is_state(_LAMP, "on"), events
    answer = tts.async_get_stream(hass, events["tts-end"]["tts_output"]["token"])
    Path("answer.wav").write_bytes(b"".join([chunk async for chunk in answer.async_stream_result()]))
    print(events["tts-start"]["tts_input"])
    await hass.async_stop(force=True)


async def _started() -> Any:
    """Without the front end and the integrations that search the network."""
    hass = core.HomeAssistant(str(Path.cwd()))
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, _CONFIG)
    await bootstrap.async_load_base_functionality(hass)
    await core_config.async_process_ha_core_config(hass, {})
    for domain in _CONFIG:
        assert await setup.async_setup_component(hass, domain, _CONFIG), domain
    return hass


if __name__ == "__main__":
    asyncio.run(ollama(*sys.argv[2:]) if sys.argv[1] == "ollama" else wyoming(*sys.argv[2:]))
