// The selected instance's log. It keeps to its end, whatever resizes it, until the operator scrolls up.

import { json } from "./api.js";
import { byId } from "./dom.js";

const MOST_CHARACTERS = 100_000;

const [log, toEnd] = [byId("log"), byId("log-end")];
let reader = null;
let following = true;
let lastTop = 0;

function follow(isOn) {
  following = toEnd.hidden = isOn;
  if (following) log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}

function noteScroll() {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 2;
  follow(isAtEnd || (following && log.scrollTop >= lastTop));
}

log.onscroll = noteScroll;
toEnd.onclick = () => {
  follow(true);
  log.focus({ preventScroll: true });
};
new ResizeObserver(() => follow(following)).observe(log);

export function startLog(id) {
  reader = { id, offset: 0, isBusy: false };
  log.replaceChildren();
  follow(true);
}

export async function readLog() {
  const mine = reader;
  if (mine.isBusy) return;
  mine.isBusy = true;
  // The header already says when the daemon is out of reach, and the next poll tries again.
  const answer = await json(`instances/${mine.id}/logs?offset=${mine.offset}`).catch(() => null);
  mine.isBusy = false;
  if (mine !== reader || !answer?.text) return;
  mine.offset = answer.next_offset;
  noteScroll(); // Its event may be yet to come.
  log.append(answer.text);
  if (log.textContent.length > 2 * MOST_CHARACTERS) log.textContent = log.textContent.slice(-MOST_CHARACTERS);
  follow(following);
}
