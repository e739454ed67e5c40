// Keeps the end of the transcript in sight, unless the reader has scrolled back. It costs one layout a frame.

import { byId } from "../dom.js";

const NEAR_THE_END = 32; // pixels
const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

export function follow() {
  isFollowing = true;
  catchUp();
}

function catchUp() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.addEventListener("scroll", () => {
  // The distance alone would not do: the transcript may have grown since the last scroll.
  if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END) isFollowing = true;
  else if (scroller.scrollTop < lastTop) isFollowing = false;
  lastTop = scroller.scrollTop;
});
new ResizeObserver(catchUp).observe(byId("transcript"));
