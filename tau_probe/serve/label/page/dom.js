// Users' text reaches the page only through textContent and attributes, never as markup.
const SVG_TAGS = ["polyline", "polygon", "circle", "text"];
export const JUNK = "_junk";

export const $ = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const made = SVG_TAGS.includes(tag) ? document.createElementNS($("curve").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children); // A string becomes a text node.
  return made;
}

// main.js runs the action of this name when it is clicked, with `value` as the argument.
export function button(action, value, attributes, ...children) {
  return element("button", { "data-action": action, "data-value": JSON.stringify(value), ...attributes }, ...children);
}

// Children that have not changed stay, or a click that is under way would be lost, and the focus.
export function fill(parent, children) {
  children.forEach((child, place) => {
    const old = parent.children[place];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastChild.remove();
}

export function tell(text, kind = "notice") {
  Object.assign($("message"), { textContent: text ?? "", hidden: !text, className: kind });
}

// Only a share of 1 is 100%.
export const percent = (share) => `${Math.min(Math.round(100 * share), share < 1 ? 99 : 100)}%`;
export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const className = (label) => (label === JUNK ? "junk" : label);
export const fullName = ({ folder, name }) => (folder ? `${folder}/${name}` : name);

export function answerOf({ status, label }) {
  return { labelled: className(label), out: "taken out", unlabelled: "no label", skipped: "skipped" }[status];
}
