// Drawing samples of each kind.
import {h} from "./dom.js";
import {count} from "./format.js";

const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#8e44ad", "#b8860b", "#cc3d8a", "#2a9db5", "#6b7a1e", "#5b6876", "#8c564b"];
export const colour = (place) => COLOURS[Math.max(0, place) % COLOURS.length];

const number = (value) => String(Number.isInteger(value) ? value : Number(value.toPrecision(5)));

export function cell(value) {
  if (value === null) return h("td.number.note", "–");
  return typeof value === "number" ? h("td.number", number(value)) : h("td.text", {title: value}, value);
}

/** Each channel's range over all of `samples`, so that their sizes can be compared. */
export function ranges(samples) {
  return (samples[0]?.series ?? []).map((_, channel) => {
    const values = samples.flatMap((sample) => sample.series[channel]).filter((value) => value !== null);
    values.sort((a, b) => a - b);
    // One wild sample must not flatten the others. It is cut off at its lane's edge.
    const spared = samples.length > 1 ? Math.floor(values.length / 200) : 0;
    const [low, high] = [values[spared], values.at(-1 - spared)];
    return low < high ? [low, high] : [values[0] ?? 0, values.at(-1) ?? 0];
  });
}

function lane(values, [low, high], channel) {
  const make = (name) => document.createElementNS("http://www.w3.org/2000/svg", name);
  const [svg, path] = [make("svg"), make("path")];
  const height = (value) => (high > low ? Math.min(100, Math.max(0, (100 * (high - value)) / (high - low))) : 50);
  const steps = values.map((value, step) => {
    if (value === null) return "";
    const point = `${step} ${height(value).toFixed(1)}`;
    return (values[step - 1] ?? null) === null ? `M${point}h0` : `L${point}`;
  });
  svg.setAttribute("viewBox", `0 -5 ${Math.max(1, values.length - 1)} 110`);
  svg.setAttribute("preserveAspectRatio", "none");
  path.setAttribute("d", steps.join(""));
  path.setAttribute("stroke", colour(channel));
  svg.append(path);
  return svg;
}

function entries(sample) {
  const more = sample.entry_count - sample.entries.length;
  return h("div.entries",
    sample.entries.map(([index, value]) => h("span", h("b", String(index)), `:${number(value)}`)),
    more > 0 && h("span.note", `and ${count(more)} more`),
    !sample.entry_count && h("span.note", "An empty row"));
}

export function thumbnail(sample, scales) {
  if (sample.image) return h("img", {src: sample.thumbnail, alt: `Sample ${sample.position}`, draggable: "false"});
  if (sample.series) return h("div.lanes", sample.series.map((values, channel) => lane(values, scales[channel], channel)));
  return entries(sample);
}

export function closeUp({samples: [sample], columns}, kind) {
  if (sample.image) {
    return [
      kind === "clips" && h("img", {src: `${sample.image}?moving=true`, alt: "The clip"}),
      h("img", {src: sample.image, alt: `Sample ${sample.position}`}),
    ];
  }
  if (sample.cells) return h("table", h("tbody", columns.map((name, place) => h("tr", h("th", name), cell(sample.cells[place])))));
  if (sample.entries) return entries(sample);
  return ranges([sample]).map((range, channel) => h("div.lanes",
    h("span.note", `Channel ${channel + 1}: ${range.map(number).join(" to ")}`), lane(sample.series[channel], range, channel)));
}
