// Draws one rank's lane of the timeline: a bar for each call, shaded regions, and a box below
// each backward pass that issued no collective.
const ROW_HEIGHT = 39;

function drawLane(lane, bars, scale) {
  const name = element("div", "lane-name", element("b", "", lane.label));
  if (lane.isGood) name.prepend(element("div", "clean-text", "good run"));
  if (lane.drawn !== null) name.append(element("div", "muted", `the same calls; values of rank ${lane.drawn}`));
  if (lane.omitted) name.append(element("div", "muted", `${lane.omitted} events left out`));

  const track = element("div", "track");
  let rows = stackRows(bars);
  const position = (box, bar) => {
    box.style.left = `${(100 * bar.left) / scale}%`;
    box.style.width = `${(100 * (bar.right - bar.left)) / scale}%`;
    box.style.top = `${bar.row * ROW_HEIGHT}px`;
    return box;
  };
  // A backward pass or a no_sync() block shades the lane behind the calls that it encloses.
  const regions = bars.filter((bar) => ["backward", "no-sync"].includes(bar.family));
  track.append(...regions.map((bar) => position(element("div", `shade ${bar.family}`), bar)));
  const buttons = bars.map((bar) => position(drawBar(bar), bar));
  track.append(...buttons);
  moveWithArrows(track, buttons);

  if (!lane.reached) name.append(element("div", "muted", "did not reach this step"));
  else if (!bars.length) track.append(element("p", "muted", "no events"));
  const hasPeers = lane.isGood ? report.goodHasPeers : report.hasPeers;
  for (const backward of hasPeers && !lane.omitted ? silentBackwards(bars) : []) {
    const below = { ...backward, row: firstCollectiveRow(bars) };
    const isMissed = lane.lacksSync && !bars.some((bar) => bar.isCollective && bar.first > backward.first);
    const box = isMissed ? element("div", "absence missed", "all-reduce missing") : element("div", "absence", "no collective");
    track.append(position(box, below));
    rows = Math.max(rows, below.row + 1);
  }
  track.style.height = `${Math.max(rows, 1) * ROW_HEIGHT - 5}px`;
  return element("div", lane.isGood ? "lane good" : "lane", name, track);
}

// The outermost backward passes during which the rank issued no collective.
function silentBackwards(bars) {
  const backwards = bars.filter((bar) => bar.family === "backward");
  const holds = (outer, inner) => outer.first < inner.first && inner.first < lastOf(outer);
  return backwards.filter(
    (backward) =>
      !backwards.some((outer) => holds(outer, backward)) &&
      !bars.some((bar) => bar.isCollective && holds(backward, bar)),
  );
}

function drawBar(bar) {
  const name = element("span", "", bar.name, bar.note && element("em", "", `← ${bar.note}`));
  const button = element("button", `bar ${bar.style}`, name, element("span", "remark", bar.remark));
  if (bar.identity !== null) button.dataset.identity = bar.identity;
  button.onfocus = button.onmouseenter = () => showDetails(bar, button);
  return button;
}

function showDetails(bar, button) {
  const duration = bar.end > bar.start && bar.last !== null ? `, for ${milliseconds(bar.end - bar.start)}` : "";
  byId("event-details").replaceChildren(
    element("b", "", bar.title || bar.name),
    bar.start === null ? "" : `${bar.remark && `${bar.remark}; `}at ${milliseconds(bar.start)}${duration}`,
    element("br"),
    bar.place && `${bar.place} `,
    element("code", "", bar.source),
  );
  for (const other of byId("lanes").querySelectorAll(".bar")) {
    other.classList.toggle("linked", bar.identity !== null && collectiveOf(other) === collectiveOf(button));
  }
}

// The arrow keys move between a lane's bars. Tab goes to the next lane, and skips its hundreds of bars.
function moveWithArrows(track, buttons) {
  buttons.forEach((button, index) => {
    button.tabIndex = index ? -1 : 0;
  });
  track.onkeydown = (event) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const next = direction && buttons[buttons.indexOf(event.target) + direction];
    if (!next) return;
    event.preventDefault();
    [event.target.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  };
}
