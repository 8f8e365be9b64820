// What changed? A side is one card of one run.

function sidesOf(run) {
  const of = (source, prefix) =>
    distinct(source.studies.map((study) => study.place)).map((place) => ({
      label: prefix + place,
      place,
      studies: source.studies.filter((study) => study.place === place),
    }));
  return run.against
    ? [...of(run.against, `Earlier: ${run.against.folder} · `), ...of(run, `${run.folder} · `)]
    : of(run, "");
}

// One row for each dispatch and size of either side.
function paired(a, b) {
  const rows = new Map();
  for (const [side, { studies }] of Object.entries({ a, b })) {
    for (const study of studies) {
      for (const size of study.sizes) {
        const key = JSON.stringify([study.dispatch, size]);
        rows.set(key, {
          dispatch: study.dispatch,
          label: study.label,
          size,
          ...rows.get(key),
          [side]: study,
        });
      }
    }
  }
  const speed = (row) =>
    row.a?.after_us && row.b?.after_us ? row.a.after_us / row.b.after_us : null;
  return [...rows.values()].map((row) => ({ ...row, ratio: speed(row) }));
}

function caveats({ a, b, ratio }) {
  if (!a || !b) return [a ? "only in A" : "only in B"];
  if (!known(ratio)) return ["untimed"];
  return [
    (a.replayed || b.replayed) && "replayed",
    [a.state, b.state].includes("unconfirmed") && "unconfirmed",
  ].filter(Boolean);
}

function differences(a, b) {
  if (!a || !b) return "";
  const names = distinct([...Object.keys(a), ...Object.keys(b)]).filter(
    (name) => a[name] !== b[name],
  );
  const shown = names.includes("template") ? ["template"] : names;
  return shown.map((name) => `${name}: ${a[name] ?? "none"} → ${b[name] ?? "none"}`).join(", ");
}

function changeChart(both) {
  byId("change-times").hidden = !both.length;
  if (!both.length) return;
  const cost = (row) => Math.max(perRun(row.a, "after_us"), perRun(row.b, "after_us"));
  const shown = [...both].sort((p, q) => cost(q) - cost(p)).slice(0, MOST_BARS);
  const sized = distinct(both.map((row) => row.size)).length > 1;
  const points = (side, marker) =>
    marks(side.toUpperCase(), marker, {
      x: shown.map((row) => row[side].after_us),
      y: shown.map((_, i) => i),
      hovertext: shown.map((row) =>
        hover(
          row.dispatch,
          row.size,
          `${side.toUpperCase()}: ${duration(row[side].after_us)}`,
          settings(row[side].config),
        ),
      ),
    });
  const stems = curve(
    "",
    { color: "#cbd4df", width: 3 },
    {
      x: shown.flatMap((row) => [row.a.after_us, row.b.after_us, null]),
      y: shown.flatMap((_, i) => [i, i, null]),
      showlegend: false,
    },
  );
  chart(
    "change-times",
    [
      stems,
      points("a", { color: "#7a8699", size: 11 }),
      points("b", { color: BLUE, size: 10, symbol: "diamond" }),
    ],
    {
      height: 96 + 27 * Math.max(shown.length, 2),
      xaxis: logAxis("", stems.x),
      subject: byId("side-a").value + byId("side-b").value,
      yaxis: {
        ...rowAxis(shown.map((row) => (sized ? `${row.size} · ${row.label}` : row.label))),
        showgrid: true,
      },
      caption: both.length > shown.length ? `The ${shown.length} longest of ${both.length}.` : "",
    },
  );
}

function showVerdicts({ against, shorten }) {
  const text = (label, wrap = true) => ({ label, wrap, value: (row) => row[label.toLowerCase()] });
  table(
    "verdict-table",
    [
      { ...text("Dispatch"), cell: (row) => shorten(row.dispatch) },
      { ...text("Size"), value: (row) => (row.size === "static" ? "" : row.size) },
      {
        ...text("Card"),
        value: (row) => (against.kernels.some(({ card }) => card !== row.card) ? row.card : ""),
      },
      text("Kernel", false),
      timeColumn("Earlier", (row) => row.before_us),
      timeColumn("Now", (row) => row.after_us),
      numberColumn("Time", (row) => row.ratio, factor),
      {
        ...numberColumn("Interval", (row) => row.ratio_low, factor),
        cell: (row) => interval(row.ratio_low, row.ratio_high),
      },
      badgeColumn("Verdict", (row) => [row.verdict]),
      text("Note"),
    ],
    against?.kernels ?? [],
    {
      sort: "Time",
      descending: true,
      example: "verdict=slower",
      caption: "These are the verdicts of tilefarm compare.",
    },
  );
  table(
    "difference-table",
    ["What", "Before", "After"].map((label) => text(label)),
    against?.differences ?? [],
  );
}

function showChanges(run) {
  const sides = sidesOf(run),
    labelled = (some) => some.map(({ label }) => [label, label]);
  const chosen = (id, options) => {
    const label = offer(byId(id), sides.length > 1 ? labelled(options) : []);
    return sides.find((side) => side.label === label);
  };
  const a = chosen("side-a", sides);
  // The same card in the other run is the likeliest partner.
  const b = chosen(
    "side-b",
    sides
      .filter((side) => side !== a)
      .sort((p, q) => (q.place === a?.place) - (p.place === a?.place)),
  );
  const rows = b ? paired(a, b) : [],
    both = rows.filter((row) => known(row.ratio));
  const mean = Math.exp(sum(both.map((row) => Math.log(row.ratio))) / both.length);
  const ranked = [...both].sort((p, q) => p.ratio - q.ratio);
  const extreme = (label, row) =>
    tile(
      label,
      factor(row.ratio),
      row.label,
      `${duration(row.a.after_us)} → ${duration(row.b.after_us)}`,
    );
  const doubts = distinct(both.flatMap(caveats));
  fill(
    byId("change-tiles"),
    both.length > 0 &&
      tile(
        ["B's speed over A's", ...doubts].join(", "),
        factor(mean),
        both.length > 1 ? `the geometric mean of ${both.length} pairs` : "",
      ),
    both.length > 1
      ? [extreme("Best for B", ranked.at(-1)), extreme("Worst for B", ranked[0])]
      : [],
  );
  changeChart(both);
  table(
    "change-table",
    [
      {
        label: "Dispatch",
        wrap: true,
        value: (row) => row.dispatch,
        cell: (row) => element("span", { title: row.dispatch }, row.label),
      },
      { label: "Size", wrap: true, value: (row) => (row.size === "static" ? "" : row.size) },
      timeColumn("A baseline", (row) => row.a?.before_us),
      timeColumn("B baseline", (row) => row.b?.before_us),
      timeColumn("A best", (row) => row.a?.after_us),
      timeColumn("B best", (row) => row.b?.after_us),
      numberColumn("Speed", (row) => row.ratio, factor),
      badgeColumn("Note", caveats),
      {
        label: "Best config",
        wrap: true,
        value: (row) => differences(row.a?.config, row.b?.config),
      },
    ],
    rows,
    {
      sort: "Speed",
      example: "speed<1",
      empty:
        "Nothing to compare: this run has one card at most. Add --against DIR to put another run beside it.",
      caption: "The two sides were not timed in turns, so these ratios have no interval.",
    },
  );
  showVerdicts(run);
}
