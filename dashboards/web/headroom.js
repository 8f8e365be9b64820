// Is more to be had?

const floorOf = (study) => (study.roofline ? study.roofline * study.time_us : null);

function showProgress(study, search) {
  if (!study.searched)
    return noChart(
      "progress",
      "This run is a benchmark: it timed given configs, and did not search.",
    );
  if (!search.records.length) return noChart("progress", whyNoTimes(study));
  const timed = search.rows.filter((row) => known(row.time_us)),
    shown = thinned(timed);
  const records = [...search.records, [search.total, search.records.at(-1)[1]]];
  const level = (name, time, color, dash) =>
    known(time)
      ? [curve(name, { color, dash, width: 1.5 }, { x: [1, search.total], y: [time, time] })]
      : [];
  const traces = [
    marks(
      study.replayed ? "Replayed trial" : "Trial",
      { color: PALE, size: 6 },
      trialPoints(search, shown, (row) => row.position),
    ),
    curve(
      "Best so far",
      { color: BLUE, width: 2.5, shape: "hv" },
      { x: records.map(([x]) => x), y: records.map(([, y]) => y) },
    ),
    ...level("Baseline", search.baseline?.time_us, INK, "dash"),
    ...level("Roofline", floorOf(study), AMBER, "dot"),
  ];
  chart("progress", traces, {
    height: 360,
    subject: study.key,
    onclick: (trial) => openTrial(study.key, trial),
    xaxis: { title: { text: "Trials" }, ...(search.total < 10 && { dtick: 1 }) },
    yaxis: logAxis(
      "",
      traces.flatMap((trace) => trace.y),
    ),
    caption: `${sampled(shown, timed)}Click a point to open its trial.`,
  });
}

function showRoofline(run, scope, chosen) {
  const limits = run.limits[scope.card];
  const timed = scope.studies.filter((study) => study.after_us && study.before_us);
  const shown = timed.filter((study) => study.flops && study.bytes);
  const absence = !limits
    ? "this card's limits were not measured"
    : !shown.length && "nothing timed here has a count of its operations and bytes";
  fill(byId("no-roofline"), absence && `There is no roofline: ${absence}.`);
  byId("roofline").hidden = Boolean(absence);
  if (absence) return;
  const intensity = (study) => study.flops / study.bytes;
  const rate = (study, time) => study.flops / study[time] / 1e3;
  const units = distinct(shown.map((study) => study.unit)).filter((unit) => limits[unit]);
  const streams = Object.entries({ copy: "memory", cached: "cache" }).filter(
    ([name]) => limits[name],
  );
  const peak = Math.max(...units.map((unit) => limits[unit])),
    widest = Math.max(...streams.map(([name]) => limits[name]));
  const left = Math.min(...shown.map(intensity), peak / widest) / 2;
  const right = Math.max(...shown.map(intensity), peak / limits.copy) * 2;
  const roof = (name, dash, x, y) =>
    curve(
      name,
      { color: AMBER, width: 1.5, dash },
      { x, y: y.map((value) => value / 1e9), showlegend: false },
    );
  const roofs = [
    ...streams.map(([name, label]) =>
      roof(
        `${label} ${digits(limits[name] / 1e9)} GB/s`,
        name === "copy" ? "solid" : "dot",
        [left, peak / limits[name]],
        [left * limits[name], peak],
      ),
    ),
    ...units.map((unit) =>
      roof(
        `${unit} ${digits(limits[unit] / 1e9)} GFLOP/s`,
        "solid",
        [limits[unit] / widest, right],
        [limits[unit], limits[unit]],
      ),
    ),
  ];
  const annotations = roofs.map(({ name, x, y }) => {
    const flat = y[0] === y[1],
      along = (ends) => Math.log10(ends[0]) + (flat ? 1 : 0.5) * Math.log10(ends[1] / ends[0]);
    const side = { xanchor: "right", yanchor: "bottom" };
    return {
      text: name,
      x: along(x),
      y: along(y),
      showarrow: false,
      font: { color: "#9a6400", size: 11 },
      ...side,
    };
  });
  const points = (name, time, marker) =>
    marks(
      name,
      { size: shown.map((study) => (study === chosen ? 14 : 8)), opacity: 1, ...marker },
      {
        x: shown.map(intensity),
        y: shown.map((study) => rate(study, time)),
        customdata: shown.map((study) => study.key),
        hovertext: shown.map((study) =>
          hover(
            study.dispatch,
            `${name}: ${duration(study[time])}, ${digits(rate(study, time))} GFLOP/s`,
          ),
        ),
      },
    );
  const traces = [
    ...roofs,
    curve(
      "",
      { color: "#cbd4df", width: 1 },
      {
        x: shown.flatMap((study) => [intensity(study), intensity(study), null]),
        showlegend: false,
        y: shown.flatMap((study) => [rate(study, "before_us"), rate(study, "after_us"), null]),
      },
    ),
    points("Baseline", "before_us", { color: "#fff", line: { color: "#7a8699", width: 1.5 } }),
    points(
      shown.some((study) => study.state === "unconfirmed") ? "Best so far" : "Winner",
      "after_us",
      { color: BLUE },
    ),
  ];
  const absent = timed.length - shown.length;
  chart("roofline", traces, {
    height: 360,
    annotations,
    subject: scope.label,
    onclick: pickStudy,
    xaxis: logAxis("Operations per byte", [left, right], digits),
    yaxis: logAxis(
      "GFLOP/s",
      traces.flatMap((trace) => trace.y),
      digits,
    ),
    caption: `The large points are the chosen study.${absent ? ` Not drawn: ${absent} with no arithmetic.` : ""}`,
  });
}

function showHeadroom(run, scope, chosen) {
  showRoofline(run, scope, chosen);
  table(
    "headroom-table",
    [
      {
        ...dispatchColumn,
        cell: (study) => link(study.label, () => pickStudy(study.key, "headroom"), study.dispatch),
      },
      timeColumn("Best", (study) => study.after_us),
      meterColumn("Of roofline", (study) => study.roofline),
      { label: "Bound", value: (study) => study.bound },
      timeColumn("Left", (study) =>
        study.roofline ? study.launches * Math.max(0, study.time_us - floorOf(study)) : null,
      ),
      numberColumn("GB/s", (study) => study.gb_per_s, digits),
      numberColumn("GFLOP/s", (study) => 1000 * study.tflop_per_s || null, digits),
      numberColumn("Trials", (study) => study.trials),
      numberColumn("Since best", (study) => study.since_best),
      { label: "Stopped", wrap: true, value: (study) => study.stopped },
    ],
    scope.studies.filter((study) => known(study.after_us)),
    {
      sort: "Left",
      descending: true,
      example: "bound=memory",
      caption:
        (chosen.searched
          ? "Since best counts the trials after the fastest one: where it is small, the search was still gaining."
          : "") +
        (scope.studies.some(floorOf)
          ? " Left is the time above the roofline, over all launches."
          : ""),
    },
  );
}
