// Shows the timeline of one step, with a lane for each rank. html/timelines.py provides the data.
const LEAD_IN = 160; // the pixels left visible before the bar that is scrolled into view
const { steps: embedded, texts, tail, standIns } = report.timelines;
const embeddedSteps = Object.keys(embedded).map(Number);
let currentStep;

// Decodes a bar. The fields are those of `_BarFields` in html/lanes.py.
function unpack([name, title, remark, style, note, place, source, first, last, start, end, identity]) {
  const words = { name, title, remark, style, note, place, source };
  const bar = Object.fromEntries(Object.entries(words).map(([key, index]) => [key, texts[index]]));
  const [family] = bar.style.split(" ");
  const isMissing = bar.style.includes("missing");
  return { ...bar, family, isCollective: family === "collective", isMissing, first, last, start, end, identity };
}

// For a step that the page leaves out, returns its stand-in: an embedded step with the same calls.
function standInFor(step) {
  let end = 0;
  const [first] = standIns.find(([, length]) => (end += length) > step) ?? [-1];
  return first < 0 ? undefined : first;
}

// Strips a stand-in's bar of its values, times and findings, which are not those of the step shown.
function onlyCalls(bar) {
  const style = bar.style.replace(/ (culprit|related)/, "");
  return { ...bar, style, remark: "", note: "", start: null };
}

function neighbour(direction) {
  const next = currentStep + direction;
  if (next >= 0 && standInFor(next) !== undefined) return next;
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
  byId("to-scale").disabled = !(step in embedded);
  const shown = embedded[step] ?? embedded[standInFor(step)];
  byId("lanes").replaceChildren(...(shown ? drawLanes(shown, !(step in embedded)) : []));
  linkCollectives();
  const overflows = byId("lanes").scrollWidth > byId("lanes").clientWidth;
  byId("event-details").textContent =
    (overflows ? "Scroll sideways for the rest of the step. " : "") +
    "Calls run from left to right, and a call hangs below the one that made it. " +
    (report.hasPeers ? "A dotted line joins the sides of one collective. " : "") +
    "Point at a call, or use the arrow keys, for its source line and duration.";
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
  const standIn = step in embedded ? undefined : standInFor(step);
  if (standIn !== undefined) {
    notes.push(element("p", "muted", "It made the same calls as ", stepLink(standIn), ". For its values and times, run ", command));
  } else if (!(step in embedded)) {
    const nearest = [neighbour(-1), neighbour(1)].filter((each) => each !== undefined);
    const links = nearest.flatMap((each, index) => [index ? " and " : "", stepLink(each)]);
    notes.push(element("p", "", "To stay small, this page leaves that step out. It has ", ...links, ". Or run ", command));
  }
  const hidden = embedded[standIn ?? step]?.hidden;
  if (hidden) notes.push(element("p", "muted", `There is no room for ${hidden}. See them with `, command.cloneNode(true)));
  return notes;
}

function drawLanes({ lanes: ours, good }, isStandIn) {
  const toScale = byId("to-scale").checked && !isStandIn;
  const lanes = isStandIn
    ? ours.map((lane) => ({ ...lane, drawn: null, lacksSync: false }))
    : [...ours, ...good.map((lane) => ({ ...lane, isGood: true }))];
  const barsByLane = lanes.map((lane) => lane.bars.map(unpack).map((bar) => (isStandIn ? onlyCalls(bar) : bar)));
  noteUnmatched(barsByLane.slice(0, ours.length).flat(), barsByLane.slice(ours.length).flat());
  barsByLane.forEach(toScale ? placeByTime : placeByOrder);
  const span = Math.max(1, ...barsByLane.flat().map((bar) => bar.right));
  byId("lanes").style.setProperty("--span", `${toScale ? 0 : span}px`);
  // A few calls keep their size rather than fill the page.
  const scale = toScale ? span : Math.max(span, 600);
  const drawn = lanes.map((lane, index) => drawLane(lane, barsByLane[index], scale));
  return toScale ? [...drawn, drawTimeAxis(span)] : drawn;
}

// Labels the calls that only this run, or only the good run, makes. Forward passes are left alone,
// since a model's class may differ with its wrapper.
function noteUnmatched(ours, good) {
  for (const [bars, others, note] of [[ours, good, "new"], [good, ours, "only here"]]) {
    const known = new Set(others.map((bar) => bar.title));
    for (const bar of others.length ? bars : []) {
      if (!known.has(bar.title) && bar.family !== "forward" && !bar.isMissing) bar.note ||= note;
    }
  }
}

function drawTimeAxis(span) {
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => element("span", "", milliseconds(share * span)));
  return element("div", "time-axis muted", ...ticks);
}

function milliseconds(microseconds) {
  return `${formatNumber(microseconds / 1000, 3)} ms`;
}
