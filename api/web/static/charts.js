// <shoal-chart source version zooms>: draws the plotly figure at `source`, and again whenever `version` changes.
// It fetches nothing until it is near the screen. With `zooms`, dragging across it fetches that range in more detail.

import { ask, rest } from "./server.js";
import { sketch } from "./sketch.js";
import { colour } from "./theme.js";

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: "autosize" };
const AXIS = { gridcolor: "--grid", zeroline: false, automargin: true, exponentformat: "SI", title: { standoff: 6 } };
const TEMPLATE = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "--muted" },
    paper_bgcolor: "--surface",
    plot_bgcolor: "--surface",
    margin: { t: 6, r: 12, b: 24, l: 40 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: { bgcolor: "--surface", bordercolor: "--border", font: { color: "--text" }, namelength: -1 },
    // On a touch screen, a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: { ...AXIS, showgrid: false, showline: true, linecolor: "--border" },
    yaxis: { ...AXIS, fixedrange: true, nticks: 6, ticklabelstandoff: 6, minorloglabels: "complete" },
  },
};

const plotlyAddress = document.querySelector("meta[name=plotly]").content;
let plotlyLoaded = null;

/** Running plotly holds up the page, so that is left until the server has a figure to work on meanwhile. */
function loadPlotly() {
  return (plotlyLoaded ??= new Promise((resolve, reject) => {
    const script = document.createElement("script");
    script.src = plotlyAddress;
    script.onload = resolve;
    script.onerror = () => {
      plotlyLoaded = null;
      reject(new Error("plotly did not load"));
    };
    document.head.append(script);
  }));
}

/** A copy of a figure, with the theme's colours in place of their names. */
function themed(figure) {
  const known = {};
  const fill = (value) => (value.startsWith?.("--") ? (known[value] ??= colour(value)) : value);
  return JSON.parse(JSON.stringify(figure), (key, value) => {
    if (!key.endsWith("color")) return value;
    return Array.isArray(value) ? value.map(fill) : fill(value);
  });
}

class Chart extends HTMLElement {
  static observedAttributes = ["version"];

  #plot = document.createElement("div");
  #figure = null;
  #zoom = null;
  #isNear = false;
  #isStale = true;
  #isLoading = false;

  connectedCallback() {
    if (this.#plot.parentNode) return;
    this.append(this.#plot);
    this.parentNode.addEventListener("change", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(this);
    const approach = (entries) => {
      this.#isNear = entries.at(-1).isIntersecting;
      this.#load();
    };
    new IntersectionObserver(approach, { rootMargin: "200px" }).observe(this);
  }

  attributeChangedCallback() {
    this.#isStale = true;
    this.#load();
  }

  async #load() {
    if (!this.#isNear || !this.#isStale || this.#isLoading) return;
    [this.#isLoading, this.#isStale] = [true, false];
    const address = new URL(this.getAttribute("source"), location.href);
    if (this.#zoom) {
      address.searchParams.set("start", Math.max(0, Math.floor(this.#zoom[0])));
      address.searchParams.set("end", Math.max(0, Math.ceil(this.#zoom[1])));
    }
    try {
      [this.#figure] = await Promise.all([this.#fetchFigure(address), loadPlotly()]);
    } catch {
      this.#isStale = true; // The page's banner tells of the failure.
      await rest();
    }
    this.#isLoading = false;
    await this.draw();
    this.#load();
  }

  async #fetchFigure(address) {
    const figure = JSON.parse(await ask(address));
    if (!window.Plotly) this.replaceChildren(this.#plot, sketch(figure));
    return figure;
  }

  async draw() {
    if (!this.#figure || !this.isConnected) return;
    const { data, layout } = themed({ ...this.#figure, layout: { ...this.#figure.layout, template: TEMPLATE } });
    Object.assign(layout, { width: this.clientWidth, height: this.clientHeight, uirevision: "kept" });
    // More labels than this would be turned on their side.
    layout.template.layout.xaxis.nticks = this.clientWidth < 450 ? 4 : 7;
    if (this.#zoom) layout.xaxis.range = [...this.#zoom];
    if (this.parentNode.querySelector("[name=log]")?.checked) layout.yaxis.type = "log";
    const isFirst = !this.#plot.data;
    await window.Plotly.react(this.#plot, data, layout, CONFIG);
    this.querySelector(".sketch")?.remove();
    if (isFirst && this.hasAttribute("zooms")) this.#plot.on("plotly_relayout", () => this.#zoomed());
  }

  #zoomed() {
    const { autorange, range } = this.#plot.layout.xaxis;
    this.#zoom = autorange ? null : [...range];
    this.attributeChangedCallback();
  }
}

customElements.define("shoal-chart", Chart);

// Whichever page comes first puts plotly in the browser's cache, without running it.
if (!sessionStorage.getItem(plotlyAddress)) {
  fetch(plotlyAddress, { priority: "low" })
    .then((reply) => reply.blob())
    .then(() => sessionStorage.setItem(plotlyAddress, "fetched"))
    .catch(() => {}); // The first chart asks for it again.
}

document.addEventListener("themechange", () => {
  for (const chart of document.querySelectorAll("shoal-chart")) chart.draw();
});
