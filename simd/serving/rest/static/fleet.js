// Which rows the table has: instances by trainer, through the filter, with large groups folded.

import { exitLabel, trainerName } from "./format.js";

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

export function reveal(instance) {
  unfolded.set(instance.trainer.id, Infinity);
}

// A new search starts afresh, so that what it finds is not left folded away.
export const forgetFolds = () => unfolded.clear();

export function groupsOf(instances, filter) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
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
    if (!unfolded.has(group.id)) unfolded.set(group.id, matches <= FEW || found.length === 1 ? ROWS_AT_FIRST : 0);
    return { ...group, shown: group.matching.slice(0, unfolded.get(group.id)) };
  });
}

function searchable({ env, id, state, pid, trainer, last_fault }) {
  const fault = last_fault ? `fault ${last_fault.reason} ${exitLabel(last_fault)}` : "";
  return `${env} ${id} ${state} ${pid ?? ""} ${trainer.id} ${trainerName(trainer)} ${fault}`.toLowerCase();
}

// Each instance gives its share of its process, so nothing is counted twice.
export function total(instances, field) {
  const known = instances.map((instance) => instance[field]).filter((value) => value !== null);
  return known.length ? known.reduce((sum, value) => sum + value) : null;
}
