// Which rows the table has: instances by trainer, through the filter, with large groups folded.

import { exitLabel, hasEnded, shareLabel, trainerName } from "./format.js";

const ROWS_AT_FIRST = 25;
const FEW = 60;

// How many of its instances each trainer shows. Settled when it first appears, so that no row moves by itself.
const unfolded = new Map();

export function toggle(group) {
  unfolded.set(group.id, group.shown.length ? 0 : ROWS_AT_FIRST);
}

export function showMore(group) {
  unfolded.set(group.id, group.shown.length + 4 * ROWS_AT_FIRST);
}

export function reveal({ trainer }) {
  unfolded.set(trainer.id, unfolded.get(trainer.id) || ROWS_AT_FIRST);
}

// A new search starts afresh, so that what it finds is not left folded away.
export const forgetFolds = () => unfolded.clear();

export function groupsOf(instances, words, selectedId) {
  const groups = new Map();
  let matches = 0;
  for (const instance of instances) {
    const { trainer } = instance;
    if (!groups.has(trainer.id)) groups.set(trainer.id, { id: trainer.id, trainer, all: [], matching: [] });
    groups.get(trainer.id).all.push(instance);
    if (words.every((word) => searchable(instance).includes(word))) {
      groups.get(trainer.id).matching.push(instance);
      matches += 1;
    }
  }
  for (const id of unfolded.keys()) if (!groups.has(id)) unfolded.delete(id);
  const found = [...groups.values()].filter((group) => group.matching.length);
  return found.map((group) => {
    const fits = matches <= FEW || found.length === 1 || group.matching.length <= FEW / found.length;
    if (!unfolded.has(group.id)) unfolded.set(group.id, fits ? ROWS_AT_FIRST : 0);
    return { ...group, shown: shortlist(group.matching, unfolded.get(group.id), selectedId) };
  });
}

// The selected one, then the live ones, then the latest to have had a fault, then the latest others. None moves.
function shortlist(instances, most, selectedId) {
  const [live, ended] = [instances.filter((one) => !hasEnded(one)), instances.filter(hasEnded).reverse()];
  const selected = instances.filter(({ id }) => id === selectedId);
  const ranked = new Set([...selected, ...live, ...ended.filter((one) => one.last_fault), ...ended]);
  const kept = new Set([...ranked].slice(0, most));
  return instances.filter((one) => kept.has(one));
}

// Every word of its row, and its trainer's. Not the figures, which would have rows come and go.
function searchable(instance) {
  const { env, id, state, pid, trainer, last_exit, last_fault } = instance;
  const exits = [last_exit, last_fault].flatMap((exit) => (exit ? [exit.reason, exitLabel(exit)] : []));
  const labels = [hasEnded(instance) && "ended", last_exit && "last exit", last_fault && "with a fault"];
  const parts = [instance.evaluation?.task, env, id, state, pid && `pid ${pid}`, shareLabel(instance), trainer.id, trainerName(trainer)];
  return [...parts, ...exits, ...labels].filter(Boolean).join(" ").toLowerCase();
}

// One of each trainer's live instances in turn, folded or not, so that a large trainer leaves room for a small one.
export function inTurns(groups) {
  const places = groups.flatMap(({ matching }) => [...matching.filter((one) => !hasEnded(one)).entries()]);
  return places.sort(([a], [b]) => a - b).map(([, instance]) => instance);
}

// Each instance gives its share of its process, so nothing is counted twice.
export function total(instances, field) {
  const known = instances.map((instance) => instance[field]).filter((value) => value !== null);
  return known.length ? known.reduce((sum, value) => sum + value) : null;
}
