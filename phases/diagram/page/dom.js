// Every string from a trace reaches the page through these, as a text node.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child != null) node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const painted = (phase) => `background:${phase.fill};border-color:${phase.outline}`;
const number = (value) => value.toLocaleString("en");
const duration = (seconds) => (seconds < 1 ? `${(seconds * 1000).toFixed(2)} ms` : `${seconds.toFixed(2)} s`);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
