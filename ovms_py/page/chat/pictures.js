// An image file, made ready to send and to show. It is shown on a canvas, so the policy need not allow more sources.

import { element } from "../dom.js";

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const LARGE_BYTES = 4 * 2 ** 20; // every turn sends it again
const KEPT_PIXELS = 2048 * 2048; // as in the server
const PREVIEW_PIXELS = 400 * 400;

/** Gives `{name, url, preview}`. Throws an error that is fit to show. */
export async function readPicture(file) {
  if (file.type === "image/svg+xml") {
    throw new Error(`${file.name} is an SVG drawing, and a model sees only pixels. Attach a PNG or a screenshot.`);
  }
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} could not be read as an image. Attach a PNG, JPEG, WebP or GIF.`);
  });
  try {
    const isFit = SENT_AS_THEY_ARE.includes(file.type) && file.size <= LARGE_BYTES;
    const type = file.type === "image/jpeg" ? file.type : "image/png";
    const url = isFit ? await dataUrl(file) : drawn(bitmap, KEPT_PIXELS).toDataURL(type);
    const preview = Object.assign(drawn(bitmap, PREVIEW_PIXELS), { role: "img", ariaLabel: file.name });
    return { name: file.name, url, preview };
  } finally {
    bitmap.close();
  }
}

function drawn(bitmap, pixels) {
  const scale = Math.min(1, Math.sqrt(pixels / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(side * scale)));
  const canvas = element("canvas", { width, height });
  Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" }).drawImage(bitmap, 0, 0, width, height);
  return canvas;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}
