// Building the page. Text is only ever put in as text, so no name or label can become markup.

export const $ = (id) => document.getElementById(id);

const isShown = (child) => child !== null && child !== undefined && child !== false && child !== "";

/** h("a.link.small", {href, onclick, style: {width: "5%"}}, "text", node, [more]) makes an element. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else if (key === "style") Object.assign(element.style, value);
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isShown));
  return element;
}

/**
 * Make `parent` hold `children`, changing only what differs: so focus, selection, scrolling and
 * half-typed input survive a refresh. Give the items of a list a "data-key". An element with
 * "data-keep" is left as it is once it is there.
 */
export function render(parent, ...children) {
  update(parent, h("div", null, children));
}

function update(parent, wanted) {
  const keyOf = (node) => node.dataset?.key;
  const spare = Map.groupBy(parent.childNodes, (node) => `${node.nodeName} ${keyOf(node)}`);
  const nodes = [...wanted.childNodes].map((node) => {
    const old = spare.get(`${node.nodeName} ${keyOf(node)}`)?.shift();
    if (old) change(old, node);
    return old ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  // Moving an element takes its focus away, so the others are moved around that one.
  const focused = nodes.find((node) => node.contains(document.activeElement));
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place || node === focused) place = node.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function change(old, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  if (node.hasAttribute("data-keep")) return;
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === node.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = node.style.cssText;
    else if (node.hasAttribute(name)) old.setAttribute(name, node.getAttribute(name));
    else old.removeAttribute(name);
  }
  for (const name of ["onclick", "oninput", "onchange", "onkeydown", "onsubmit"]) old[name] = node[name];
  update(old, node);
}

/** A message in the corner. `kind` is "good" or "bad"; a bad one stays until it is closed. */
export function toast(message, kind = "good") {
  const close = h("button.link", {"aria-label": "Close", onclick: () => note.remove()}, "✕");
  const note = h(`div.toast.${kind}`, h("span", message), close);
  $("toasts").append(note);
  if ($("toasts").children.length > 4) $("toasts").firstChild.remove();
  if (kind !== "bad") setTimeout(() => note.remove(), 6000);
}
