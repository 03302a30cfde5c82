// Pieces that several pages have.
import {command} from "./api.js";
import {h, toast} from "./dom.js";
import {count, percent, sentence} from "./format.js";

const TONES = {
  good: ["ok", "serving", "issue", "done"],
  info: ["updating", "canary", "retrain", "tune", "recall", "pin", "pinned", "searching", "deploying", "training"],
  warn: ["drifting", "drift", "silent", "waiting", "wait", "rollback", "withdrawn"],
  bad: ["problem", "rejected", "reject", "fail", "failed"],
};

export const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "";
export const badge = (word) => h(`span.badge.${toneOf(word)}`, word);
export const tile = (name, value, note) => h("div.panel", h("dt", name), h("dd.value", value), h("dd.note", note));
export const facts = (pairs) => h("dl.facts", pairs.filter(Boolean).map(([name, value]) => [h("dt", name), h("dd", value)]));

export function meter(share, tone = "") {
  return h(`span.meter.${tone}`, h("span", {style: {width: percent(Math.min(1, share ?? 0))}}));
}

export const interval = (estimate) => `${(100 * estimate.low).toFixed(1)}–${percent(estimate.high)}`;

export function uncertain(estimate) {
  if (!estimate) return "–";
  return h("span.uncertain", {title: `95% interval, on ${count(estimate.labels)} labels`},
    percent(estimate.value), " ", h("span.note", interval(estimate)));
}

/** `columns` are [heading, classes]. A row is its key, its cells, and any attributes. */
export function table(columns, rows) {
  return h("table",
    h("thead", h("tr", columns.map(([name, kind = "", more = {}]) => h(`th.${kind}`, {scope: "col", ...more}, name)))),
    h("tbody", rows.map(([key, cells, more = {}]) =>
      h("tr", {"data-key": key, ...more}, cells.map((cell, k) => h(`td.${columns[k][1] ?? ""}`, null, cell))))));
}

/** Whether the operator agrees. */
export function confirmed(question, consequence, action) {
  const dialog = h("dialog", h("form.stack", {method: "dialog"}, h("h2", question), h("p", consequence),
    h("div.row", h("button.primary", {value: "yes"}, action), h("button", {autofocus: true}, "Cancel"))));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => {
    dialog.remove();
    resolve(dialog.returnValue === "yes");
  }));
}

/** Gives a page's commands, and tells how each ended. `busy` holds the names of those that are open. */
export function commander(refresh) {
  const busy = new Set();
  async function give(name, [method, path, body], done) {
    if (busy.has(name)) return;
    busy.add(name);
    try {
      toast(done(await command(method, path, body, refresh)));
    } catch (error) {
      if (error.message !== "cancelled") toast(sentence(error.message), "bad");
    }
    busy.delete(name);
    refresh();
  }
  return {busy, give};
}
