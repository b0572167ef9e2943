// Lays out the bars of a timeline's lane: gives each a `left`, a `right` and a `row`. bars.js draws them.
const BAR_GAP = 4;
const WIDEST_LABEL = 170;
const NARROWEST_BACKWARD = 128; // leaves room for the box "all-reduce missing" below it
const ruler = document.createElement("canvas").getContext("2d");

function labelWidth(bar) {
  const width = (font, text) => Object.assign(ruler, { font: `${font} system-ui, sans-serif` }).measureText(text).width;
  const name = width("12px", bar.name) + (bar.note ? width("bold 12px", `← ${bar.note}`) + 6 : 0);
  const remark = Math.min(width("11px", bar.remark), bar.family === "other" ? Math.max(name, 60) : WIDEST_LABEL);
  return Math.max(Math.max(name, remark) + 14, bar.family === "backward" ? NARROWEST_BACKWARD : 0);
}

// The position at which a bar ends. A collective's end is often noticed late, so it ends where it was issued.
function lastOf(bar) {
  return bar.isCollective ? bar.first : (bar.last ?? Infinity);
}

// Places bars in the order of their calls, in pixels. Each is as wide as its label and its callees need.
function placeByOrder(bars) {
  const edges = bars.flatMap((bar) => [
    { bar, at: bar.first, opens: true },
    { bar, at: lastOf(bar), opens: false },
  ]);
  edges.sort((a, b) => (a.at === b.at ? b.opens - a.opens || b.bar.first - a.bar.first : a.at - b.at));
  let x = 0;
  for (const { bar, opens } of edges) {
    if (opens) bar.left = x;
    else x = bar.right = Math.max(x, bar.left + labelWidth(bar));
    x += BAR_GAP;
  }
}

function placeByTime(bars) {
  for (const bar of bars) [bar.left, bar.right] = [bar.start, Math.max(bar.start, bar.end)];
}

function firstCollectiveRow(bars) {
  return Math.max(0, ...bars.map((bar) => (bar.isCollective ? 0 : bar.row + 1)));
}

// Callees hang below their callers, and collectives below all calls. Returns the number of rows.
function stackRows(bars) {
  let open = [];
  for (const bar of bars.filter((each) => !each.isCollective)) {
    open = open.filter((caller) => lastOf(caller) > bar.first);
    bar.row = open.length ? open.at(-1).row + 1 : 0;
    open.push(bar);
  }
  const callRows = firstCollectiveRow(bars);
  const rowEnds = [];
  for (const bar of bars.filter((each) => each.isCollective)) {
    const free = rowEnds.findIndex((end) => end <= bar.left);
    const index = free < 0 ? rowEnds.length : free;
    rowEnds[index] = bar.right;
    bar.row = callRows + index;
  }
  return callRows + rowEnds.length;
}
