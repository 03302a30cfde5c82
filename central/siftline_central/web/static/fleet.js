import {command, get, live} from "./api.js";
import {drawPredictions} from "./charts.js";
import {$, h, render} from "./dom.js";
import {ago, count, moment, percent, plural, sentence, size} from "./format.js";
import {badge, facts, interval, meter, table, tile, toneOf, uncertain} from "./parts.js";

const STATES = ["problem", "drifting", "silent", "updating", "ok", "invited", "revoked"];
const alphabetic = new Intl.Collator("en", {numeric: true}).compare;
const view = {state: null, by: "Site", descending: false, opened: null};
const PACE_MS = 60_000, MOST_NEWS = 4;
let fleet, sent = []; // by the open site, at each refresh of the last minute

// A heading, its classes, the cell, and what it sorts by.
const columns = () => [
  ["Site", "name", (site) => h("button.link", site.name), () => 0],
  ["State", "", (site) => [badge(site.state), site.private && [" ", badge("private")]], (site) => STATES.indexOf(site.state)],
  ["Last contact", "number.optional", (site) => h("span", {title: moment(site.heard_at)}, ago(site.heard_at, fleet.now)), (site) => -Date.parse(site.heard_at ?? 0)],
  ["Release", "number.optional", (site) => count(site.release), (site) => site.release],
  ["Recent accuracy", "number", (site) => uncertain(site.accuracy), (site) => site.accuracy?.value],
  fleet.metric !== "accuracy" && [sentence(fleet.metric.split(" ")[0]), "number.optional", (site) => uncertain(site.score), (site) => site.score?.value],
  ["Budget used", "gauge.optional", budget, (site) => site.budget_used],
  ["Selector", "whole.spare", (site) => site.selector, (site) => fleet.selectors.indexOf(site.selector)],
  ["Spool", "number.optional", (site) => count(site.waiting), (site) => site.waiting],
  ["Dropped", "number.optional", (site) => h(site.dropped ? "span.bad" : "span", count(site.dropped)), (site) => site.dropped],
  ["Drift alarm", "number.optional", alarm, (site) => site.alarm_at && -Date.parse(site.alarm_at)],
].filter(Boolean);

function budget(site) {
  if (site.budget_used === null) return site.budget;
  return [meter(site.budget_used), ` ${percent(site.budget_used, site.budget_used < 0.1 ? 1 : 0)} `, h("span.note", `of ${site.budget}`)];
}

function alarm(site) {
  return site.alarm ? h(site.drifting ? "span.warn" : "span", {title: site.alarm}, ago(site.alarm_at, fleet.now)) : "–";
}

function showTiles() {
  const sites = fleet.sites.filter((site) => site.state !== "revoked");
  const among = (test) => sites.filter(test).length;
  const total = (key) => fleet.sites.reduce((sum, site) => sum + site[key], 0);
  const drifting = among((site) => site.drifting), troubled = among((site) => site.problems.length);
  render($("tiles"),
    tile("Sites in touch", `${count(among((site) => !["invited", "silent"].includes(site.state)))} of ${count(sites.length)}`,
      [drifting && `${count(drifting)} drifting`, troubled && `${count(troubled)} with a problem`].filter(Boolean).join(", ")),
    tile("Release", fleet.release, `at ${count(among((site) => site.release === fleet.release))} of ${plural(sites.length, "site")}`),
    tile("Recent accuracy", percent(fleet.accuracy?.value),
      fleet.accuracy ? `${interval(fleet.accuracy)}; ${plural(fleet.accuracy.labels, "label")}` : "no labelled traffic yet"),
    tile("Samples seen", count(total("seen")), `${count(total("waiting"))} in spools`),
    tile("Samples stored", count(fleet.samples), `${count(fleet.labelled_samples)} labelled`),
    tile("Uplink", size(total("uplink_bytes")), `${size(total("downlink_bytes"))} of downlink`));
}

function showSites() {
  const change = (changes) => () => {
    Object.assign(view, changes);
    showSites();
  };
  const counts = Map.groupBy(fleet.sites, (site) => site.state);
  render($("states"), STATES.filter((state) => counts.has(state) || state === view.state).map((state) =>
    h(`button.badge.${toneOf(state)}`, {"data-key": state, "aria-pressed": String(state === view.state),
      onclick: change({state: state === view.state ? null : state})}, `${counts.get(state)?.length ?? 0} ${state}`)));
  $("search").hidden = fleet.sites.length < 10;
  if (!fleet.sites.length) {
    return render($("sites"), h("p.empty", "No sites yet. Add one with ", h("code", "siftline-central invite DIR SITE --out FILE")));
  }
  const shown = columns(), value = (shown.find(([name]) => name === view.by) ?? shown[0])[3], wanted = $("search").value.trim().toLowerCase();
  const sites = fleet.sites
    .filter((site) => (view.state ?? site.state) === site.state && site.name.toLowerCase().includes(wanted))
    .sort((a, b) => (view.descending ? -1 : 1) * ((value(a) ?? Infinity) - (value(b) ?? Infinity) || alphabetic(a.name, b.name)));
  const headings = shown.map(([name, kind]) => [
    h("button.link", {onclick: change({by: name, descending: view.by === name && !view.descending})}, name), kind,
    {"aria-sort": view.by === name && (view.descending ? "descending" : "ascending")},
  ]);
  render($("sites"),
    table(headings, sites.map((site) => [site.name, shown.map(([, , cell]) => cell(site)), {class: "opens", onclick: () => openSite(site.name)}])),
    !sites.length && h("p.empty", "No site matches."));
}

/** A badge does not say what is wrong. */
function showNews() {
  const sites = fleet.sites.filter((site) => site.state !== "revoked");
  const drifting = sites.filter((site) => site.drifting && site.alarm).sort((a, b) => Date.parse(b.alarm_at) - Date.parse(a.alarm_at));
  const news = [
    ...sites.flatMap((site) => site.problems.map((problem) => ["bad", site.name, problem])),
    ...drifting.map((site) => ["warn", site.name, site.alarm]),
  ];
  render($("news"), news.slice(0, MOST_NEWS).map(([tone, name, text]) => h("li", h(`strong.${tone}`, name), `: ${text}`)),
    news.length > MOST_NEWS && h("li.note", `and ${count(news.length - MOST_NEWS)} more; open a site for its own`));
}

const openedSite = () => fleet.sites.find((site) => site.name === view.opened);

function openSite(name) {
  view.opened = name;
  sent = [];
  const site = openedSite();
  $("site-name").textContent = name;
  $("selector").replaceChildren(h("option", {value: ""}, `${fleet.selector} (default)`), ...fleet.selectors.map((each) => h("option", each)));
  $("selector").value = site.own_selector;
  $("budget").value = site.own_budget;
  $("budget").placeholder = `${fleet.budget} (default)`;
  $("site-mistake").hidden = true;
  $("site-form").hidden = site.state === "revoked";
  drawPredictions($("site-predictions"), {classes: []});
  showSite(site);
  $("site").showModal();
  refresh();
}

/** The day's share moves slowly, and this shows a new budget at work. */
function pace(site) {
  const now = performance.now();
  const since = ([at, , budget]) => now - at < PACE_MS && budget === site.budget && site.settings_applied;
  sent = [...sent.filter(since), [now, site.uplink_bytes, site.budget]];
  const seconds = (now - sent[0][0]) / 1000;
  if (seconds < 5) return h("span.note", "measuring…");
  return [`${size((site.uplink_bytes - sent[0][1]) * 86400 / seconds)}/day `, h("span.note", `over the last ${Math.round(seconds)} s`)];
}

function showSite(site) {
  const measured = (estimate) => (estimate ? [uncertain(estimate), h("span.note", `, on ${plural(estimate.labels, "label")}`)] : "no labels yet");
  render($("site-facts"),
    site.problems.map((problem) => h("p.callout.bad", sentence(problem))),
    site.alarm && h(`p.callout.${site.drifting ? "warn" : ""}`, `Drift ${ago(site.alarm_at, fleet.now)}: ${site.alarm}`),
    facts([
      ["State", [badge(site.state), site.heard_at && ` heard ${ago(site.heard_at, fleet.now)}`]],
      ["Release", site.release ?? "none yet"],
      ["Recent accuracy", measured(site.accuracy)],
      site.score && ["On this release", [`${fleet.metric} `, measured(site.score)]],
      ["Samples", [`${count(site.seen)} seen, ${site.private ? "kept private" : `${count(site.samples)} stored`} `,
        site.samples > 0 && h("a", {href: `/api/v1/export?site=${encodeURIComponent(site.name)}`, download: ""}, "Download")]],
      ["Spool", `${count(site.waiting)} waiting, ${count(site.evicted)} pushed out, ${count(site.dropped)} dropped`],
      ["Bytes", `${size(site.uplink_bytes)} up, ${size(site.downlink_bytes)} down`],
      ["Budget used", budget(site)],
      ["Sending", pace(site)],
    ]));
  const settings = `${site.budget} and the selector ${site.selector}`;
  render($("applied"), site.settings_applied ? h("span.good", `The site runs with ${settings}.`) : `Waiting for the site to confirm ${settings}.`);
}

const refresh = live(async () => {
  const name = $("site").open ? view.opened : null;
  let predictions, own;
  [fleet, predictions, own] = await Promise.all([
    get("/fleet"), get("/predictions"), name !== null && get(`/predictions?site=${encodeURIComponent(name)}`),
  ]);
  $("problem").hidden = !fleet.problem;
  $("problem").textContent = `${sentence(fleet.problem ?? "")}.`;
  $("blank").hidden = !fleet.blank;
  $("export").hidden = !fleet.samples;
  showTiles();
  showSites();
  showNews();
  drawPredictions($("predictions"), predictions);
  if (own && name === view.opened) {
    showSite(openedSite());
    drawPredictions($("site-predictions"), own);
  }
});

$("search").oninput = showSites;
$("site-form").onsubmit = async (event) => {
  event.preventDefault();
  $("site-mistake").hidden = true;
  try {
    await command("POST", "/site", {site: view.opened, budget: $("budget").value.trim(), selector: $("selector").value});
  } catch (error) {
    $("site-mistake").textContent = sentence(error.message);
    $("site-mistake").hidden = false;
  }
  refresh();
};
