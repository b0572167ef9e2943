// What all the plots share. Text from a trace enters the page only through `element`, as text.
const report = JSON.parse(document.getElementById("data").textContent);

function byId(id) {
  return document.getElementById(id);
}

function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function link(target, ...children) {
  return Object.assign(element("a", "", ...children), { href: target });
}

function stepLink(step) {
  return link(`#step-${step}`, `step ${step}`);
}

function formatNumber(value, digits = 4) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

function formatPercent(fraction) {
  return fraction && fraction < 1e-6 ? "<0.0001%" : `${Number((100 * fraction).toPrecision(2))}%`;
}

function clamp(value, lowest, highest) {
  return Math.min(Math.max(value, lowest), highest);
}
