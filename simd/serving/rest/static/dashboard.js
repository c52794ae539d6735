// Signs in, polls the daemon about once a second, and hands what it hears to the parts of the page.

import { allowActions, askToKill, askToKillAll, askToRestart, askToSpawn } from "./actions.js";
import { json, session } from "./api.js";
import { closeDialogsOnBack } from "./back.js";
import { showWall } from "./cameras.js";
import { isBeside, listenToDetail, showDetail } from "./detail.js";
import { byId } from "./dom.js";
import { fetchEvents, listenToEvents, showEvents } from "./events.js";
import { forgetFolds, groupsOf, inTurns, reveal, showMore, toggle } from "./fleet.js";
import { count, duration, setClock } from "./format.js";
import { needsBackfill, record } from "./history.js";
import { handsOff, keepFocus } from "./input.js";
import { showSummary } from "./summary.js";
import { listenToTable, showTable, tableTabStop } from "./table.js";

const OFFLINE = "The daemon does not answer";
const TYPING_MS = 200;

let instances = [];
// Undefined until there has been a first choice. After that, only the operator chooses.
let selectedId;
let online = false;
let latestPoll = 0;
let timer;

const selected = () => instances.find(({ id }) => id === selectedId);
const filterWords = () => byId("filter").value.toLowerCase().split(/[\s·,:]+/).filter(Boolean);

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
  pollIn(Math.min(Math.max(1000, 3 * (performance.now() - started)), 3000));
}

// An answer that is still on its way is dropped.
function pollIn(milliseconds) {
  latestPoll += 1;
  clearTimeout(timer);
  timer = setTimeout(poll, milliseconds);
}

async function fetchAll() {
  const status = await json("status");
  const live = Object.values(status.instances).reduce((sum, number) => sum + number, 0);
  const latestFault = async (query) => (await json(`events?faults=true&limit=1&${query}`)).events[0];
  const [list, { events }, lastFault, lastOfAny, chosen] = await Promise.all([
    json(`instances?all=${byId("show-ended").checked}&history=${needsBackfill(live)}`),
    fetchEvents(filterWords()),
    latestFault("failed_spawns=false"),
    latestFault("failed_spawns=true"),
    selectedId && json(`instances/${selectedId}`).catch(() => null),
  ]);
  const failedSpawn = lastOfAny?.failed_spawn && lastOfAny;
  return { status, listed: list.instances, events, lastFault, failedSpawn, chosen };
}

function show({ status, listed, events, lastFault, failedSpawn, chosen }) {
  const { daemon, hostname, forgotten_instances: forgotten } = status;
  setClock(daemon.time);
  record(listed);
  // The selected one keeps its row after it has ended, so that its exits can be read. No count includes it.
  instances = listed.map((instance) => (instance.id === chosen?.id ? chosen : instance));
  if (chosen && !instances.includes(chosen)) instances.push({ ...chosen, isUnlisted: true });
  instances.sort((a, b) => a.created - b.created);
  if (selectedId === undefined && isBeside()) selectedId = instances[0]?.id;
  showSignedIn(true);
  document.title = `simd · ${hostname}`;
  byId("host").textContent =
    `${hostname} · ${status.cpus} CPUs · v${daemon.version} · up ${duration(daemon.uptime_seconds)}` +
    (status.restricted ? " · restricted" : "");
  const notice = `No longer listed: ${count(forgotten)} that ended earlier. The filter finds their events.`;
  byId("forgotten").textContent = forgotten && byId("show-ended").checked ? notice : "";
  showSummary(status, listed, lastFault, failedSpawn);
  showEvents(events, filterWords().length > 0);
}

function showInstances() {
  const [groups, withCameras] = [groupsOf(instances, filterWords(), selectedId), byId("show-cameras").checked];
  const shown = groups.flatMap((group) => group.shown);
  // Restart and Kill never aim at an instance that has no row.
  if (selectedId && !shown.some(({ id }) => id === selectedId)) selectedId = null;
  showTable(groups, selectedId, online);
  showWall(withCameras ? inTurns(groups) : [], selectedId, select);
  showDetail(selected(), withCameras, online);
  const unmatched = byId("show-ended").checked ? "None matches." : "None matches. “Ended” searches those too.";
  const advice = filterWords().length ? unmatched : "Spawn one here, or from Python with simd_client.make.";
  byId("no-rows").textContent = groups.length ? "" : advice;
  const cancel = document.querySelector("dialog[open] .cancel");
  keepFocus(cancel, tableTabStop(), byId("detail-close"), byId("spawn"), byId("sign-out"));
}

function select(instance) {
  selectedId = instance?.id ?? null;
  if (instance) reveal(instance);
  showInstances();
  if (instance) poll();
}

function showLink(isUp) {
  const text = isUp ? "live" : OFFLINE;
  online = isUp;
  Object.assign(byId("link"), { className: `state ${isUp ? "live" : "offline"}`, hidden: false });
  if (byId("link").textContent !== text) byId("link").textContent = text;
  byId("sign-in-error").textContent = isUp ? "" : `${OFFLINE}. This token will be tried as soon as it does.`;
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
  showEvents([], false);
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
  byId("token").value = byId("sign-in-error").textContent = "";
  if (!/^[ -~]+$/.test(token)) return signOut("A token has only plain ASCII characters; copy it again.");
  session.open(token);
  poll();
};
byId("sign-out").onclick = () => signOut("");
byId("spawn").onclick = () =>
  askToSpawn((spawned) => {
    instances = [...instances.filter(({ id }) => id !== spawned.id), spawned];
    byId("filter").value = "";
    select(spawned);
  });
byId("restart").onclick = () => askToRestart(selected(), poll);
byId("kill").onclick = () => askToKill(selected(), poll);
byId("filter").oninput = () => {
  forgetFolds();
  showInstances();
  pollIn(TYPING_MS); // For the events.
};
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
closeDialogsOnBack(() => !isBeside());
poll();
