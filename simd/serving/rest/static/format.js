import { h } from "./dom.js";

export const UNKNOWN = "–";
export const hasEnded = (instance) => ["stopped", "failed"].includes(instance.state);
export const isServing = (instance) => ["ready", "attached"].includes(instance.state);
export const isFault = (exit) => !["recycled", "restarted", "refreshed", "killed", "released"].includes(exit.reason);

export const stateLabel = (state, text = state) => h(`span.state.${state}`, text);
export const count = (number) => (number === null ? UNKNOWN : Math.round(number).toLocaleString("en"));

export function size(bytes) {
  if (bytes === null) return UNKNOWN;
  for (const [unit, factor] of [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]]) {
    if (bytes >= factor * 0.9995) return `${Number((bytes / factor).toPrecision(3))} ${unit}`;
  }
  return `${bytes} B`;
}

export function duration(seconds) {
  for (const [unit, length] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= length) return `${Math.floor(seconds / length)} ${unit}`;
  }
  return `${Math.max(Math.floor(seconds), 0)} s`;
}
