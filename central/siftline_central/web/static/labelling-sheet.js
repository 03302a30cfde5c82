// The page's samples, as cards or as the rows of a table.
import {h} from "./dom.js";
import {count, percent} from "./format.js";
import {cell, colour, thumbnail} from "./labelling-samples.js";

const SOURCES = {operator: "a person here", site: "its site", teacher: "the teacher model", initial: "the first data"};
const NOTES = {
  audit: ["Audit samples", "A blind draw of the sites' traffic, by which the gate judges releases. They have no guess. Label each, even a hard one."],
  queue: ["Most valuable first", "Correct the wrong guesses, then accept the rest."],
  unguessed: ["Most valuable first", "The model has no guesses for these yet. Give each its class."],
  doubted: ["Probably wrong", "The model gives these another class. Correct the wrong labels, then keep the rest."],
};
const EMPTY = {
  queue: "Nothing waits for a label. Samples appear here as sites send them without one.",
  labelled: "No labelled sample matches.",
  doubted: "The model doubts no label. It looks again after each release.",
  skipped: "Nothing has been skipped.",
};

export function describe(sample) {
  return [
    `Sample ${sample.position} from ${sample.site}`,
    sample.label !== null && `labelled “${sample.label}” by ${SOURCES[sample.labelled_by]}`,
    sample.guess !== null && `the model gives “${sample.guess}” ${percent(sample.confidence, 0)}`,
    sample.audit_chance && `drawn as 1 in ${count(1 / sample.audit_chance)}`,
    sample.fidelity !== "lossless" && `sent as ${sample.fidelity}`,
  ].filter(Boolean).join("; ");
}

function tag(sample, {classes, view}) {
  const chip = (kind, name, note) => h(`div.tag.${kind}`, {style: {color: colour(classes.indexOf(name))}}, h("span.name", name), note && h("span.aside", note));
  if (sample.mark === "deleted" || sample.mark === "skipped") return h("div.tag.none", sample.mark);
  if (sample.label === null) {
    return sample.guess === null ? h("div.tag.none", "?") : chip("guessed", sample.guess, percent(sample.confidence, 0));
  }
  const disputed = view === "doubted" && !sample.mark && sample.guess !== null;
  return [
    chip("given", sample.label, sample.labelled_by === "teacher" ? "model" : sample.edited && "✓"),
    disputed && chip("guessed", sample.guess, percent(sample.confidence, 0)),
  ];
}

function group(samples, state, pick) {
  const attributes = (sample) => ({
    "data-key": sample.position,
    "data-mark": sample.mark,
    "aria-selected": String(state.selected.has(sample.position)),
    "aria-current": sample.position === state.cursor && "true",
    title: describe(sample),
    onclick: (event) => pick(sample.position, event),
  });
  const {kind, shape} = state.overview;
  if (kind !== "table") {
    const card = (sample) => h("div.sample", {role: "option", ...attributes(sample)}, thumbnail(sample, state.scales), tag(sample, state));
    return h(`div.cards.${kind}`, {role: "listbox", "aria-multiselectable": "true", "aria-label": "Samples"}, samples.map(card));
  }
  const isText = (place) => samples.some((sample) => typeof sample.cells[place] === "string");
  const more = shape[0] - state.columns.length;
  return h("div.panel.scrolls.rows", h("table", {role: "grid", "aria-multiselectable": "true"},
    h("thead", h("tr", h("th", "Label"), h("th.optional", "Site"),
      state.columns.map((name, place) => h(isText(place) ? "th.text" : "th.number", {title: name}, name)),
      more > 0 && h("th", `${count(more)} more: look closer`))),
    h("tbody", samples.map((sample) => h("tr.sample", attributes(sample),
      h("th", tag(sample, state)), h("td.text.note.optional", sample.site), sample.cells.map(cell), more > 0 && h("td"))))));
}

/** `pick(position, event)` hears of a click on a sample. */
export function sheet(state, pick) {
  const {samples, view} = state;
  if (!samples.length) return h("p.panel.empty", EMPTY[view]);
  const others = samples.some((sample) => sample.guess !== null) ? "queue" : "unguessed";
  const parts = Map.groupBy(samples, (sample) => (view !== "queue" ? view : sample.audit ? "audit" : others));
  return [...parts].map(([part, members]) => h("section.part", {"data-key": part, "data-part": part},
    NOTES[part] && h("h2", NOTES[part][0], " ", h("span.note", NOTES[part][1])),
    group(members, state, pick)));
}
