// A message of the user's, in the conversation and in the transcript.

import { element } from "../dom.js";

export class Question {
  constructor({ text, pictures = [], isDictated = false }) {
    this.text = text;
    this.pictures = pictures;
    this.isDictated = isDictated;
    const previews = element("div", { className: "pictures" }, ...pictures.map((picture) => picture.preview));
    this.node = element("div", { className: "user" }, previews, element("p", { dir: "auto" }, text));
  }

  messages() {
    const images = this.pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const texts = this.text ? [{ type: "text", text: this.text }] : [];
    return [{ role: "user", content: images.length ? [...images, ...texts] : this.text }];
  }
}
