// The bare lines of a figure. A browser's first chart shows these while plotly, which is large, is being loaded.

const SVG = "http://www.w3.org/2000/svg";
const SIZE = 1000;

/** Maps the range of some numbers onto the side of the sketch. */
function scale(values) {
  const low = values.reduce((one, other) => Math.min(one, other), Infinity);
  const high = values.reduce((one, other) => Math.max(one, other), -Infinity);
  return (value) => (high > low ? (SIZE * (value - low)) / (high - low) : SIZE / 2);
}

export function sketch(figure) {
  const lines = figure.data.filter((trace) => trace.line && trace.mode?.startsWith("lines"));
  const across = scale(lines.flatMap((trace) => trace.x));
  const up = scale(lines.flatMap((trace) => trace.y).filter((y) => y !== null));
  const svg = document.createElementNS(SVG, "svg");
  svg.classList.add("sketch");
  svg.setAttribute("viewBox", `0 0 ${SIZE} ${SIZE}`);
  svg.setAttribute("preserveAspectRatio", "none");
  for (const { x, y, line } of lines) {
    // A value that is missing leaves a gap.
    const step = (value, at) => `${at && y[at - 1] !== null ? "L" : "M"}${across(x[at])} ${SIZE - up(value)}`;
    const path = svg.appendChild(document.createElementNS(SVG, "path"));
    path.setAttribute("d", y.map((value, at) => (value === null ? "" : step(value, at))).join(""));
    path.style.stroke = `var(${line.color})`;
  }
  return svg;
}
