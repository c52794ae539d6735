import { h } from "./dom.js";

export const UNKNOWN = "–";
export const hasEnded = (instance) => ["stopped", "failed"].includes(instance.state);
export const isServing = (instance) => ["ready", "attached"].includes(instance.state);

export const stateLabel = (state, text = state) => h(`span.state.${state}`, text);
export const count = (number) => (number === null ? UNKNOWN : Math.round(number).toLocaleString("en"));
export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

export function exitLabel(exit) {
  if (!exit) return UNKNOWN;
  return exit.reason === "crashed" ? (exit.signal ?? exit.reason) : exit.reason.replace("_", " ");
}

export function shareLabel({ pid, envs_in_process: envs, batch_size }) {
  if (batch_size) return `batch of ${count(batch_size)}`;
  return pid !== null && envs > 1 && `1/${envs} of pid ${pid}`;
}

export function trainerParts({ id, user, host, program, pid }) {
  if (id === "operator") return ["an operator"];
  return [program ?? `trainer ${id}`, [user, host].filter(Boolean).join("@"), pid && `pid ${pid}`].filter(Boolean);
}

export const trainerName = (trainer) => trainerParts(trainer).join(" · ");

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

// The daemon's clock at its last answer. The browser's may be hours out.
let now = 0;

export const setClock = (time) => (now = time);
export const lastHeard = () => now;
export const ago = (time) => `${duration(now - time)} ago`;
