// What did I gain?

const MOST_BARS = 12;
const perRun = (study, time) => (known(study[time]) ? study.launches * study[time] : null);
const verdictColumn = badgeColumn("Verdict", (study) => [
  study.state,
  ...(study.replayed ? ["replayed"] : []),
]);
const dispatchColumn = {
  label: "Dispatch",
  wrap: true,
  value: (study) => study.dispatch,
  cell: (study) => link(study.label, () => pickStudy(study.key, "why"), study.dispatch),
};

// A scope is one card at one size: the studies whose times add up to one run of the program.
function scopes(studies) {
  const found = new Map();
  for (const study of studies) {
    for (const size of study.sizes) {
      const label = size === "static" ? study.place : `${study.place} · ${size}`;
      if (!found.has(label))
        found.set(label, { label, size, card: study.card, target: study.target, studies: [] });
      found.get(label).studies.push(study);
    }
  }
  const timed = (scope) => scope.studies.some((study) => known(study.after_us));
  return [...found.values()].sort((a, b) => timed(b) - timed(a));
}

function gainTiles(run, scope, timed) {
  const same = (row) => ["target", "card", "size"].every((name) => row[name] === scope[name]);
  const [before, after] = ["before_us", "after_us"].map((time) =>
    sum(timed.map((study) => perRun(study, time))),
  );
  const states = scope.studies.map((study) => study.state);
  const tally = (state) => states.filter((each) => each === state).length;
  const change = (from, to) => `${duration(from)} → ${duration(to)}`;
  const within = (row) =>
    known(row.speedup_low) ? `95% interval ${interval(row.speedup_low, row.speedup_high)}` : "";
  const tiles = run.whole
    .filter(same)
    .slice(0, 2)
    .map((row) =>
      tile(
        `Whole program, ${row.driver}`,
        factor(row.speedup),
        within(row),
        change(row.untuned_us, row.tuned_us),
      ),
    );
  const doubts = [
    timed.some((study) => study.replayed) && ", replayed",
    tally("unconfirmed") && ", unconfirmed",
  ]
    .filter(Boolean)
    .join("");
  if (timed.length === 1) {
    const [study] = timed,
      detail = study.state === "faster" ? within(study) : "";
    tiles.push(
      tile(
        `Best against baseline${doubts}`,
        factor(study.speedup ?? before / after),
        detail,
        change(study.before_us, study.after_us),
      ),
    );
  } else if (timed.length) {
    const detail = `timed alone, ${run.has_launches ? "over all launches" : "each counted once"}`;
    tiles.push(
      tile(
        `Sum of ${timed.length} dispatches${doubts}`,
        factor(before / after),
        detail,
        change(before, after),
      ),
    );
  } else {
    tiles.push(tile("Speed-up", "Not measured", "no baseline has a time here"));
  }
  const compared = scope.studies.filter((study) => known(study.library_us));
  if (compared.length) {
    const [theirs, ours] = ["library_us", "after_us"].map((time) =>
      sum(compared.map((study) => perRun(study, time))),
    );
    const [study] = compared,
      alone = compared.length === 1;
    tiles.push(
      tile(
        `Best against ${study.library}`,
        factor(alone ? study.vs_library : theirs / ours),
        alone
          ? `95% interval ${interval(study.vs_library_low, study.vs_library_high)}`
          : `over ${compared.length} plain matmuls`,
        change(theirs, ours),
      ),
    );
  }
  const others = distinct(states)
    .filter((state) => state !== "faster")
    .map((state) => `${tally(state)} ${state}`);
  const trials = sum(scope.studies.map((study) => study.trials));
  const failed = sum(scope.studies.map((study) => study.failed));
  return [
    ...tiles,
    tile("Faster than the baseline", `${tally("faster")} of ${states.length}`, others.join(", ")),
    tile("Trials", count(trials), failed ? `${count(failed)} failed` : "none failed"),
  ];
}

function gainCharts(timed) {
  byId("gain-times").parentElement.hidden = !timed.length;
  if (!timed.length) return;
  const shown = timed.slice(0, MOST_BARS),
    places = shown.map((_, i) => i);
  const common = {
    height: 96 + 27 * Math.max(shown.length, 2),
    onclick: (key) => pickStudy(key, "why"),
  };
  const customdata = shown.map((study) => study.key),
    yaxis = rowAxis(shown.map((study) => study.label));
  const bars = (name, time, color) => ({
    type: "bar",
    orientation: "h",
    name,
    y: places,
    x: shown.map((study) => perRun(study, time)),
    marker: { color },
    customdata,
    hovertext: shown.map((s) =>
      hover(
        s.dispatch,
        `${name}: ${plural(s.launches, "launch", "launches")} of ${duration(s[time])}`,
      ),
    ),
  });
  const open = shown.some((study) => study.state === "unconfirmed");
  const traces = [
    bars("Baseline", "before_us", GREY),
    bars(open ? "Best so far" : "Tuned", "after_us", open ? PALE : BLUE),
  ];
  chart("gain-times", traces, {
    ...common,
    yaxis,
    bargap: 0.28,
    xaxis: linearTicks(Math.max(...traces.flatMap((trace) => trace.x))),
    caption:
      timed.length > shown.length
        ? `The ${shown.length} longest of ${timed.length}. The table has them all.`
        : "",
  });
  const ratios = shown.map((study) => study.speedup ?? study.before_us / study.after_us);
  const highs = shown.map((study, i) => study.speedup_high ?? ratios[i]);
  const color = shown.map((study) => ({ faster: BLUE, same: GREY })[study.state] ?? PALE);
  const error_x = {
    array: highs.map((high, i) => high - ratios[i]),
    color: BLUE,
    thickness: 1.5,
    width: 4,
    arrayminus: shown.map((study, i) => ratios[i] - (study.speedup_low ?? ratios[i])),
  };
  const hovertext = shown.map((s, i) =>
    hover(s.dispatch, `${factor(ratios[i])} ${s.state}`, interval(s.speedup_low, s.speedup_high)),
  );
  const annotations = shown.map((study, i) => ({
    x: Math.log10(highs[i]),
    y: i,
    xanchor: "left",
    xshift: 7,
    showarrow: false,
    text:
      study.state === "same" ? "same" : factor(ratios[i]) + (study.state === "faster" ? "" : "?"),
  }));
  const reach = Math.log10(Math.max(3, ...highs));
  chart(
    "gain-ratios",
    [marks("", { color, size: 7 }, { x: ratios, y: places, error_x, hovertext, customdata })],
    {
      ...common,
      annotations,
      yaxis: { ...yaxis, showticklabels: stacked(), showgrid: true },
      margin: stacked() ? {} : { l: 4 },
      xaxis: {
        ...logAxis("", [1, 10 ** reach], (value) => `${value}×`),
        range: [-0.06 * reach, 1.22 * reach],
      },
      shapes: [
        {
          type: "line",
          x0: 1,
          x1: 1,
          y0: 0,
          y1: 1,
          yref: "paper",
          layer: "below",
          line: { color: GREY, width: 1 },
        },
      ],
      caption: open ? "A figure with ? comes from the search alone, and is partly luck." : "",
    },
  );
}

function showGains(run, scope) {
  const timed = scope.studies.filter((study) => known(study.before_us) && known(study.after_us));
  timed.sort((a, b) => perRun(b, "before_us") - perRun(a, "before_us"));
  const total = sum(timed.map((study) => perRun(study, "before_us")));
  const won = (name) => (study) => (study.state === "faster" ? study[name] : null);
  fill(byId("gain-tiles"), scope.studies.length ? gainTiles(run, scope, timed) : []);
  gainCharts(timed);
  table(
    "gain-table",
    [
      dispatchColumn,
      meterColumn("Share", (study) =>
        timed.length > 1 && known(study.before_us) ? perRun(study, "before_us") / total : null,
      ),
      numberColumn("Launches", (study) => (run.has_launches ? study.launches : null)),
      timeColumn("Baseline", (study) => study.before_us),
      timeColumn("Best", (study) => study.after_us),
      numberColumn("Speed-up", won("speedup"), factor),
      {
        ...numberColumn("95% interval", won("speedup_low"), factor),
        cell: (study) => interval(won("speedup_low")(study), study.speedup_high),
      },
      ...(scope.studies.some((study) => known(study.library_us))
        ? [
            timeColumn("Vendor's BLAS", (study) => study.library_us),
            numberColumn("Best against it", (study) => study.vs_library, factor),
          ]
        : []),
      verdictColumn,
      {
        ...numberColumn("Trial", (study) => study.best),
        cell: (study) => trialLink(study.key, study.best),
      },
      {
        label: "Note",
        wrap: true,
        value: (study) => (study.state === "unconfirmed" ? "" : shortened(study.note, 300)),
      },
    ],
    scope.studies,
    {
      sort: "Share",
      descending: true,
      example: "matmul share>5%",
      empty: "This run has no study: nothing has started yet, or no dispatch can be tuned.",
      caption:
        timed.length > 1
          ? "Times are for one launch. Share is of the baselines' summed time." +
            (run.has_launches
              ? ""
              : " This run did not record launches, so each dispatch counts once.") +
            (run.whole.length
              ? " The whole program was timed by the last export."
              : " To time the whole program too, run tilefarm export.")
          : "",
    },
  );
  table(
    "whole-table",
    [
      ...["Card", "Size", "Driver"].map((label) => ({
        label,
        value: (row) => row[label.toLowerCase()],
      })),
      timeColumn("Untuned", (row) => row.untuned_us),
      timeColumn("Tuned", (row) => row.tuned_us),
      numberColumn("Speed-up", (row) => row.speedup, factor),
      {
        label: "95% interval",
        number: true,
        value: (row) => interval(row.speedup_low, row.speedup_high),
      },
    ],
    run.whole.length > 2 ? run.whole : [],
  );
}
