// Figures as people read them. A missing one is a dash.

const orDash = (format) => (value, ...rest) => (value === null || value === undefined ? "–" : format(value, ...rest));
const short = (value) => value.toLocaleString("en", {maximumSignificantDigits: 3});

function inUnits(value, units) {
  const [name, unit] = units.findLast(([, unit]) => Math.abs(value) >= unit) ?? units[0];
  return `${short(value / unit)}\u00a0${name}`;
}

export const count = orDash((value) => Math.round(value).toLocaleString("en"));
export const plural = (value, noun, nouns = `${noun}s`) => `${count(value)} ${value === 1 ? noun : nouns}`;
export const percent = orDash((share, digits = 1) => `${(100 * share).toFixed(digits)}%`);
export const size = orDash((bytes) => inUnits(bytes, [["B", 1], ["kB", 1e3], ["MB", 1e6], ["GB", 1e9], ["TB", 1e12]]));
export const duration = orDash((s) => inUnits(s, [["µs", 1e-6], ["ms", 1e-3], ["s", 1], ["min", 60], ["h", 3600], ["days", 86400]]));
export const moment = orDash((iso) => new Date(iso).toLocaleString([], {dateStyle: "medium", timeStyle: "medium"}));
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** `now` is the server's time, so that a browser's wrong clock does no harm. */
export function ago(iso, now) {
  if (!iso) return "never";
  const seconds = Math.max(0, (new Date(now) - new Date(iso)) / 1000);
  const [name, unit] = [["s", 1], ["min", 60], ["h", 3600], ["d", 86400]].findLast(([, unit]) => seconds >= unit) ?? ["s", 1];
  return `${Math.floor(seconds / unit)}\u00a0${name} ago`;
}
