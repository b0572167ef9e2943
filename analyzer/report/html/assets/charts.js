// Line charts by step. Their colours suit light, dark and paper alike, so nothing is redrawn.
const LINE_COLOURS = ["#3b82e6", "#e68a19", "#35a04b", "#d660a8", "#9063dc", "#1fa39a", "#a88756", "#8a929d"];
const AXIS = { stroke: "#7b8490", grid: { stroke: "#8883", width: 1 }, ticks: { show: false } };
const ALARM = "#e5484d";
const CHART_HEIGHT = 190;
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));

function drawChart(parent, { title, meaning, series, segments = [] }, { asPercent = false } = {}) {
  const values = series.flatMap((line) => line.values).filter((value) => value !== null);
  const isLogarithmic = !asPercent && spansMagnitudes(values);
  const notes = [meaning, isLogarithmic && "log scale", segments.length && "a grey line begins a segment"];
  const caption = element("span", "muted", notes.filter(Boolean).join("; "));
  const figure = element("figure", "chart", element("figcaption", "", element("b", "", title), caption));
  parent.append(figure);

  const gaps = series.flatMap((line) => line.steps.filter((_, i) => line.values[i] === null));
  const format = asPercent ? formatPercent : formatNumber;
  const data = uPlot.join(series.map((line) => [line.steps, line.values]));
  const [steps] = data;
  const options = {
    width: figure.clientWidth,
    height: CHART_HEIGHT,
    scales: {
      // uPlot takes a single step for a range of 100.
      x: { time: false, range: (_, low, high) => (steps.length > 1 ? [low, high] : [steps[0] - 0.5, steps[0] + 0.5]) },
      y: asPercent ? { range: (_, low, high) => [0, 1.1 * high || 1] } : { distr: isLogarithmic ? 3 : 1 },
    },
    axes: [
      { ...AXIS, size: 26, incrs: WHOLE_STEPS },
      { ...AXIS, size: 56, values: (_, ticks) => ticks.map((t) => (t === null ? "" : format(t))) },
    ],
    series: [{ label: "step", value: (_, step) => step ?? "" }, ...series.map((line) => lineOptions(line, series, format))],
    legend: { markers: { dash: (_, index) => (series[index - 1]?.style === "good" ? "dashed" : "solid") } },
    cursor: { drag: { dist: 6 } },
    hooks: { draw: [(plot) => markSteps(plot, gaps, segments)] },
  };
  const plot = new uPlot(options, data, figure);
  new ResizeObserver(() => plot.setSize({ width: figure.clientWidth, height: CHART_HEIGHT })).observe(figure);
  goToStepOnClick(plot);
  moveWithKeys(plot, title);

  if (gaps.length) {
    const what = asPercent ? "Not measurable (NaN, Inf or unlike shapes)" : "NaN or Inf";
    figure.append(element("p", "not-finite", `▼ ${what}, first in `, stepLink(Math.min(...gaps))));
  }
}

function spansMagnitudes(values) {
  const lowest = Math.min(...values);
  return lowest > 0 && Math.max(...values) > 1000 * lowest;
}

// A good run's lines are dashed, in the colours of their counterparts.
function lineOptions(line, series, format) {
  const index = series.filter((each) => (each.style === "good") === (line.style === "good")).indexOf(line);
  const isBound = line.style === "bound";
  const stroke = isBound ? AXIS.stroke : LINE_COLOURS[index % LINE_COLOURS.length];
  return {
    label: line.label,
    stroke,
    width: isBound ? 1 : 1.75,
    dash: line.style === "good" ? [5, 4] : [],
    points: { size: 4, fill: stroke, ...(line.style === "good" && { show: false }) },
    value: (_, value) => (value === null || value === undefined ? "" : format(value)),
  };
}

// A grey line at each new segment, a dashed one at each finding, and a triangle where a value is not finite.
function markSteps(plot, gaps, segments) {
  const { ctx, bbox } = plot;
  const unit = devicePixelRatio;
  const positions = (steps) =>
    [...new Set(steps)]
      .filter((step) => plot.scales.x.min <= step && step <= plot.scales.x.max)
      .map((step) => plot.valToPos(step, "x", true));
  ctx.save();
  Object.assign(ctx, { strokeStyle: AXIS.stroke, lineWidth: unit });
  for (const x of positions(segments)) {
    ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
  }
  Object.assign(ctx, { strokeStyle: ALARM, fillStyle: ALARM, lineWidth: unit });
  ctx.setLineDash([4 * unit, 4 * unit]);
  for (const x of positions(report.findings.map((finding) => finding.step))) {
    ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
  }
  for (const x of positions(gaps)) {
    ctx.fill(new Path2D(`M${x - 4 * unit} ${bbox.top}h${8 * unit}l${-4 * unit} ${8 * unit}z`));
  }
  ctx.restore();
}

function moveWithKeys(plot, title) {
  const [steps] = plot.data;
  const ariaLabel = `${title}. Arrow keys move, and Enter shows the step.`;
  Object.assign(plot.over, { tabIndex: 0, role: "application", ariaLabel });
  let index = 0;
  const point = () => plot.setCursor({ left: plot.valToPos(steps[index], "x"), top: 0 });
  plot.over.onfocus = () => plot.over.matches(":focus-visible") && point();
  plot.over.onblur = () => plot.setCursor({ left: -10, top: -10 });
  plot.over.onkeydown = (event) => {
    if (event.key === "Enter") goToStep(steps[index]);
    const stride = Math.ceil(steps.length / 20);
    const move = { ArrowLeft: -1, ArrowRight: 1, PageUp: -stride, PageDown: stride, Home: -Infinity, End: Infinity }[event.key];
    if (!move) return;
    event.preventDefault();
    index = clamp(index + move, 0, steps.length - 1);
    point();
  };
}

// A click jumps to the step's timeline, after a delay that tells it from a drag or a double click.
function goToStepOnClick(plot) {
  let pressedAt, pending;
  plot.over.addEventListener("mousedown", (event) => {
    pressedAt = event.clientX;
    clearTimeout(pending);
  });
  plot.over.addEventListener("click", (event) => {
    const step = plot.data[0][plot.cursor.idx];
    if (step !== undefined && event.detail === 1 && Math.abs(event.clientX - pressedAt) < 6) {
      pending = setTimeout(() => goToStep(step), 350);
    }
  });
}
