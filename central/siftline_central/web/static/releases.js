import {get, live} from "./api.js";
import {$, h, render} from "./dom.js";
import {ago, count, duration, moment, percent, plural, sentence, size} from "./format.js";
import {badge, commander, confirmed, facts, table, uncertain} from "./parts.js";

const CLEAR = 2; // standard errors, as for the gate
const standing = (release) => badge(release.pinned ? "pinned" : release.serving ? "serving" : release.standing);
const gain = (verdict) => verdict.score - verdict.serving_score;

function difference(verdict) {
  if (!verdict) return "–";
  const points = 100 * gain(verdict), margin = 100 * CLEAR * verdict.standard_error;
  const tone = Math.abs(points) <= margin ? "" : points > 0 ? "good" : "bad";
  return [h(`span.${tone}`, `${points < 0 ? "−" : "+"}${Math.abs(points).toFixed(1)}`), h("span.note", ` ± ${margin.toFixed(1)}`)];
}

async function rollBack(rollout, to) {
  const consequence = `Release ${rollout.release} is withdrawn, and every site goes back to release ${to}.`;
  if (await confirmed(`Roll back to release ${to}?`, consequence, "Roll back")) {
    give("change", ["POST", "/rollback", {to}], (ticket) => `Sites will serve release ${ticket.release}.`);
  }
}

async function pin(release) {
  if (await confirmed(`Pin release ${release}?`, "Every site serves it, and nothing replaces it until you unpin it.", "Pin")) {
    give("change", ["POST", "/pin", {release}], () => `Release ${release} is pinned.`);
  }
}

function showRollout({rollout, now}) {
  const disabled = busy.size > 0, to = rollout.rollback_to;
  const unpin = () => give("change", ["DELETE", "/pin"], () => `Release ${rollout.release} is no longer pinned.`);
  render($("actions"), h("h1", "Releases"),
    rollout.pinned && h("button", {"data-key": "unpin", onclick: unpin, disabled}, "Unpin"),
    to && h("button.danger", {onclick: () => rollBack(rollout, to), disabled}, `Roll back to release ${to}`));
  const reached = rollout.sites - rollout.behind.length, {canary, probation} = rollout;
  const kind = ({release}) => (release === rollout.release ? "new" : release ? "old" : "none");
  const name = (release) => (release ? `release ${release}` : "no release yet");
  render($("rollout"),
    h("div.heading", h("h2", `Release ${rollout.release} serves`, rollout.sites > 0 && ` at ${count(reached)} of ${plural(rollout.sites, "site")}`),
      h("p.note", {title: moment(rollout.since)}, `Chosen ${ago(rollout.since, now)}`)),
    rollout.sites ? [
      h("div.shares", rollout.serving.map((each) => h(`span.${kind(each)}`, {title: name(each.release), style: {flexGrow: each.sites}}))),
      h("p.row.note", rollout.serving.map((each) => h("span", h(`span.key.${kind(each)}`), `${sentence(name(each.release))}: ${plural(each.sites, "site")}`))),
    ] : h("p.note", "No sites have been invited yet."),
    canary && h("p.callout", `${canary.site} ${canary.running ? "is trying" : "is about to try"} release ${canary.release} in shadow.`),
    probation && h("p.callout", `On probation: sites find ${percent(probation.score)}, against ${percent(probation.serving_score)} ` +
      `for the release before, on ${plural(probation.samples, "sample")}.`),
    rollout.behind.length > 0 && h("details", h("summary", `${plural(rollout.behind.length, "site")} without it`),
      h("div.scrolls.short", table([["Site", "name"], ["Release", "number"], ["Last contact", "number"]],
        rollout.behind.map((site) => [site.name, [site.name, count(site.release), ago(site.heard_at, now)]])))));
}

function showHistory({releases, now}, chosen) {
  const columns = [["Release"], ["Standing"], ["Trained", "whole.optional"], ["Samples", "number.optional"], ["Download", "number.optional"],
    ["Held-out score", "number"], ["Gain, in points", "number.optional"], ["Why", "prose.clipped.optional"]];
  render($("history"), table(columns, releases.map((each) => [each.release, [
    h("button.link", each.release), [standing(each), each.tuned && [" ", badge("tuned")]],
    h("span", {title: moment(each.trained_at)}, ago(each.trained_at, now)), count(each.training_samples), size(each.size_bytes),
    uncertain(each.score), difference(each.verdict), h("span", {title: each.reason}, each.reason),
  ], {class: "opens", "aria-selected": String(each.release === chosen), onclick: () => location.replace(`#${each.release}`)}])));
}

function evidenceOf({release, evidence, metric}) {
  if (!evidence) return h("p.note", "The first release had nothing to be compared with.");
  const names = [[`Release ${release}`, "number"], [`Release ${evidence.against}`, "number"]];
  const verdicts = [["All the evidence", evidence.overall], ["Of that, at the canary", evidence.canary]].filter(([, verdict]) => verdict)
    .map(([name, verdict]) => [h("strong", name), verdict])
    .concat(evidence.sites.toSorted((a, b) => gain(a) - gain(b)).map((site) => [site.name, site]));
  const total = (each) => each.both_right + each.both_wrong + each.only_this_right + each.only_serving_right;
  const won = (each) => each.only_this_right - each.only_serving_right;
  const classes = evidence.classes.filter(total).sort((a, b) => won(a) - won(b));
  if (!verdicts.length) return h("p.note", "The gate had no labelled held-out or audit samples to judge it by.");
  return h("div.columns",
    h("div.stack", h("h3", `The gate's evidence: ${metric}, the worst sites first`),
      h("div.scrolls.short", table([["Where", "name"], ["Samples", "number.optional"], ...names, ["Gain", "number.optional"]],
        verdicts.map(([name, each], k) => [k, [name, count(each.samples), percent(each.score), percent(each.serving_score), difference(each)]])))),
    h("div.stack", h("h3", "Right answers by class, the worst first"),
      h("div.scrolls.short", table([["Class", "name"], ["Samples", "number.optional"], ...names],
        classes.map((each) => [each.name, [
          each.name, count(total(each)), h(won(each) < 0 ? "span.bad" : "span", count(each.both_right + each.only_this_right)),
          count(each.both_right + each.only_serving_right),
        ]])))));
}

function showRelease(release, rollout) {
  const number = release.release, disabled = busy.size > 0;
  render($("release"),
    h("div.heading", h("h2", `Release ${number} `, standing(release)), h("div.row",
      h("a.button.small", {href: `/api/v1/releases/${number}/model`, download: ""}, "Download ONNX"),
      !release.pinned && h("button.small", {"data-key": "pin", onclick: () => pin(number), disabled}, "Pin"),
      number < rollout.release && h("button.small.danger", {onclick: () => rollBack(rollout, number), disabled}, "Roll back to this"))),
    facts([
      release.reason && ["Why", release.reason],
      ["Trained", release.blank ? "Not at all: it gives every class the same chance" : `${moment(release.trained_at)}, on ${plural(release.training_samples, "sample")} of ` +
        `${plural(release.classes.length, "class", "classes")}, in ${duration(release.train_seconds)}`],
      release.outdated_samples && ["Left out", `${plural(release.outdated_samples, "sample")} from before a change of concept`],
      release.tuned && ["Tuned recipe", sentence(release.tuned)],
      ["Download", size(release.model_bytes) + (release.size_bytes < release.model_bytes ? ` whole, or ${size(release.size_bytes)} as a patch` : "")],
      release.recallable && ["At sites", "Kept, in case it has to serve again"],
    ]),
    evidenceOf(release));
}

const refresh = live(async () => {
  const all = await get("/releases");
  const chosen = all.releases.find((each) => `#${each.release}` === location.hash)?.release ?? all.rollout.release;
  showRollout(all);
  showHistory(all, chosen);
  showRelease(await get(`/releases/${chosen}`), all.rollout);
});
const {busy, give} = commander(refresh);

addEventListener("hashchange", () => refresh().then(() => $("release").scrollIntoView({block: "nearest", behavior: "smooth"})));
