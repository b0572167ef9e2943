// Divergence, tensor by step: one map for gradients and one for weights, on the same rows.
const EQUAL = "#8a929d30";
const UNKNOWN = "#9063dc";
const HEAT = [
  { upTo: 1e-4, colour: "#fbe08a" },
  { upTo: 1e-2, colour: "#f9b84f" },
  { upTo: 0.1, colour: "#f28134" },
  { upTo: 0.5, colour: "#dc4229" },
  { upTo: Infinity, colour: "#a3152c" },
];
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

function drawHeatmap(parent, heatmap, equal) {
  const { tensors, maps, steps, omitted } = heatmap;
  const readout = element("p", "readout", "Point at a cell for its value. Click it to see that step.");
  readout.ariaLive = "polite";
  const names = tensors.map((name) => Object.assign(element("div", "", name), { title: name }));
  const axis = () => element("div", "axis", element("span", "", "step 0"), element("span", "", steps - 1));
  const grid = element(
    "div",
    "heat",
    element("span"),
    ...maps.map((map) => element("span", "", map.kind)),
    element("div", "names", ...names),
    ...maps.map((map) => drawMap({ ...heatmap, equal }, map, readout)),
    element("span"),
    ...maps.map(axis),
  );
  grid.style.setProperty("--row", `${clamp(Math.floor(150 / tensors.length), 14, 36)}px`);
  const scope = omitted ? `the ${tensors.length} that part first; ${omitted} more are left out` : "";
  const caption = element("figcaption", "", element("b", "", "Each tensor"), element("span", "muted", scope));
  parent.append(element("figure", "chart", caption, element("div", "heat-window", grid), heatKey(maps, equal), readout));
}

function heatColour(distance) {
  if (distance === 0) return EQUAL;
  return distance < 0 ? UNKNOWN : HEAT.find((level) => distance <= level.upTo).colour;
}

function heatKey(maps, equal) {
  const levels = HEAT.map(({ upTo, colour }) => [upTo < Infinity ? `≤ ${formatPercent(upTo)}` : "more", colour]);
  const hasUnknown = maps.some((map) => map.cells.some((row) => row.includes(-1)));
  const entries = [[equal, EQUAL], ...levels, ...(hasUnknown ? [["not measurable", UNKNOWN]] : [])];
  const swatches = entries.map(([label, colour]) => {
    const swatch = element("span", "", label);
    swatch.style.setProperty("--hue", colour);
    return swatch;
  });
  if (maps.some((map) => map.cells.some((row) => row.includes(null)))) swatches.push(element("span", "blank", "not compared"));
  return element("p", "key", ...swatches);
}

function paintCells(cells) {
  const [cellWidth, cellHeight] = [Math.ceil(600 / cells[0].length), 28];
  const canvas = element("canvas");
  [canvas.width, canvas.height] = [cellWidth * cells[0].length, cellHeight * cells.length];
  const ctx = canvas.getContext("2d");
  const gutter = cellWidth > 12 ? 2 : 0;
  cells.forEach((row, y) =>
    row.forEach((distance, x) => {
      if (distance === null) return;
      ctx.fillStyle = heatColour(distance);
      ctx.fillRect(x * cellWidth, y * cellHeight, cellWidth - gutter, cellHeight - 2);
    }),
  );
  return canvas;
}

function describeCell({ steps, width, equal }, column, distance) {
  const [first, last] = [column * width, Math.min((column + 1) * width, steps) - 1];
  const when = first === last ? `step ${first}` : `steps ${first}-${last}`;
  if (distance === null) return `${when}: not compared`;
  if (distance < 0) return `${when}: different, by an amount that cannot be measured`;
  return `${when}: ${distance ? `${first === last ? "" : "up to "}${formatPercent(distance)} apart` : equal}`;
}

function drawMap(heatmap, { kind, cells, targets }, readout) {
  const cursor = Object.assign(element("div", "cursor"), { hidden: true });
  const map = element("div", "map", paintCells(cells), cursor);
  Object.assign(map, { tabIndex: 0, role: "application" });
  map.ariaLabel = `Divergence of ${kind}. Arrow keys move, and Enter shows the step.`;
  const [rows, columns] = [cells.length, targets.length];
  let [row, column] = [0, 0];

  function select(newRow, newColumn) {
    [row, column] = [clamp(newRow, 0, rows - 1), clamp(newColumn, 0, columns - 1)];
    const box = { left: column / columns, top: row / rows, width: 1 / columns, height: 1 / rows };
    for (const [side, share] of Object.entries(box)) cursor.style[side] = `${100 * share}%`;
    cursor.hidden = false;
    const value = describeCell(heatmap, column, cells[row][column]);
    readout.replaceChildren(element("code", "", heatmap.tensors[row]), `${kind}, ${value}`);
  }

  function selectAtPointer({ clientX, clientY }) {
    const { left, top, width, height } = map.getBoundingClientRect();
    select(Math.floor((rows * (clientY - top)) / height), Math.floor((columns * (clientX - left)) / width));
  }

  map.onmousemove = selectAtPointer;
  map.onfocus = () => select(row, column);
  map.onmouseleave = map.onblur = () => {
    cursor.hidden = true;
  };
  map.onclick = (event) => {
    selectAtPointer(event);
    goToStep(targets[column]);
  };
  map.onkeydown = (event) => {
    if (event.key === "Enter") goToStep(targets[column]);
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    select(row + MOVES[event.key][0], column + MOVES[event.key][1]);
    cursor.scrollIntoView({ block: "nearest" });
  };
  return map;
}
