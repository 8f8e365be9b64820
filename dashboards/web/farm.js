// Is the farm healthy?

const DRIFTING = 0.05;
const signed = optional((value) => `${value >= 1 ? "+" : "−"}${percent(Math.abs(value - 1))}`);

function farmChart(id, { devices, seconds }, points, yaxis, words) {
  const [scale, unit] =
    seconds > 7200 ? [3600, "Hours"] : seconds > 120 ? [60, "Minutes"] : [1, "Seconds"];
  const traces = devices.flatMap((device, i) => {
    const [at, y] = points(device),
      color = SERIES[i % SERIES.length];
    if (!y?.length) return [];
    const hovertext = y.map((value) => hover(device.name, words.value(value)));
    return [
      {
        ...curve(literal(shortened(device.name, 24)), { color, width: 1.5 }),
        mode: "lines+markers",
        marker: { size: y.length > 10 ? 4 : 6 },
        x: at.map((time) => time / scale),
        y,
        hovertext,
      },
    ];
  });
  if (!traces.length) return noChart(id, words.absent);
  chart(id, traces, {
    height: 270,
    showlegend: false,
    yaxis,
    xaxis: { title: { text: `${unit} of running` }, range: [0, (1.02 * seconds || 1) / scale] },
    caption: words.caption,
  });
}

function showFarm(run) {
  const { devices, edges, events } = run.farm;
  const drift = (device) => device.drift.at(-1);
  const states = (device) =>
    [device.state, Math.abs(drift(device) - 1) > DRIFTING && "drifting"].filter(Boolean);
  const swatch = (device) => {
    const dot = element("span", {}, "● ");
    dot.style.color = SERIES[devices.indexOf(device) % SERIES.length];
    return [dot, device.name];
  };
  table(
    "device-table",
    [
      { label: "Device", wrap: true, value: (device) => device.name, cell: swatch },
      { label: "Card", wrap: true, value: (device) => device.card },
      { label: "Driver", value: (device) => device.driver },
      badgeColumn("State", states),
      meterColumn("Use", (device) => device.busy),
      numberColumn("Trials", (device) => device.trials),
      numberColumn("Per minute", (device) => device.per_minute, digits),
      numberColumn("Drift", drift, signed),
      numberColumn("Throttled", (device) => device.throttled),
      numberColumn("Crashed or hung", (device) => device.faults),
      numberColumn("Workers lost", (device) => device.lost || null),
      { label: "Last trial", value: (device) => device.last, text: moment },
    ],
    devices,
    {
      sort: "Device",
      empty: "No device has worked on this run.",
      caption: "The state is the last one recorded. Throttled and crashed count trials.",
    },
  );
  byId("farm-charts").hidden = !devices.length;
  table(
    "event-table",
    [
      { label: "Time", value: (event) => event.time, text: moment },
      { label: "Device", value: (event) => event.device },
      badgeColumn("Event", (event) => [event.kind]),
      { label: "Message", wrap: true, value: (event) => event.message },
    ],
    events,
    { sort: "Time", descending: true, example: "event=unhealthy" },
  );
  if (!devices.length) return;
  const middles = edges.slice(1).map((edge, i) => (edge + edges[i]) / 2);
  farmChart(
    "use",
    run.farm,
    (device) => [middles, device.use],
    { tickformat: ".0%", range: [0, 1.05] },
    {
      value: percent,
      absent: "This run did not record its devices' use.",
      caption: "The share of the time that trials held the device.",
    },
  );
  farmChart(
    "throughput",
    run.farm,
    (device) => [middles, device.throughput],
    { rangemode: "tozero" },
    { value: digits, absent: "Too few trials have finished.", caption: "Trials per minute." },
  );
  const widest = devices
    .flatMap((device) => device.drift)
    .reduce((most, value) => Math.max(most, Math.abs(value - 1)), DRIFTING);
  farmChart(
    "drift",
    run.farm,
    (device) => [device.drift_at, device.drift.map((value) => value - 1)],
    { tickformat: "+.0%", range: [-1.15 * widest, 1.15 * widest] },
    {
      value: (value) => signed(value + 1),
      absent: "No baseline was timed again during the search.",
      caption: "A baseline's time, against its first time on that card.",
    },
  );
}
