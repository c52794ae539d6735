// Signs in, polls the daemon about once a second, and hands what it hears to the parts of the page.

import { allowActions, askToKill, askToKillAll, askToRestart, askToSpawn } from "./actions.js";
import { json, session } from "./api.js";
import { showWall } from "./cameras.js";
import { isBeside, listenToDetail, showDetail } from "./detail.js";
import { byId } from "./dom.js";
import { fetchEvents, listenToEvents, showEvents } from "./events.js";
import { forgetFolds, groupsOf, reveal, showMore, toggle } from "./fleet.js";
import { duration, hasEnded, setClock } from "./format.js";
import { needsBackfill, record } from "./history.js";
import { handsOff, keepFocus } from "./input.js";
import { showSummary } from "./summary.js";
import { listenToTable, showTable, tableTabStop } from "./table.js";

let instances = [];
// Undefined until there has been a first choice. After that, only the operator chooses.
let selectedId;
let online = false;
let latestPoll = 0;
let timer;

const selected = () => instances.find(({ id }) => id === selectedId);

async function poll() {
  clearTimeout(timer);
  const [number, started] = [++latestPoll, performance.now()];
  if (!session.token) return showSignIn();
  if (!document.hidden) {
    const heard = await fetchAll().catch((error) => ({ error }));
    await handsOff();
    if (number !== latestPoll) return;
    if (heard.error?.status === 401) return signOut("The daemon does not take that token.");
    showLink(!heard.error);
    if (online) show(heard);
    showInstances();
  }
  // A daemon with much to tell gets longer rests.
  timer = setTimeout(poll, Math.min(Math.max(1000, 3 * (performance.now() - started)), 3000));
}

async function fetchAll() {
  const status = await json("status");
  const live = Object.values(status.instances).reduce((sum, number) => sum + number, 0);
  const [list, { events }, faults, chosen] = await Promise.all([
    json(`instances?all=${byId("show-ended").checked}&history=${needsBackfill(live)}`),
    fetchEvents(),
    json("events?faults=true&limit=1"),
    selectedId && json(`instances/${selectedId}`).catch(() => null),
  ]);
  return { status, listed: list.instances, events, lastFault: faults.events[0], chosen };
}

function show({ status, listed, events, lastFault, chosen }) {
  const { daemon, hostname } = status;
  setClock(daemon.time);
  record(listed);
  // The selected one keeps its row after it has ended, so that its exits can be read.
  instances = listed.map((instance) => (instance.id === chosen?.id ? chosen : instance));
  if (chosen && !instances.includes(chosen)) instances.push(chosen);
  instances.sort((a, b) => a.created - b.created);
  if (selectedId === undefined && isBeside()) selectedId = instances[0]?.id;
  showSignedIn(true);
  document.title = `simd · ${hostname}`;
  byId("host").textContent =
    `${hostname} · ${status.cpus} CPUs · v${daemon.version} · up ${duration(daemon.uptime_seconds)}` +
    (status.restricted ? " · restricted" : "");
  showSummary(status, listed, lastFault);
  showEvents(events);
}

function showInstances() {
  const [groups, withCameras] = [groupsOf(instances, byId("filter").value), byId("show-cameras").checked];
  const shown = groups.flatMap((group) => group.shown);
  // Restart and Kill never aim at an instance that has no row.
  if (selectedId && !shown.some(({ id }) => id === selectedId)) selectedId = null;
  showTable(groups, selectedId, online);
  showWall(withCameras ? shown.filter((instance) => !hasEnded(instance)) : [], selectedId, select);
  showDetail(selected(), withCameras, online);
  const advice = instances.length ? "None matches." : "Spawn one here, or from Python with simd_client.make.";
  byId("no-rows").textContent = groups.length ? "" : advice;
  const cancel = document.querySelector("dialog[open] .cancel");
  keepFocus(cancel, tableTabStop(), byId("detail-close"), byId("spawn"), byId("sign-out"));
}

function select(instance) {
  selectedId = instance?.id ?? null;
  showInstances();
  if (instance) poll();
}

function showLink(isUp) {
  const text = isUp ? "live" : "The daemon does not answer";
  online = isUp;
  Object.assign(byId("link"), { className: `state ${isUp ? "live" : "offline"}`, hidden: false });
  if (byId("link").textContent !== text) byId("link").textContent = text;
  document.body.classList.toggle("offline", !isUp);
  allowActions(isUp);
}

function showSignedIn(signedIn) {
  for (const id of ["board", "spawn", "sign-out", "link", "host"]) byId(id).hidden = !signedIn;
  byId("sign-in").hidden = signedIn;
}

function showSignIn() {
  [instances, selectedId] = [[], undefined];
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  showInstances();
  showEvents([]);
  showSignedIn(false);
  byId("token").focus();
}

function signOut(why) {
  session.close();
  byId("sign-in-error").textContent = why;
  poll();
}

const thenRedraw = (change) => (subject) => {
  change(subject);
  showInstances();
};

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  byId("token").value = "";
  if (!/^[ -~]+$/.test(token)) return signOut("A token has only plain ASCII characters; copy it again.");
  session.open(token);
  poll();
};
byId("sign-out").onclick = () => signOut("");
byId("spawn").onclick = () =>
  askToSpawn((spawned) => {
    instances = [...instances.filter(({ id }) => id !== spawned.id), spawned];
    byId("filter").value = "";
    reveal(spawned);
    select(spawned);
  });
byId("restart").onclick = () => askToRestart(selected(), poll);
byId("kill").onclick = () => askToKill(selected(), poll);
byId("filter").oninput = thenRedraw(forgetFolds);
byId("show-cameras").onchange = showInstances;
byId("show-ended").onchange = document.onvisibilitychange = poll;
listenToTable({
  select,
  toggle: thenRedraw(toggle),
  showMore: thenRedraw(showMore),
  killAll: (group) => askToKillAll(group, poll),
});
listenToDetail(() => select(null));
listenToEvents(poll);
poll();
