// The server's speech models, and the settings that choose among them and their voices.

import { byId } from "../dom.js";
import { modelsOf } from "../models/picker.js";
import { get } from "../server.js";
import { lasting } from "../storage.js";

const fields = byId("setup").elements;
let voicesOf = ""; // the model whose voices are listed

fields.speech_model.addEventListener("change", showChoices);
fields.voice.onfocus = () => fields.voice.length > 1 || fillVoices(voicesOf); // the first try failed

export const transcriptionModel = () => fields.transcription_model.value;

/** The fields of a request for speech. */
export const speaker = () => ({ model: fields.speech_model.value, voice: fields.voice.value || undefined });

export function readsAloud(question) {
  const when = fields.read_aloud.value;
  return Boolean(speaker().model) && (when === "always" || (when === "dictated" && question.isDictated));
}

export function showChoices() {
  const canHear = fillModels(fields.transcription_model, "audio_transcription");
  const canSpeak = fillModels(fields.speech_model, "audio_speech");
  document.body.classList.toggle("can-hear", canHear);
  document.body.classList.toggle("can-speak", canSpeak);
  if (voicesOf !== fields.speech_model.value) fillVoices(fields.speech_model.value);
}

function fillModels(select, mode) {
  const names = modelsOf(mode).map((model) => model.id);
  if (JSON.stringify(names) !== JSON.stringify([...select.options].map((option) => option.value))) {
    fill(select, ...names.map((name) => new Option(name, name)));
  }
  select.labels[0].hidden = names.length < 2;
  return names.length > 0;
}

async function fillVoices(model) {
  voicesOf = model;
  fill(fields.voice, new Option("Default", ""));
  if (!model) return;
  const listed = await get(`v1/audio/voices?${new URLSearchParams({ model })}`, { isPoll: true }).catch(() => null);
  if (listed && voicesOf === model) fill(fields.voice, new Option("Default", ""), ...listed.voices.map(voiceOption));
}

function voiceOption({ id, name, language }) {
  return new Option(language ? `${name} (${language})` : name, id);
}

/** The choice that was kept comes back with its option. */
function fill(select, ...options) {
  const kept = lasting.get(select.name) ?? select.value;
  select.replaceChildren(...options);
  if (options.some((option) => option.value === kept)) select.value = kept;
}
