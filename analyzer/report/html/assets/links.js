// Draws dotted lines in the timeline that join the ranks' bars of each collective.
const SVG = "http://www.w3.org/2000/svg";

function collectiveOf(button) {
  return `${Boolean(button.closest(".good"))} ${button.dataset.identity}`;
}

// Horizontal positions are in percent, so that the lines follow the bars when the page is resized or printed.
function linkCollectives() {
  const above = new Map();
  const pictures = [...byId("lanes").querySelectorAll(".track")].map((track) => {
    const picture = document.createElementNS(SVG, "svg");
    const origin = track.getBoundingClientRect().top;
    for (const button of track.querySelectorAll(".bar[data-identity]")) {
      const { top, bottom } = button.getBoundingClientRect();
      const x = `${parseFloat(button.style.left) + parseFloat(button.style.width) / 2}%`;
      const from = above.get(collectiveOf(button));
      above.set(collectiveOf(button), { x, bottom });
      if (!from) continue;
      const line = picture.appendChild(document.createElementNS(SVG, "line"));
      const ends = { x1: from.x, y1: from.bottom - origin, x2: x, y2: top - origin };
      for (const [name, value] of Object.entries(ends)) line.setAttribute(name, value);
    }
    return [track, picture];
  });
  for (const [track, picture] of pictures) track.prepend(picture);
}
