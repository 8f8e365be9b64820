// Why does it win?

const LEAST_ROWS = 3,
  MOST_LINES = 200;
const CROWDED = { tickangle: -40, automargin: true };
const STUDY_CHARTS = ["importance", "heat", "parallel", "resource", "spills"];
const sampled = (shown, all) =>
  shown.length < all.length
    ? `${count(shown.length)} of ${count(all.length)} timed trials are drawn. `
    : "";

function numbers([type, base64]) {
  const text = atob(base64),
    bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new { int8: Int8Array, int16: Int16Array, int32: Int32Array, float64: Float64Array }[type](
    bytes.buffer,
  );
}

// A study's document, with its trials as rows. Each of `parameters`, `resources` and `metrics`
// is a list of columns that read a row.
function unpack(found) {
  const coded = ([name, levels, packed]) => {
    const codes = numbers(packed);
    return {
      name,
      levels,
      codes,
      code: (row) => codes[row.index],
      value: (row) => levels[codes[row.index]],
    };
  };
  const plain = ([name, packed]) => {
    const values = numbers(packed);
    return {
      name,
      value: (row) => (Number.isFinite(values[row.index]) ? values[row.index] : null),
    };
  };
  const [status, device] = found.labels.map(coded),
    positions = numbers(found.position),
    time = plain(["time", found.time_us]);
  const rows = found.trial.map((trial, index) => {
    const at = { index },
      baseline = found.baselines.includes(trial);
    return {
      trial,
      index,
      baseline,
      position: positions[index],
      time_us: time.value(at),
      status: status.value(at),
      device: device.value(at),
    };
  });
  const columns = {
    parameters: found.parameters.map(coded),
    resources: found.resources.map(plain),
    metrics: found.metrics.map(plain),
  };
  return {
    ...found,
    ...columns,
    rows,
    devices: device.levels,
    baseline: rows.find((row) => row.baseline),
  };
}

const valuesOf = (columns, row) =>
  Object.fromEntries(
    columns.map((column) => [column.name, column.value(row)]).filter(([, value]) => known(value)),
  );
const trialHover = (search, row) =>
  hover(
    `Trial ${row.trial}${row.baseline ? ", the baseline" : ""}: ${duration(row.time_us)}`,
    settings(valuesOf(search.parameters, row)),
  );
const trialPoints = (search, rows, x) => ({
  x: rows.map(x),
  y: rows.map((row) => row.time_us),
  customdata: rows.map((row) => row.trial),
  hovertext: rows.map((row) => trialHover(search, row)),
});

function whyNoTimes(study) {
  if (!study.trials) return "No trial has finished yet.";
  return study.state === "untimed"
    ? "This target had no device, so nothing was timed."
    : "No trial has a time. See what failed, below.";
}

function showWinner(study) {
  const outcome = {
    faster: `takes ${duration(study.after_us)}, against the baseline's ${duration(study.before_us)}${study.replayed ? "" : ", in the finals"}.`,
    same: `is the baseline, at ${duration(study.after_us)}. No candidate was shown to be faster.`,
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

function showParallel({ study, search, rows, varied }) {
  if (!varied.length) return noChart("parallel", "No parameter varies among the timed trials.");
  const tenth = Math.ceil(rows.length / 10),
    winner = rows.filter((row) => row.trial === study.best);
  const fast = rows.slice(0, Math.min(tenth, MOST_LINES / 5)),
    rest = thinned(rows.slice(fast.length), MOST_LINES - fast.length);
  const [low, high] = [rows[0], rows.at(-1)].map((row) => Math.log(row.time_us));
  const spread = (place, places) => (known(place) ? place / (places - 1) : null);
  const axes = varied.map((parameter) => ({
    name: parameter.name,
    height: (row) => spread(parameter.place(row), parameter.used.length),
    ticks: thinned(
      parameter.used.map((level, i) => [spread(i, parameter.used.length), String(level)]),
      14,
    ),
  }));
  axes.push({
    name: "time",
    height: (row) => (Math.log(row.time_us) - low) / (high - low || 1),
    ticks: [0, 0.25, 0.5, 0.75, 1].map((at) => [at, duration(Math.exp(low + at * (high - low)))]),
  });
  // Settings are discrete, so lines would hide each other. Each is moved a little, by its rank.
  const lines = (name, members, color, width, scatter) => {
    const points = members.flatMap((row, i) => {
      const shift = (x) => (x < varied.length ? scatter * (((i * 0.618) % 1) - 0.5) : 0);
      const own = axes.map((axis, x) => [x, axis.height(row)]).filter(([, y]) => known(y));
      return [...own.map(([x, y]) => [x, y + shift(x)]), [null, null]];
    });
    return curve(
      name,
      { color, width },
      { x: points.map(([x]) => x), y: points.map(([, y]) => y) },
    );
  };
  const shown = [...rest, ...fast];
  const ends = {
    ...trialPoints(search, shown, () => axes.length - 1),
    y: shown.map(axes.at(-1).height),
    showlegend: false,
  };
  const labels = axes.flatMap((axis, x) =>
    axis.ticks.map(([y, text]) => ({ x, y, text: ` ${literal(shortened(text, 14))}` })),
  );
  const width = byId("parallel").clientWidth;
  const column = (name) => labels.map((label) => label[name]);
  chart(
    "parallel",
    [
      lines("Slower trials", rest, `rgba(150,163,180,${rest.length > 80 ? 0.2 : 0.4})`, 1, 0.06),
      lines(
        fast.length > 1 ? `The ${fast.length} fastest` : "The fastest",
        fast,
        "rgba(31,95,214,0.5)",
        1.2,
        0.05,
      ),
      lines(study.state === "unconfirmed" ? "Leader" : "Winner", winner, AMBER, 3, 0),
      marks("", { color: "#7a8699", size: 4 }, ends),
      {
        type: "scatter",
        mode: "text",
        x: column("x"),
        y: column("y"),
        text: column("text"),
        textposition: "middle right",
        showlegend: false,
        textfont: { color: INK, size: 11, weight: 600 },
      },
    ],
    {
      height: 360,
      margin: { l: 30, r: 4 },
      onclick: (trial) => openTrial(study.key, trial),
      yaxis: { visible: false, range: [-0.05, 1.05], fixedrange: true },
      xaxis: {
        ...labelAxis(
          axes.map((axis) => axis.name),
          18,
        ),
        ...(axes.length * 95 > width && CROWDED),
        showgrid: true,
        gridcolor: "#7a8699",
        range: [-0.1, (axes.length - 0.9) / (1 - 60 / (width - 66)) - 0.1],
      },
      caption: `${sampled(shown, rows)}Each line is a trial. Where the blue lines meet, the fast trials agree.`,
    },
  );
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

function showTrials(study, search) {
  const figure = (column) =>
    numberColumn(
      column.name,
      column.value,
      optional((value) => (Number.isInteger(value) ? String(value) : digits(value))),
    );
  const several = search.devices.filter(Boolean).length > 1;
  table(
    "trial-table",
    [
      {
        ...numberColumn("Trial", (row) => row.trial, String),
        cell: (row) => trialLink(study.key, row.trial),
      },
      badgeColumn("Status", (row) => marksOf(study, row)),
      timeColumn("Time", (row) => row.time_us),
      ...search.parameters.map(({ name, value, levels }) => ({
        label: name,
        value,
        number: typeof levels[0] === "number",
      })),
      ...[...search.metrics, ...search.resources].map(figure),
      { label: "Device", value: (row) => (several ? row.device : "") },
    ],
    search.rows,
    {
      sort: "Time",
      example: "time<2ms status=ok",
      empty: "No trial has finished yet.",
      caption:
        (search.rows.length < search.total
          ? `The fastest ${count(search.rows.length)} of ${count(search.total)}. `
          : "") +
        (search.records.length && !study.replayed
          ? "These are the trials' own times. The verdict rests on the finals."
          : ""),
    },
  );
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
