// The microphone button: it records, has the server transcribe, and adds the words to the draft.

import { addDictated, showProblem } from "../chat/draft.js";
import { button, byId, setText } from "../dom.js";
import { transcribe } from "../server.js";
import { transcriptionModel } from "./choices.js";
import { stopReading } from "./reading.js";

const LONGEST = 300; // seconds, in case the microphone is forgotten
const INSECURE =
  "A browser allows the microphone only on localhost or over HTTPS. Open this page on the server's own machine, " +
  "or start the server with --tls_certificate and --tls_key.";
const REFUSALS = {
  NotAllowedError: "The microphone is blocked. Allow it in the address bar, and in the system's settings.",
  NotFoundError: "No microphone was found. Plug one in, and try again.",
  NotReadableError: "The microphone could not be opened. Another program may be using it.",
};
const STATES = {
  opening: "Waiting for the microphone…",
  recording: "Listening…",
  transcribing: "Transcribing…",
};
const microphone = byId("microphone");
const bar = byId("dictation");

let current = null; // `{controller, finished, done}`. `finished` is aborted to end the recording and keep it

export function toggleDictation() {
  if (current) finishDictation();
  else dictate(record);
}

/** Resolves once the words are in the draft, and to false if something was recorded and gave none. */
export async function finishDictation() {
  if (bar.dataset.state === "opening") return cancelDictation();
  current?.finished.abort();
  return current?.done ?? true;
}

/** Gives whether there was one. */
export function cancelDictation() {
  if (!current) return false;
  current.controller.abort();
  close();
  byId("announcer").textContent = "The recording was discarded.";
  return true;
}

function dictate(getRecording) {
  const [controller, finished] = [new AbortController(), new AbortController()];
  stopReading(); // or the microphone would hear it
  showProblem("");
  current = { controller, finished };
  current.done = write(getRecording, controller.signal, finished.signal);
}

async function write(getRecording, signal, finished) {
  let recording = null;
  try {
    recording = await getRecording(AbortSignal.any([signal, finished]));
    signal.throwIfAborted();
    show("transcribing");
    const text = recording.size ? (await transcribe(transcriptionModel(), recording, signal)).trim() : "";
    signal.throwIfAborted();
    close();
    if (text) addDictated(text);
    else showProblem("No speech was heard. Check that the right microphone is on, and try again.");
    return Boolean(text);
  } catch (error) {
    if (signal.aborted) return false;
    close();
    const retry = button("Send the recording again", "", () => dictate(() => recording));
    if (recording) showProblem(`The recording could not be transcribed. ${error.message}`, retry);
    else showProblem(REFUSALS[error.name] ?? error.message);
    return false;
  }
}

/** Resolves to the recording once `signal` has ended it, or the microphone has gone. */
async function record(signal) {
  if (!isSecureContext) throw new Error(INSECURE);
  show("opening");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const context = new AudioContext();
  let timer;
  try {
    signal.throwIfAborted();
    const recorder = new MediaRecorder(stream);
    const analyser = context.createMediaStreamSource(stream).connect(new AnalyserNode(context));
    const recorded = new Promise((resolve) => (recorder.ondataavailable = (event) => resolve(event.data)));
    const began = performance.now();
    signal.onabort = () => recorder.stop();
    recorder.start();
    timer = setInterval(() => {
      const seconds = (performance.now() - began) / 1000;
      showProgress(seconds, loudness(analyser));
      if (seconds >= LONGEST || !bar.checkVisibility()) recorder.stop(); // it never records out of sight
    }, 100);
    showProgress(0, 0);
    show("recording");
    return await recorded;
  } finally {
    clearInterval(timer);
    for (const track of stream.getTracks()) track.stop();
    context.close();
  }
}

/** From 0 to 1, over 60 decibels. */
function loudness(analyser) {
  const samples = new Float32Array(analyser.fftSize);
  analyser.getFloatTimeDomainData(samples);
  return Math.max(0, 1 + Math.log10(Math.max(...samples.map(Math.abs))) / 3);
}

function showProgress(seconds, level) {
  setText(byId("dictation-time"), `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`);
  byId("dictation-level").value = level;
}

function show(state) {
  if (bar.contains(document.activeElement)) microphone.focus(); // its button may be about to go
  bar.dataset.state = state;
  bar.hidden = !state;
  microphone.ariaPressed = String(state === "recording");
  byId("dictation-state").textContent = byId("announcer").textContent = STATES[state] ?? "";
}

function close() {
  current = null;
  show("");
}
