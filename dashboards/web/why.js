// Why does it win?

const LEAST_ROWS = 3;
const STUDY_CHARTS = ["importance", "heat", "parallel", "resource", "spills"];
function showWinner(study) {
  const outcome = {
    faster: `takes ${duration(study.after_us)}, against the baseline's ${duration(study.before_us)}${study.replayed ? "" : ", in the finals"}.`,
    same: `is the baseline, at ${duration(study.after_us)}. No candidate was shown to be faster.`,
    unopposed: `takes ${duration(study.after_us)} in the finals. It had no baseline to beat: ${shortened(study.note, 300)}`,
    unconfirmed: `leads the search at ${duration(study.after_us)}. It has not met the baseline in finals.`,
  }[study.state];
  const words = outcome
    ? ["Trial ", trialLink(study.key, study.best), ` ${outcome}`]
    : [whyNoTimes(study)];
  fill(
    byId("winner"),
    element("p", {}, verdictColumn.cell(study), " ", words),
    outcome && chips(settings(study.config)),
  );
}

// `view` has a study, its search, its timed `rows` of one template, fastest first, and the
// parameters that vary among them, most important first.
function showImportance({ shares, rows }) {
  if (!shares.length)
    return noChart("importance", "Too few timed trials, or too little varied, to say.");
  const bars = {
    type: "bar",
    orientation: "h",
    y: shares.map((_, i) => i),
    x: shares.map(([, share]) => share),
    marker: { color: BLUE },
  };
  chart(
    "importance",
    [{ ...bars, text: bars.x.map(percent), textposition: "outside", cliponaxis: false }],
    {
      yaxis: rowAxis(shares.map(([name]) => name)),
      xaxis: { tickformat: ".0%", range: [0, Math.max(0.1, 1.12 * bars.x[0])] },
      height: Math.max(330, 20 * shares.length),
      margin: { t: 18 },
      bargap: shares.length < 5 ? 0.6 : 0.3,
      caption: `The share of the variance in log time that each parameter explains alone, over ${plural(rows.length, "trial")}.`,
    },
  );
}

function showHeat({ study, rows, varied }) {
  const options = varied.length > 1 ? varied.map(({ name }) => [name, name]) : [];
  const across = offer(byId("heat-x"), options);
  const up = offer(
    byId("heat-y"),
    options.filter(([name]) => name !== across),
  );
  if (!options.length)
    return noChart("heat", "Fewer than two parameters vary among the timed trials.");
  const [x, y] = [across, up].map((name) => varied.find((parameter) => parameter.name === name));
  const cells = y.used.map(() => x.used.map(() => null));
  for (const row of rows) {
    const [i, j] = [y.place(row), x.place(row)];
    if (known(i) && known(j)) (cells[i][j] ??= { row, trials: 0 }).trials++;
  }
  const each = (read, absent = null) =>
    cells.map((line) => line.map((cell) => (cell ? read(cell) : absent)));
  const roomy = x.used.length <= 8 && y.used.length <= 12;
  const { tickvals, ticktext } = logAxis("", each(({ row }) => row.time_us).flat());
  const heat = {
    type: "heatmap",
    z: each(({ row }) => Math.log10(row.time_us)),
    customdata: each(({ row }) => row.trial),
    hovertext: each(
      ({ row, trials }) =>
        hover(`Trial ${row.trial}: ${duration(row.time_us)}`, `the best of ${count(trials)}`),
      "",
    ),
    ...(roomy && {
      text: each(({ row }) => duration(row.time_us), ""),
      texttemplate: "%{text}",
      textfont: { size: 11 },
    }),
    colorscale: FAST_TO_SLOW.map((color, i) => [i / (FAST_TO_SLOW.length - 1), color]),
    xgap: 2,
    ygap: 2,
    hoverongaps: false,
    showscale: !roomy,
    colorbar: { thickness: 10, outlinewidth: 0, tickvals: tickvals.map(Math.log10), ticktext },
  };
  const axis = (parameter) => ({
    ...labelAxis(parameter.used, 16),
    title: { text: literal(parameter.name) },
  });
  chart("heat", [heat], {
    xaxis: { ...axis(x), ...(!roomy && CROWDED) },
    yaxis: axis(y),
    margin: { r: 4, t: 8 },
    onclick: (trial) => openTrial(study.key, trial),
    caption: "Each cell has its best time. Darker is faster, and a blank cell has no timed trial.",
  });
}

function showResource(id, { study, search, rows }, resource, absent) {
  const all = resource ? rows.filter((row) => known(resource.value(row))) : [],
    shown = thinned(all);
  if (!all.length) return noChart(id, absent);
  const special = (name, row, marker) =>
    known(row?.time_us) && known(resource.value(row))
      ? [marks(name, marker, trialPoints(search, [row], resource.value))]
      : [];
  const traces = [
    marks("Trial", { color: PALE, size: 7 }, trialPoints(search, shown, resource.value)),
    ...special("Baseline", search.baseline, { color: INK, size: 10, symbol: "diamond" }),
    ...special(
      study.state === "unconfirmed" ? "Leader" : "Winner",
      search.rows.find((row) => row.trial === study.best && !row.baseline),
      { color: AMBER, size: 14, symbol: "star" },
    ),
  ];
  chart(id, traces, {
    height: 290,
    subject: study.key + resource.name,
    onclick: (trial) => openTrial(study.key, trial),
    caption: sampled(shown, all),
    xaxis: { title: { text: literal(resource.name) } },
    yaxis: logAxis(
      "",
      traces.flatMap((trace) => trace.y),
    ),
  });
}

function showWhy(study, search) {
  showWinner(study);
  showTrials(study, search);
  const timed = search.rows.filter(
    (row) => row.time_us > 0 && search.parameters.some((each) => each.code(row) >= 0),
  );
  timed.sort((a, b) => a.time_us - b.time_us);
  // The template of the fastest trial comes first, for a template's parameters are its own.
  const template = search.parameters.find(({ name }) => name === "template");
  const templates = template ? distinct(timed.map((row) => String(template.value(row)))) : [];
  const family = offer(
    byId("family"),
    templates.length > 1 ? [...templates.map((name) => [name, name]), ["", "all together"]] : [],
  );
  const rows = family ? timed.filter((row) => String(template.value(row)) === family) : timed;
  const shares = Object.entries(search.importance[family] ?? {}).sort((a, b) => b[1] - a[1]),
    shareOf = new Map(shares);
  const varied = search.parameters
    .map(({ name, levels, code, codes: all }) => {
      const seen = new Uint8Array(levels.length + 1);
      for (const row of rows) seen[all[row.index] + 1] = 1;
      const codes = [...levels.keys()].filter((each) => seen[each + 1]);
      const places = new Map(codes.map((each, i) => [each, i]));
      return {
        name,
        used: codes.map((each) => levels[each]),
        place: (row) => places.get(code(row)),
      };
    })
    .filter(({ used }) => used.length > 1)
    .sort((a, b) => (shareOf.get(b.name) ?? 0) - (shareOf.get(a.name) ?? 0));
  for (const id of STUDY_CHARTS) byId(id).hidden = rows.length < LEAST_ROWS;
  fill(
    byId("too-few"),
    rows.length > 0 &&
      rows.length < LEAST_ROWS &&
      `With ${plural(rows.length, "timed trial")}, there is no pattern to draw.`,
  );
  if (rows.length < LEAST_ROWS) return;
  const view = { study, search, rows, shares, varied };
  showImportance(view);
  showHeat(view);
  showParallel(view);
  const named = (wanted) => search.resources.find(({ name }) => name === wanted);
  const names = search.resources.map(({ name }) => name).filter((name) => name !== "spill_bytes");
  names.sort((a, b) => (b === "registers") - (a === "registers"));
  showResource(
    "resource",
    view,
    named(
      offer(
        byId("resource-name"),
        names.map((name) => [name, name]),
      ),
    ),
    "These trials record no registers or shared memory.",
  );
  const spills = named("spill_bytes");
  showResource(
    "spills",
    view,
    spills && rows.some(spills.value) ? spills : null,
    spills ? "None of these trials spills." : "These trials record no spills.",
  );
  for (const id of ["resource", "spills"]) byId(id).hidden = !search.resources.length;
}
