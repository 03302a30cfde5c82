// The API's reference, from its OpenAPI schema.
import "./api.js";
import {$, h, render} from "./dom.js";
import {table} from "./parts.js";

const api = await (await fetch("/openapi.json")).json();
const nameOf = (schema) => schema.$ref.split("/").at(-1);
const prose = (text = "") => text.split("`").map((part, k) => (k % 2 ? h("code", part) : part));
const joined = (parts, word) => parts.flatMap((part, k) => (k ? [word, part] : [part]));

function typeOf(schema) {
  if (schema.$ref) return h("a", {href: `#${nameOf(schema)}`}, nameOf(schema));
  if (schema.anyOf) return joined(schema.anyOf.map(typeOf), " or ");
  if (schema.enum) return joined(schema.enum.map((value) => h("code", value)), ", ");
  if (schema.prefixItems) return ["[", joined(schema.prefixItems.map(typeOf), ", "), "]"];
  if (schema.items) return ["list of ", typeOf(schema.items)];
  if (schema.propertyNames) return ["object with the keys ", typeOf(schema.propertyNames)];
  return schema.type ?? "object";
}

function fields(heading, entries) {
  const meaning = (schema) => [prose(schema.description), schema.default !== undefined && [" By default ", h("code", JSON.stringify(schema.default)), "."]];
  const rows = entries.map(([name, schema]) => [name, [h("code", name), typeOf(schema), meaning(schema)]]);
  return rows.length > 0 && h("div.scrolls", table([[heading, "whole"], ["Type"], ["Meaning"]], rows));
}

function operation({method, path, description, parameters = [], requestBody, responses}) {
  const content = (part) => Object.entries(part.content ?? {}).map(([kind, {schema}]) => (kind === "application/json" ? typeOf(schema) : kind));
  const [status, answer] = Object.entries(responses)[0];
  return h("article.stack.operation",
    h("h3", h(`span.badge.${method === "get" ? "info" : "warn"}`, method.toUpperCase()), " ", h("code", path)),
    h("p", prose(description)),
    fields("Parameter", parameters.map((each) => [each.name, each.schema])),
    h("p.note", requestBody && ["Takes ", content(requestBody), ". "], `Answers ${status} with `, content(answer), "."));
}

const operations = Object.entries(api.paths).flatMap(([path, methods]) => Object.entries(methods).map(([method, rest]) => ({method, path, ...rest})));
render($("reference"),
  h("p", prose(api.info.description)),
  [...Map.groupBy(operations, (each) => each.tags?.[0] ?? "Other")].map(([tag, list]) => h("section.panel.stack", h("h2", tag), list.map(operation))),
  h("section.panel.stack", h("h2", "Types"), Object.entries(api.components.schemas).map(([name, schema]) =>
    h("article.stack.operation", {id: name}, h("h3", name), schema.description && h("p", prose(schema.description)),
      schema.properties ? fields("Field", Object.entries(schema.properties)) : h("p", typeOf(schema))))));
document.body.dataset.ready = "";
