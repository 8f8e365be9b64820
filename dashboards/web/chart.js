// Plotly, in this page's style. Only SVG traces are used: a machine with no WebGL shows them all.

const INK = "#17212e",
  BLUE = "#1f5fd6",
  PALE = "#a9c4f5",
  GREY = "#a6b1bf",
  AMBER = "#d98e04",
  RED = "#cf3b2e";
const SERIES = [BLUE, AMBER, "#188a5b", "#8b4fd1", "#0f9bb3", RED, "#7a8699", "#c2458f"];
const FAST_TO_SLOW = ["#123f94", "#2f73e0", "#7fabf0", "#c3d7f7", "#edf2fa"];
const FONT = getComputedStyle(document.body).fontFamily;
const MOST_MARKS = 500;
const CROWDED = { tickangle: -40, automargin: true };

// Plotly reads tags and entities in its labels.
const literal = (text) =>
  String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const hover = (...lines) => lines.flat().filter(Boolean).map(literal).join("<br>");
const marks = (name, marker, rest) => ({ type: "scatter", mode: "markers", name, marker, ...rest });
const curve = (name, line, rest) => ({ type: "scatter", mode: "lines", name, line, ...rest });

const stacked = () => matchMedia("(max-width: 900px)").matches; // as in page.css

function thinned(items, most = MOST_MARKS) {
  if (items.length <= most) return items;
  return Array.from({ length: most }, (_, i) => items[Math.floor((i * items.length) / most)]);
}

// A logarithmic axis with round ticks that `text` words.
function logAxis(title, values, text = roundTime) {
  const logs = values.filter((value) => value > 0).map(Math.log10);
  const low = logs.reduce((a, b) => Math.min(a, b), Infinity),
    high = logs.reduce((a, b) => Math.max(a, b), -Infinity);
  const span = high - low;
  let tickvals = [];
  if (span < 0.4) return { title: { text: title }, ...linearTicks(10 ** high, text) };
  const steps = span > 2.2 ? [1] : span > 1.1 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  for (let power = Math.floor(low) - 1; power <= high + 1; power++) {
    tickvals.push(...steps.map((step) => step * 10 ** power));
  }
  tickvals = tickvals.filter(
    (value) => Math.log10(value) > low - 0.3 * span && Math.log10(value) < high + 0.3 * span,
  );
  return {
    title: { text: title },
    type: "log",
    tickvals,
    ticktext: tickvals.map((value) => text(value)),
  };
}

// An axis from zero to a little over `most`.
function linearTicks(most, text = roundTime) {
  const power = 10 ** Math.floor(Math.log10(most / 5));
  const step = power * ([1, 2, 5].find((each) => most / (each * power) <= 6) ?? 10);
  const tickvals = Array.from({ length: 8 }, (_, i) => i * step);
  return {
    tickvals,
    ticktext: tickvals.map((value) => (value ? text(value) : "0")),
    range: [0, 1.1 * most],
  };
}

// An axis with one place per label. Places are numbers, for two labels may read alike.
function labelAxis(labels, most = 46) {
  const ticktext = labels.map((label) => literal(shortened(String(label), most)));
  return { tickvals: labels.map((_, i) => i), ticktext, showgrid: false, fixedrange: true };
}
const rowAxis = (labels) => ({
  ...labelAxis(labels, stacked() ? 22 : 46),
  range: [labels.length - 0.5, -0.5],
});

function labelWidth({ ticktext = ["100%"], title }) {
  const pen = (labelWidth.pen ??= element("canvas").getContext("2d"));
  pen.font = `12px ${FONT}`;
  return Math.max(...ticktext.map((text) => pen.measureText(text).width)) + (title?.text ? 40 : 12);
}

function parts(id) {
  const figure = byId(id);
  if (!figure.querySelector(".plot"))
    figure.append(element("div.plot"), element("p.nothing"), element("p.caption"));
  return [".plot", ".nothing", ":scope > .caption"].map((selector) =>
    figure.querySelector(selector),
  );
}

function noChart(id, reason) {
  const [plot, nothing, caption] = parts(id);
  waiting.delete(id);
  plot.signature = null;
  [plot.hidden, nothing.hidden, nothing.textContent, caption.textContent] = [
    true,
    false,
    reason,
    "",
  ];
}

// Charts are drawn one to a task, so that the page answers while it fills.
const waiting = new Map();

function drawNext() {
  const [id, draw] = waiting.entries().next().value ?? [];
  waiting.delete(id);
  if (waiting.size) setTimeout(drawNext);
  draw?.();
  document.body.ariaBusy = String(waiting.size > 0);
}

const sizeOf = (plot) => `${plot.clientWidth} ${plot.clientHeight}`;
const resizer = new ResizeObserver((changes) => {
  for (const { target: plot } of changes) {
    if (!plot.clientWidth || sizeOf(plot) === plot.drawn) continue;
    plot.drawn = sizeOf(plot);
    Plotly.Plots.resize(plot);
  }
});

// A click on a point calls `onclick` with its `customdata`. Zoom lasts while `subject` is the same.
function chart(
  id,
  traces,
  { xaxis, yaxis, height = 330, caption = "", onclick, subject = id, margin, ...rest },
) {
  const [plot, nothing, below] = parts(id);
  [plot.hidden, nothing.hidden, below.textContent, plot.style.height] = [
    false,
    true,
    caption,
    `${height}px`,
  ];
  const axis = (given) => ({
    gridcolor: "#edf0f5",
    zeroline: false,
    tickangle: 0,
    ticklabeloverflow: "allow",
    ticks: "",
    ticklabelstandoff: 5,
    ...given,
    title: { text: given.title?.text ?? "", font: { size: 12 }, standoff: 8 },
  });
  const layout = {
    font: { family: FONT, size: 12, color: "#475568" },
    // Plotly's automatic margins would draw each chart twice.
    margin: {
      l: Math.min(labelWidth(yaxis), plot.clientWidth / 2),
      r: 22,
      t: 42,
      b: xaxis.title?.text ? 46 : 26,
      ...margin,
    },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: INK, bordercolor: INK, font: { color: "#fff" }, align: "left" },
    hovermode: "closest",
    autosize: true,
    uirevision: subject,
    xaxis: axis(xaxis),
    yaxis: axis(yaxis),
    ...rest,
  };
  const config = {
    displaylogo: false,
    showTips: false,
    modeBarButtons: [["toImage", "resetScale2d"]],
  };
  const signature = JSON.stringify([traces, layout, height]);
  if (plot.signature === signature) return;
  plot.signature = signature;
  if (!waiting.size) plotlyLoaded.then(() => setTimeout(drawNext));
  document.body.ariaBusy = "true";
  waiting.set(id, () => {
    Plotly.react(
      plot,
      traces.map((trace) => ({ hoverinfo: trace.hovertext ? "text" : "skip", ...trace })),
      layout,
      config,
    );
    plot.drawn ??= sizeOf(plot);
    resizer.observe(plot);
    plot.removeAllListeners("plotly_click");
    plot.on(
      "plotly_click",
      ({ points: [point] }) => known(point.customdata) && onclick?.(point.customdata),
    );
  });
}
