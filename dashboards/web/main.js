// Loads the documents, from the file itself or from the server, and keeps the views in step.

const POLL_MS = 3000;
const TELLING_TRIALS = 12; // The page opens on the longest study that has more than these.
const live = !byId("overview");
const state = { run: null, study: null, searches: new Map() };

// Null for a document that the file does not hold.
async function load(name) {
  if (!live) return JSON.parse(byId(name)?.textContent ?? "null");
  const response = await fetch(name);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function searchOf(key) {
  const { searches } = state;
  if (!searches.has(key)) searches.set(key, unpack(await load(`study/${key}`)));
  return searches.get(key);
}

// Gives each study a `label`, without the prefix that IREE gives every dispatch, and a `place`.
function named(run) {
  const studies = [...run.studies, ...(run.against?.studies ?? [])],
    names = distinct(studies.map((study) => study.dispatch));
  const prefix = names[0]?.match(/^.*?dispatch_(?=\d)/)?.[0] ?? "";
  const shared = names.length > 1 && names.every((name) => name.startsWith(prefix));
  run.shorten = (name) => (shared ? name.slice(prefix.length) : name);
  for (const study of studies) {
    study.label = run.shorten(study.dispatch);
    study.place =
      study.card === "emulator" ? `${study.target}, untimed` : `${study.card} · ${study.target}`;
  }
  return run;
}

function showFrame(run) {
  const total = sum(Object.values(run.statuses)),
    having = (test) => run.studies.filter(test);
  const listed = (studies, name) => distinct(studies.map((study) => study[name])).join(", ");
  const replayed = having((study) => study.replayed),
    untimed = having((study) => study.state === "untimed");
  const [open, failed] = ["unconfirmed", "failed"].map(
    (word) => having((study) => study.state === word).length,
  );
  const banner = (word, text) => element("p.banner", {}, badge(word), ` ${text}`);
  fill(
    byId("subtitle"),
    [run.subject, plural(run.studies.length, "study", "studies"), plural(total, "trial")]
      .filter(Boolean)
      .join(" · "),
  );
  fill(
    byId("banners"),
    replayed.length > 0 &&
      banner(
        "replayed",
        `The times of ${listed(replayed, "card")} were looked up in a recorded space. This run did not measure them.`,
      ),
    untimed.length > 0 &&
      banner(
        "untimed",
        `There was no device for ${listed(untimed, "target")}. Those kernels were compiled, and at most emulated. They have no times.`,
      ),
    open > 0 &&
      banner(
        "unconfirmed",
        `No finals yet for ${plural(open, "study", "studies")}. Their times are the search's own.`,
      ),
    failed > 0 &&
      banner(
        "failed",
        `No trial passed in ${plural(failed, "study", "studies")}. See what failed, below.`,
      ),
  );
  const versions = Object.entries(run.versions)
    .map((pair) => pair.join(" "))
    .join(", ");
  fill(
    byId("footer"),
    run.embedded &&
      element(
        "p",
        {},
        `Of ${plural(total, "trial")}, this file holds the samples of ${count(run.embedded.samples)} and the code of ` +
          `${count(run.embedded.code)}: winners, baselines, failures and the fastest come first. tilefarm dashboard ${run.folder} opens them all.`,
      ),
    element(
      "p",
      {},
      `Made by tilefarm ${run.tilefarm}.${versions && ` The sweep ran with ${versions}.`}`,
    ),
  );
  fill(byId("stamp"), `${live ? "Live · last change" : "Written"} ${moment(run.made)}`);
}

async function showScope() {
  const { run } = state,
    all = scopes(run.studies);
  const label = offer(
    byId("scope"),
    all.map((scope) => [scope.label, scope.label]),
  );
  const scope = all.find((each) => each.label === label) ?? { studies: [] };
  const studies = [...scope.studies].sort(
    (a, b) => perRun(b, "before_us") - perRun(a, "before_us"),
  );
  const study =
    studies.find(({ key }) => key === state.study) ??
    studies.find(({ trials }) => trials > TELLING_TRIALS) ??
    studies[0];
  state.study = study?.key;
  for (const select of document.querySelectorAll("select.study"))
    offer(
      select,
      studies.map((each) => [each.key, each.label]),
      state.study,
    );
  for (const id of ["headroom", "why"])
    byId(id).hidden = document.querySelector(`nav [href="#${id}"]`).hidden = !study;
  showGains(run, scope);
  if (!study) return;
  showHeadroom(run, scope, study);
  // The first screen is painted before a large study is unpacked.
  if (!state.searches.size) await new Promise((resume) => setTimeout(resume));
  const search = await searchOf(study.key);
  if (state.study !== study.key) return; // The reader has chosen another meanwhile.
  showProgress(study, search);
  showWhy(study, search);
}

async function pickStudy(key, section) {
  state.study = key;
  for (const id of ["family", "heat-x", "heat-y"]) byId(id).selectedIndex = -1;
  await showScope();
  if (section) byId(section).scrollIntoView();
}

async function refresh() {
  const run = named(await load("overview"));
  Object.assign(state, { run, searches: new Map() });
  showFrame(run);
  await showScope();
  showFailures(run);
  showFarm(run);
  showChanges(run);
  document.body.dataset.shown = run.made;
}

// The server may share a machine with a device that is being timed, so it is left idle for at
// least nine tenths of the time, and a hidden tab asks for nothing.
async function follow() {
  const started = performance.now();
  try {
    if (
      !state.run ||
      (!document.hidden && (await load("revision")).revision !== state.run.revision)
    )
      await refresh();
  } catch (error) {
    fill(byId("stamp"), badge("disconnected"), ` ${shortened(error.message, 80)}`);
    if (state.run) state.run.revision = null;
  }
  setTimeout(follow, Math.max(POLL_MS, 9 * (performance.now() - started)));
}

for (const select of document.querySelectorAll("select")) {
  select.onchange = () => {
    if (select.matches(".study")) return pickStudy(select.value);
    return select.closest("#changes") ? showChanges(state.run) : showScope();
  };
}
byId("trial").onclick = ({ target, clientX, clientY }) => {
  const box = byId("trial").getBoundingClientRect();
  if (
    target === byId("trial") &&
    (clientX < box.left || clientX > box.right || clientY < box.top || clientY > box.bottom)
  )
    target.close();
};
(live ? follow : refresh)();
