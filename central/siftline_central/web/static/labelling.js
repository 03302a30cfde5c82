// Every edit is saved at once, in the order given. Samples stay in place until the next page is asked for.
import {command, get, live} from "./api.js";
import {$, h, render, toast} from "./dom.js";
import {count, moment, plural} from "./format.js";
import {closeUp, colour, ranges} from "./labelling-samples.js";
import {describe, sheet} from "./labelling-sheet.js";

const VIEWS = {queue: "Queue", labelled: "Labelled", doubted: "Probably wrong", skipped: "Skipped"};
const DIGITS = [..."1234567890"];
const SETTLE_MS = 400; // a second press within this of new samples was meant for the old ones
const MOST_CHIPS = 30;
const state = {view: "queue", overview: null, classes: [], samples: [], columns: [], scales: [], selected: new Set(), cursor: null, pages: [], next: null};
const labeller = (sessionStorage.labeller ??= Math.random().toString(36).slice(2));
const undoable = JSON.parse(sessionStorage.edits ?? "[]");
let work = Promise.resolve();
let waiting = 0; // tasks in turn
let setbacks = 0; // edits that failed, or met someone else's
let settling = 0;
let turning = false; // to the next page
let touched = false; // this page

function setback(message) {
  setbacks++;
  toast(message, "bad");
}

function inTurn(task) {
  waiting++;
  work = work.then(task).catch((error) => setback(`Not done: ${error.message}.`)).finally(() => {
    waiting--;
    sessionStorage.edits = JSON.stringify(undoable.slice(-200));
    show();
  });
  show();
  return work;
}

// What is shown

const placeOf = (position) => state.samples.findIndex((sample) => sample.position === position);
const chosen = () => state.samples.filter(({position}) => (state.selected.size ? state.selected.has(position) : position === state.cursor));
/** What Enter gives a sample: its guess, or among doubted labels the one that it has. */
const proposal = ({mark, label, guess}) => (mark ? null : state.view === "doubted" ? label : label === null ? guess : null);
const proposed = () => (state.selected.size ? chosen() : state.samples).filter((sample) => proposal(sample) !== null);

/** By class. One that is named as a digit has that key. */
function classKeys() {
  const free = DIGITS.filter((digit) => !state.classes.includes(digit));
  return state.classes.map((name) => (DIGITS.includes(name) ? name : free.shift()));
}

const known = (name) => state.classes.find((each) => each === name) ?? state.classes.find((each) => name.length > 1 && each.toLowerCase() === name.toLowerCase());

function show() {
  const {overview, view} = state;
  if (!overview) return;
  const [teacher, keys] = [overview.teacher, classKeys()];
  render($("views"), Object.entries(VIEWS).map(([name, title]) => h("button", {"aria-pressed": String(name === view), onclick: () => turnTo(name)}, title)));
  render($("standing"),
    h("span.note", `${count(overview.unlabelled)} unlabelled, ${count(Object.values(overview.labelled_by).reduce((a, b) => a + b))} labelled. `,
      overview.training ? `Release ${overview.training} is in training.` : `${plural(overview.new_labels, "label is", "labels are")} new since the last retrain.`),
    h(overview.gate_lacks || overview.audit_passed_over ? "span.warn" : "span.good", `${overview.gate}.`),
    teacher && [h("span.note", `${teacher.summary}.`), teacher.problems.map((problem) => h("span.bad", `Teacher: ${problem}.`))]);
  render($("classes"), state.classes.slice(0, MOST_CHIPS).map((name, place) => chip(name, place, keys[place])), state.classes.length > MOST_CHIPS && h("span.note", `and ${count(state.classes.length - MOST_CHIPS)} more`));
  render($("sheet"), sheet(state, pick));
  const open = proposed().length;
  const offer = view === "doubted" ? `Keep ${plural(open, "label")}` : `Accept ${plural(open, "guess", "guesses")}`;
  $("accept").textContent = open ? offer : "Next samples";
  $("accept").hidden = view !== "queue" && view !== "doubted";
  $("accept").disabled = turning || settling > 0 || !state.samples.length;
  for (const id of ["skip", "delete", "look"]) $(id).disabled = !chosen().length;
  $("hint").hidden = !state.samples.length || $("said").textContent !== "";
  $("skip").hidden = view !== "queue";
  $("undo").disabled = !undoable.length && !waiting;
  $("filters").parentNode.hidden = view !== "labelled";
  $("grouped").parentNode.hidden = view !== "queue";
  $("newer").hidden = !state.pages.length;
  $("older").hidden = !state.next;
  document.body.toggleAttribute("data-saving", waiting > 0);
}

function chip(name, place, key) {
  const {samples = 0, learnt = true} = state.overview.classes.find((each) => each.name === name) ?? {};
  const remove = () => inTurn(async () => {
    await command("DELETE", `/labelling/classes?${new URLSearchParams({name})}`);
    await readOverview();
  });
  return h("span.class", {"data-key": name},
    h("button.small", {style: {color: colour(place)}, title: `${name}: ${plural(samples, "sample")}`, onclick: (event) => event.detail > 1 || give(name)},
      key && key !== name && h("kbd.optional", key), h("span.name", name)),
    !learnt && !samples && h("button.link", {"aria-label": `Remove the class ${name}`, onclick: remove}, "✕"));
}

async function readOverview() {
  state.overview = await get("/labelling");
  // A class keeps its key while the page is open, whatever order a new release has.
  const names = state.overview.classes.map(({name}) => name);
  state.classes = [...new Set([...state.classes.filter((name) => names.includes(name)), ...names])];
  const options = (all, values) => [h("option", {value: ""}, all), values.map((value) => h("option", {value, "data-key": value}, value))];
  render($("names"), state.classes.map((value) => h("option", {value})));
  render($("of-class"), options("Every class", state.classes));
  render($("of-site"), options("Every site", state.overview.sites));
}

async function load({quietly = false} = {}) {
  const filters = state.view === "labelled" ? {label: $("of-class").value, site: $("of-site").value, by: $("of-source").value} : {};
  const asked = {...filters, thumbnails: true, count: $("count").value, before: state.pages.at(-1), labeller: state.view === "queue" && labeller};
  const {samples, columns, next} = await get(`/labelling/${state.view}?${new URLSearchParams(Object.entries(asked).filter(([, value]) => value))}`);
  if (quietly && (touched || waiting)) return;
  if (state.view === "queue" && $("grouped").checked) {
    const order = (sample) => (sample.audit ? -2 : state.classes.indexOf(sample.guess));
    samples.sort((a, b) => order(a) - order(b));
  }
  const seen = (each) => JSON.stringify(each.map(({position, guess}) => [position, guess]));
  if (seen(samples) !== seen(state.samples)) {
    settling++;
    setTimeout(() => show(settling--), SETTLE_MS);
    if (!quietly) scrollTo(0, 0);
  }
  Object.assign(state, {samples, columns, next, scales: ranges(samples), selected: new Set(), cursor: samples[0]?.position ?? null});
  touched = false;
}

function turnTo(view, pages = []) {
  inTurn(async () => {
    Object.assign(state, {view, pages});
    await load();
  });
}

// Edits

async function edit(samples, changeOf, verb) {
  if (!samples.length) return;
  const changes = samples.map((sample) => ({position: sample.position, was: sample.label, ...changeOf(sample)}));
  const ticket = await command("POST", "/labelling/edits", {changes});
  const {changed, conflicts} = await get(`/labelling/edits/${ticket.command}`);
  if (changed.length) undoable.push(ticket.command);
  for (const [place, sample] of samples.entries()) {
    const {label = null, action} = changes[place];
    const mark = {skip: "skipped", delete: "deleted"}[action] ?? (sample.label === null ? null : "checked");
    if (!conflicts.includes(sample.position)) Object.assign(sample, {label, labelled_by: label && "operator", mark, edited: true});
  }
  $("said").textContent = `${verb} ${plural(samples.length - conflicts.length, "sample")}.`;
  await reread(conflicts);
  if (conflicts.length) setback(`Someone else had just changed ${plural(conflicts.length, "sample")}. That stands, and is shown now; change it again if you disagree.`);
}

const read = async (positions) => (await get(`/labelling/samples?thumbnails=true&${positions.map((each) => `position=${each}`).join("&")}`)).samples;

async function reread(positions) {
  const found = positions.length ? await read(positions) : [];
  for (const sample of state.samples.filter(({position}) => positions.includes(position))) {
    Object.assign(sample, found.find(({position}) => position === sample.position) ?? {label: null, mark: "deleted"}, {edited: false});
  }
}

/** To the chosen samples. The cursor goes on at once, so that nobody has to wait between keys. */
function change(wanted, verb) {
  const samples = chosen();
  if (!samples.length || turning) return;
  state.selected.clear();
  moveTo(placeOf(samples.at(-1).position) + 1);
  inTurn(() => edit(samples, () => wanted, verb));
}

const give = (label) => change({label}, "Labelled");

function accept() {
  if ($("accept").disabled || $("accept").hidden) return;
  const samples = proposed();
  const whole = !(state.selected.size && samples.length);
  turning = true;
  state.selected.clear();
  const before = setbacks;
  inTurn(async () => {
    // Corrections that were still being saved come first. If one failed, its guess must not pass.
    if (setbacks === before) await edit(samples.filter((sample) => proposal(sample) !== null), (sample) => ({label: proposal(sample)}), "Accepted");
    if (setbacks === before && whole) await load();
  }).finally(() => show((turning = false)));
}

function undo() {
  inTurn(async () => {
    const number = undoable.at(-1);
    if (!number) return;
    await command("POST", `/labelling/edits/${number}/undo`).catch((error) => {
      if (error.ticket) undoable.pop();
      throw error;
    });
    undoable.pop();
    const {changed, conflicts} = await get(`/labelling/edits/${number}`);
    const stays = conflicts.length ? `; ${count(conflicts.length)} had changed since` : "";
    $("said").textContent = `Undid the edit of ${plural(changed.length, "sample")}${stays}.`;
    if (changed.every((position) => placeOf(position) >= 0)) await reread(changed);
    else if (state.view !== "queue") await load();
    else {
      const samples = await read(changed);
      Object.assign(state, {samples, scales: ranges(samples), selected: new Set()});
    }
    if (changed.length) moveTo(placeOf(changed[0]));
  });
}

// Moving and choosing

function moveTo(place, {selecting = false} = {}) {
  const sample = state.samples[Math.max(0, Math.min(place, state.samples.length - 1))];
  if (!sample) return;
  if (selecting) {
    const ends = [placeOf(state.cursor), placeOf(sample.position)].sort((a, b) => a - b);
    for (const each of state.samples.slice(ends[0], ends[1] + 1)) state.selected.add(each.position);
  }
  [state.cursor, touched] = [sample.position, true];
  show();
  $("sheet").querySelector("[aria-current]").scrollIntoView({block: "nearest", inline: "start"});
  if ($("closer").open) look();
}

/** The place of the sample that is drawn above or below the cursor. */
function across(direction) {
  const boxes = [...$("sheet").querySelectorAll(".sample")].map((each) => each.getBoundingClientRect());
  const here = boxes[placeOf(state.cursor)];
  const distances = boxes.map(({top, left}) => ((top - here.top) * direction > 1 ? 1e4 * Math.abs(top - here.top) + Math.abs(left - here.left) : Infinity));
  const least = Math.min(...distances);
  return least < Infinity ? distances.indexOf(least) : placeOf(state.cursor);
}

function toggle(position) {
  if (position && !state.selected.delete(position)) state.selected.add(position);
  touched = true;
}

function pick(position, event) {
  if (event.detail === 2) {
    state.selected.clear();
    return look();
  }
  if (!event.shiftKey) toggle(position);
  moveTo(placeOf(position), {selecting: event.shiftKey});
}

async function look() {
  if (!state.cursor) return;
  const found = await get(`/labelling/samples/${state.cursor}`).catch((error) => toast(error.message, "bad"));
  const sample = found?.samples[0];
  if (sample?.position !== state.cursor) return;
  render($("closer"), h("form.stack", {method: "dialog"},
    h("div.heading", h("p.note", `${describe(sample)}; id ${sample.id}; came ${moment(sample.received_at)}`), h("button.small", "Close")),
    closeUp(found, state.overview.kind)));
  if (!$("closer").open) $("closer").showModal();
}

const skip = () => state.view === "queue" && change({action: "skip"}, "Skipped");
const remove = () => change({action: "delete"}, "Deleted");
const KEYS = {
  enter: accept,
  s: skip,
  delete: remove,
  backspace: remove,
  u: undo,
  v: () => ($("closer").open ? $("closer").close() : look()),
  l: () => $("name").focus(),
  "?": () => $("keys").showModal(),
  " ": () => toggle(state.cursor),
  a: () => state.samples.forEach(({position}) => state.selected.has(position) || toggle(position)),
  escape: () => state.selected.clear(),
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const typing = event.target.closest("input:not([type=checkbox]), select");
  if (typing && key === "escape") event.target.blur();
  // Someone who has tabbed to a control means that one.
  const pressing = ["enter", " "].includes(key) && event.target.closest("a, button, input");
  if (typing || pressing || event.altKey || $("keys").open || (key === "escape" && $("closer").open)) return;
  const steps = {arrowleft: -1, arrowright: 1, arrowup: -1, arrowdown: 1};
  const name = state.classes[classKeys().indexOf(key)];
  let act = name === undefined ? KEYS[key] : () => give(name);
  if (event.ctrlKey || event.metaKey) act = key === "z" && !event.shiftKey && undo;
  else if (steps[key] && state.cursor) {
    const place = /up|down/.test(key) ? across(steps[key]) : placeOf(state.cursor) + steps[key];
    act = () => moveTo(place, {selecting: event.shiftKey});
  }
  if (!act) return;
  event.preventDefault();
  if (!event.repeat || steps[key]) act(); // a key that is held must not label a whole page
  show();
});

// After a click, keys belong to the samples again.
addEventListener("click", (event) => event.detail && event.target.closest("main button:not(dialog *), main [type=checkbox]")?.blur());
for (const [id, act] of Object.entries({accept, skip, delete: remove, undo, look, help: KEYS["?"]})) {
  $(id).onclick = (event) => event.detail > 1 || act();
}
$("older").onclick = () => turnTo(state.view, [...state.pages, state.next]);
$("newer").onclick = () => turnTo(state.view, state.pages.slice(0, -1));
for (const id of ["of-class", "of-site", "of-source", "count", "grouped"]) {
  $(id).onchange = () => turnTo(state.view, []) || $(id).blur();
}

$("name").oninput = () => {
  const name = $("name").value.trim();
  $("name-go").disabled = !name;
  $("name-go").textContent = name && known(name) ? "Give" : "Add class";
};
$("naming").onsubmit = (event) => {
  event.preventDefault();
  const name = $("name").value.trim();
  if (known(name)) give(known(name));
  else if (name) {
    inTurn(async () => {
      await command("POST", "/labelling/classes", {name});
      await readOverview();
      $("said").textContent = `Added “${name}”. A release learns it once three samples have it.`;
    });
  }
  $("name").value = "";
  $("name").oninput();
  $("name").blur();
};
addEventListener("beforeunload", (event) => waiting && event.preventDefault());

live(async () => {
  await readOverview();
  // Samples that someone may be reading are not swapped, except to bring the guesses that they lack.
  const unguessed = state.view === "queue" && state.overview.guessing && state.samples.every(({guess}) => guess === null);
  if ((unguessed || !state.samples.length) && !touched && !waiting) await load({quietly: true});
  show();
});
