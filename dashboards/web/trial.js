// A study's table of trials, each of which opens to its config, samples and code.

const trialLink = (key, trial) =>
  known(trial) ? link(String(trial), () => openTrial(key, trial), "Open this trial") : "";

const marksOf = (study, trial) =>
  [
    trial.status,
    trial.baseline && "baseline",
    study.state === "faster" && study.best === trial.trial && "winner",
    study.replayed && "replayed",
    trial.stopped_early && "stopped early",
  ].filter(Boolean);

function showSamples(study, trial) {
  const series = [
    [trial.finals_us?.length ? "In the search" : "Samples", trial.samples_us, PALE],
    ["In the finals", trial.finals_us, BLUE],
    [
      "The baseline, in the same rounds",
      trial.baseline || !trial.finals_us?.length ? [] : trial.baseline_finals_us,
      GREY,
    ],
  ].filter(([, times]) => times?.length);
  byId("samples").hidden = !series.length;
  if (!series.length) return;
  const traces = series.map(([name, y, color]) =>
    marks(
      name,
      { color, size: 6 },
      { x: y.map((_, i) => i + 1), y, hovertext: y.map((time) => duration(time)) },
    ),
  );
  chart("samples", traces, {
    height: 230,
    showlegend: true,
    subject: trial.trial,
    caption: study.replayed ? "Replayed from a recorded space." : "",
    xaxis: { title: { text: "Sample" } },
    yaxis: logAxis(
      "",
      traces.flatMap((trace) => trace.y),
    ),
  });
}

async function openTrial(key, number) {
  const study = state.run.studies.find((each) => each.key === key);
  const [search, detail] = await Promise.all([searchOf(key), load(`trial/${number}`)]);
  const row = search.rows.find((each) => each.trial === number);
  const trial = detail ?? {
    ...row,
    config: valuesOf(search.parameters, row),
    resources: valuesOf(search.resources, row),
    metrics: valuesOf(search.metrics, row),
  };
  const part = (title, values) => {
    const short = Object.entries(values ?? {}).map(([name, value]) => [
      name,
      typeof value === "number" && title !== "Config" && !Number.isInteger(value)
        ? digits(value)
        : value,
    ]);
    return short.length
      ? [element("h3", {}, title), chips(settings(Object.fromEntries(short)))]
      : [];
  };
  byId("trial-title").textContent =
    `Trial ${number}${known(trial.time_us) ? `: ${duration(trial.time_us)}${trial.finals_us?.length ? " in the search" : ""}` : ""}`;
  fill(
    byId("trial-facts"),
    element(
      "p",
      {},
      marksOf(study, trial).map(badge),
      " ",
      element(
        "span.muted",
        {},
        [study.dispatch, study.size, study.place, trial.device].filter(Boolean).join(" · "),
      ),
    ),
    trial.message && element("pre.message", {}, trial.message),
    part("Config", trial.config),
    part("Resources", trial.resources),
    part("Metrics", trial.metrics),
    part("Conditions", trial.conditions),
  );
  const listings = Object.entries(trial.code ?? {}).map(([title, text]) =>
    element("details", { open: true }, element("summary", {}, title), element("pre", {}, text)),
  );
  const missing = !detail
    ? "samples, message or code"
    : detail.kernel && !listings.length && "code";
  fill(
    byId("trial-code"),
    listings,
    missing &&
      element(
        "p.banner",
        {},
        `To stay small, this file does not hold this trial's ${missing}. See tilefarm dashboard ${state.run.folder}, or tilefarm show ${state.run.folder} ${number}.`,
      ),
  );
  if (!byId("trial").open) byId("trial").showModal();
  byId("trial").scrollTop = 0;
  showSamples(study, trial);
}

function showTrials(study, search) {
  const figure = (column) =>
    numberColumn(
      column.name,
      column.value,
      optional((value) => (Number.isInteger(value) ? String(value) : digits(value))),
    );
  // Another template's parameters are empty in the first rows, so they come last.
  const leader = search.rows.find((row) => !row.baseline),
    rank = ({ name, code }) => (name === "template" ? 0 : leader && code(leader) < 0 ? 2 : 1);
  const parameters = [...search.parameters].sort((a, b) => rank(a) - rank(b));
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
      ...parameters.map(({ name, value, levels }) => ({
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
