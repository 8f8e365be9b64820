// Elements and the wording of figures. Whatever comes from a run enters the page as a text node.

const byId = (id) => document.getElementById(id);
const known = (value) => value !== null && value !== undefined;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (values) => [...new Set(values)];

function element(name, properties, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  return fill(made, ...children);
}

function fill(parent, ...children) {
  parent.replaceChildren(...children.flat().filter((child) => child || child === 0));
  return parent;
}

// Each of these gives "" for a value that is absent.
const optional = (write) => (value) => (known(value) ? write(value) : "");
const digits = optional((value) => String(Number(value.toPrecision(3))));
const count = optional((value) => value.toLocaleString("en-US", { maximumFractionDigits: 2 }));
const ratio = (value) => value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0);
const factor = optional((value) => `${ratio(value)}×`);
const percent = optional((value) => `${(100 * value).toFixed(value < 0.0995 ? 1 : 0)}%`);
const moment = optional((seconds) => new Date(1000 * seconds).toLocaleString("sv-SE"));
const duration = optional((us) => {
  const [scale, unit] = us >= 999500 ? [1e6, "s"] : us >= 999.5 ? [1e3, "ms"] : [1, "µs"];
  return `${us >= 1e9 ? digits(us / scale) : (us / scale).toPrecision(3)} ${unit}`;
});
const roundTime = (us) => duration(us).replace(/\.0+ |(\.\d*[1-9])0+ /, "$1 ");
const plural = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;
const interval = (low, high) =>
  known(low) ? `${ratio(low)} to ${known(high) ? ratio(high) : "∞"}` : "";
const settings = (config) =>
  Object.entries(config ?? {}).map(([name, value]) => `${name}=${value}`);
const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

const TONES = {
  good: ["faster", "ok", "winner", "healthy", "joined"],
  plain: ["same", "baseline", "not started", "left", "undecided", "only in A", "only in B"],
  warn: ["untimed", "replayed", "unconfirmed", "unopposed", "drifting", "waiting", "stopped early"],
};

function badge(word) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "bad";
  return element(`span.badge.${tone}`, {}, word);
}

const link = (text, onclick, title = "") => element("button.link", { onclick, title }, text);
const chips = (texts) =>
  element(
    "div.chips",
    {},
    texts.map((text) => element("span", {}, text)),
  );

function meter(share) {
  const bar = element("i");
  bar.style.width = `${100 * Math.min(share, 1)}%`;
  return known(share) ? [percent(share), element("span.meter", {}, bar)] : "";
}

function tile(label, value, detail, change) {
  const parts = [element("span.muted", {}, label), element("strong", {}, value)];
  if (change) parts.push(element("p", {}, change));
  return element("div.tile", {}, parts, element("p.caption", {}, detail));
}

// Offers [value, label] pairs, keeps the reader's choice where it still exists, and returns it.
function offer(select, options, wanted = select.selectedOptions[0]?.value) {
  const signature = JSON.stringify(options);
  if (select.signature !== signature) {
    select.signature = signature;
    fill(
      select,
      options.map(([value, label]) => element("option", { value }, label)),
    );
  }
  select.value = options.some(([value]) => value === wanted) ? wanted : options[0]?.[0];
  select.closest("label").hidden = !options.length;
  return select.value;
}
