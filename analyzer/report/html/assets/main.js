// Draws the page and wires up its controls. `#step-N` in the address names a step.
function stepIn(hash) {
  const match = /^#step-(\d+)$/.exec(hash);
  return match ? Math.min(Number(match[1]), tail) : undefined;
}

function followAddress() {
  const step = stepIn(location.hash);
  if (step === undefined) return;
  showStep(step);
  byId("timeline").scrollIntoView();
  byId("timeline").focus({ preventScroll: true });
}

function goToStep(step) {
  location.hash = `step-${step}`;
  followAddress();
}

async function copyCommand(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected";
  }
}

function wireControls() {
  addEventListener("hashchange", followAddress);
  addEventListener("beforeprint", () => {
    for (const details of document.querySelectorAll("details")) details.open = true;
  });
  document.addEventListener("click", ({ target }) => {
    // A link to the current address fires no `hashchange`.
    if (target.closest("a")?.hash === location.hash) followAddress();
    if (target.matches(".copy")) copyCommand(target);
  });
  byId("previous-step").onclick = () => showStep(neighbour(-1));
  byId("next-step").onclick = () => showStep(neighbour(1));
  byId("to-scale").onchange = () => showStep(currentStep);
  byId("step-number").onchange = ({ target }) => showStep(clamp(Math.round(target.valueAsNumber) || 0, 0, tail));
}

function drawDistances(plots, section, title, equal) {
  if (!plots) return;
  const [left, right] = byId(section).querySelector(".pair").children;
  const chart = { title, meaning: "norm of the difference over the larger norm", series: plots.series };
  drawChart(left, chart, { asPercent: true });
  drawHeatmap(right, plots.heatmap, equal);
}

drawDistances(report.against, "against", "Distance", "no difference");
drawDistances(report.divergence, "divergence", "Overall", "equal");
for (const chart of report.curves) drawChart(byId("charts"), chart);
wireControls();
// Step 0 is crowded with set-up, so a quiet run opens on its last whole step.
showStep(report.firstStep ?? (report.isComplete ? Math.max(tail - 1, 0) : tail));
followAddress();
