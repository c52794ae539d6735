// The selected instance: its picture, figures, last exit and log.

import { json } from "./api.js";
import { Picture } from "./cameras.js";
import { byId, fill, h, titled } from "./dom.js";
import { UNKNOWN, duration, hasEnded, isFault, size } from "./format.js";

const LOG_CHARACTERS = 100_000;

let shown = null;

export function showDetail(instance, withPicture) {
  byId("detail").hidden = !instance;
  if (instance?.id !== shown?.id) {
    shown = instance ? { id: instance.id, picture: new Picture(instance.id, 300), offset: 0, reading: false } : null;
    byId("detail-picture").replaceChildren(shown?.picture.element ?? "");
    byId("log").replaceChildren();
  }
  if (!instance) return;
  shown.picture.update(instance);
  byId("detail-picture").hidden = !withPicture;
  byId("restart").disabled = byId("kill").disabled = hasEnded(instance);
  fill(byId("detail-title"), h("h2.clip", instance.env), h("span.id", `${instance.id} · ${instance.state}`));
  const fact = ([name, text]) => h("div", h("dt", name), titled(h("dd.clip", text), text));
  fill(byId("facts"), ...Object.entries(facts(instance)).map(fact));
  fill(byId("last-exit"), ...lastExit(instance.last_exit));
  followLog(shown);
}

function facts(instance) {
  return {
    "Peak RAM": size(instance.peak_ram_bytes),
    "Memory limit": instance.memory_limit_bytes === null ? "none" : size(instance.memory_limit_bytes),
    Renderer: instance.gpu_name ?? instance.renderer?.split(" (")[0] ?? UNKNOWN,
    Process: `${instance.pid ?? UNKNOWN} · gen ${instance.generation}`,
    Age: duration(Date.now() / 1000 - instance.created),
    "Held by": instance.leased ? "a client's lease" : "an operator",
  };
}

function lastExit(exit) {
  if (!exit) return [];
  const heading = `Last exit, ${duration(Date.now() / 1000 - exit.time)} ago: `;
  return [h(isFault(exit) ? "span.fault" : "span.quiet", heading), h("span", `it ${exit.message}`)];
}

async function followLog(view) {
  if (view.reading) return;
  view.reading = true;
  // The header already says when the daemon is out of reach, and the next poll tries again.
  const answer = await json(`instances/${view.id}/logs?offset=${view.offset}`).catch(() => null);
  view.reading = false;
  if (view !== shown || !answer?.text) return;
  const log = byId("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
  view.offset = answer.next_offset;
  log.append(answer.text);
  if (log.textContent.length > 2 * LOG_CHARACTERS) log.textContent = log.textContent.slice(-LOG_CHARACTERS);
  if (atEnd) log.scrollTop = log.scrollHeight;
}
