// One step at a time, with a lane for each rank.
const ROW_HEIGHT = 39;
const LEAD_IN = 60;
const { steps: embedded, texts, tail } = report.timelines;
const embeddedSteps = Object.keys(embedded).map(Number);
let currentStep;

function unpack([name, remark, style, note, place, source, first, last, start, end, identity]) {
  const words = { name, remark, style, note, place, source };
  const bar = Object.fromEntries(Object.entries(words).map(([key, index]) => [key, texts[index]]));
  const [family] = bar.style.split(" ");
  return { ...bar, family, isCollective: family === "collective", first, last, start, end, identity };
}

function neighbour(direction) {
  return direction < 0
    ? embeddedSteps.findLast((step) => step < currentStep)
    : embeddedSteps.find((step) => step > currentStep);
}

function showStep(step) {
  currentStep = step;
  const remark = report.isComplete ? ", after the last update" : ", unfinished";
  byId("step-title").textContent = `Timeline of step ${step}${step === tail ? remark : ""}`;
  byId("step-number").value = step;
  byId("previous-step").disabled = neighbour(-1) === undefined;
  byId("next-step").disabled = neighbour(1) === undefined;
  byId("step-notes").replaceChildren(...stepNotes(step));
  byId("lanes").replaceChildren(...(step in embedded ? drawLanes(embedded[step].lanes) : []));
  const overflows = byId("lanes").scrollWidth > byId("lanes").clientWidth;
  byId("event-details").textContent =
    (overflows ? "Scroll sideways for the rest of the step. " : "") +
    "Calls run from left to right, and a call hangs below the one that made it. " +
    "Point at one, or use the arrow keys, for its source line and duration.";
  revealCulprit();
}

function revealCulprit() {
  const lanes = byId("lanes");
  const bar = lanes.querySelector(".bar.culprit") ?? lanes.querySelector(".bar.failure, .bar.failed");
  lanes.scrollLeft = bar ? bar.offsetLeft - LEAD_IN : 0;
}

function stepNotes(step) {
  const notes = report.findings.flatMap((finding, index) => {
    const rule = link(`#finding-${index + 1}`, element("code", "", finding.rule));
    return finding.step === step ? [element("p", finding.severity, rule, " ", finding.message)] : [];
  });
  const command = element("code", "", `${report.showCommand} ${step}`);
  if (!(step in embedded)) {
    const nearest = [neighbour(-1), neighbour(1)].filter((each) => each !== undefined);
    const links = nearest.flatMap((each, index) => [index ? " and " : "", stepLink(each)]);
    notes.push(element("p", "", "To stay small, this page leaves that step out. It has ", ...links, ". Or run ", command));
  } else if (embedded[step].hidden) {
    notes.push(element("p", "muted", `There is no room for ${embedded[step].hidden}. See them with `, command));
  }
  return notes;
}

function drawLanes(lanes) {
  const toScale = byId("to-scale").checked;
  const barsByLane = lanes.map((lane) => lane.bars.map(unpack));
  barsByLane.forEach(toScale ? placeByTime : placeByOrder);
  const span = Math.max(1, ...barsByLane.flat().map((bar) => bar.right));
  byId("lanes").style.setProperty("--span", `${toScale ? 0 : span}px`);
  // A few calls keep their size rather than fill the page.
  const scale = toScale ? span : Math.max(span, 600);
  const drawn = lanes.map((lane, index) => drawLane(lane, barsByLane[index], scale));
  return toScale ? [...drawn, drawTimeAxis(span)] : drawn;
}

function drawTimeAxis(span) {
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => element("span", "", milliseconds(share * span)));
  return element("div", "time-axis muted", ...ticks);
}

function milliseconds(microseconds) {
  return `${formatNumber(microseconds / 1000, 3)} ms`;
}

function drawLane(lane, bars, scale) {
  const name = element("div", "lane-name", element("b", "", lane.label));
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
  // Whatever happens during a backward or under no_sync() lies in its shade.
  const regions = bars.filter((bar) => ["backward", "no-sync"].includes(bar.family));
  track.append(...regions.map((bar) => position(element("div", `shade ${bar.family}`), bar)));
  const buttons = bars.map((bar) => position(drawBar(bar), bar));
  track.append(...buttons);
  moveWithArrows(track, buttons);

  if (!bars.length) track.append(element("p", "muted", lane.reached ? "no events" : "did not reach this step"));
  for (const backward of report.hasPeers && !lane.omitted ? silentBackwards(bars) : []) {
    const below = { ...backward, row: firstCollectiveRow(bars) };
    track.append(position(element("div", "absence", "no collective"), below));
    rows = Math.max(rows, below.row + 1);
  }
  track.style.height = `${Math.max(rows, 1) * ROW_HEIGHT - 5}px`;
  return element("div", "lane", name, track);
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
  button.dataset.identity = bar.identity;
  button.onfocus = button.onmouseenter = () => showDetails(bar);
  return button;
}

function showDetails(bar) {
  const duration = bar.end > bar.start && bar.last !== null ? `, for ${milliseconds(bar.end - bar.start)}` : "";
  byId("event-details").replaceChildren(
    element("b", "", bar.name),
    `${bar.remark && `${bar.remark}; `}at ${milliseconds(bar.start)}${duration}`,
    element("br"),
    bar.place && `${bar.place} `,
    element("code", "", bar.source),
  );
  for (const other of byId("lanes").querySelectorAll(".bar")) {
    other.classList.toggle("linked", Boolean(bar.identity) && other.dataset.identity === bar.identity);
  }
}

// Tab goes from lane to lane, so that hundreds of bars do not stand in its way.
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
