// A table that sorts, filters and pages. It keeps all three when it is given new rows.
//
// A column has a `label` and a `value(row)`. It may have `text(value)` for the wording, `cell(row)`
// for elements, `exact(row)` for comparisons, and `number` or `wrap` for its alignment. A column
// with no value in any row is left out.

const PAGE_ROWS = 15;
const collator = new Intl.Collator("en", { numeric: true });
const tables = new Map();

const numberColumn = (label, value, text = count) => ({ label, value, text, number: true });
const timeColumn = (label, value) => numberColumn(label, value, duration);
const meterColumn = (label, value) => ({
  ...numberColumn(label, value, percent),
  cell: (row) => meter(value(row)),
});
const badgeColumn = (label, words) => ({
  label,
  value: (row) => words(row).join(" "),
  exact: (row) => words(row)[0],
  cell: (row) => words(row).map(badge),
});
const wording = (column, row) =>
  (column.text ?? String)(column.value(row) ?? (column.text ? null : ""));

// One word of a filter: text to find anywhere, or a comparison such as `tile_m>=32` or `time<2ms`.
function condition(word, columns) {
  const [, name, sign, wanted] = word.match(/^(.+?)(<=|>=|!=|[<>=])(.+)$/) ?? [];
  const column = columns.find(({ label }) => label.toLowerCase().replaceAll(" ", "_") === name);
  if (!column)
    return (row) => columns.some((each) => wording(each, row).toLowerCase().includes(word));
  const [, figure, unit] = wanted.match(/^([-\d.e]+)(us|µs|ms|s|%|x|×)?$/) ?? [];
  const bound = Number(figure) * ({ ms: 1e3, s: 1e6, "%": 0.01 }[unit] ?? 1);
  return (row) => {
    const value = (column.exact ?? column.value)(row);
    if (!known(value)) return false;
    const numeric = typeof value === "number" && !Number.isNaN(bound);
    const order = numeric ? value - bound : collator.compare(String(value).toLowerCase(), wanted);
    return {
      "<": order < 0,
      "<=": order <= 0,
      ">": order > 0,
      ">=": order >= 0,
      "=": !order,
      "!=": !!order,
    }[sign];
  };
}

class Table {
  constructor(card) {
    const turn = (step) => () => {
      this.page += step;
      this.draw();
    };
    const oninput = () => {
      this.page = 0;
      this.select();
    };
    this.page = 0;
    this.filter = element("input", { type: "search", oninput, ariaLabel: "Filter" });
    this.position = element("span.muted.position");
    this.back = element("button", { onclick: turn(-1), ariaLabel: "Previous page" }, "‹");
    this.on = element("button", { onclick: turn(1), ariaLabel: "Next page" }, "›");
    this.body = element("div.scroll");
    this.caption = element("p.caption");
    const tools = [card.querySelector("h3"), this.position, this.back, this.on, this.filter];
    card.append(element("div.tools", {}, tools), this.body, this.caption);
  }

  show(columns, rows, { sort, descending = false, empty, caption = "", example = "" }) {
    const used = (column) => rows.some((row) => (column.value(row) ?? "") !== "");
    Object.assign(this, { columns: columns.filter(used), rows, empty });
    this.order ??= { label: sort, descending };
    this.filter.placeholder = example ? `Filter, as in ${example}` : "Filter";
    this.filter.hidden = !rows.length;
    fill(this.caption, rows.length ? caption : "");
    this.select();
  }

  select() {
    const words = this.filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const tests = words.map((word) => condition(word, this.columns));
    const column = this.columns.find(({ label }) => label === this.order.label);
    const sign = this.order.descending ? -1 : 1;
    const compare = ([a], [b]) => {
      if (!known(a) || !known(b)) return known(b) - known(a); // An empty cell is last either way.
      return (
        sign * (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b))
      );
    };
    const kept = this.rows.filter((row) => tests.every((test) => test(row)));
    this.selected = kept
      .map((row) => [column?.value(row), row])
      .sort(compare)
      .map(([, row]) => row);
    this.draw();
  }

  header(column) {
    const sorted = this.order.label === column.label;
    const onclick = () => {
      this.order = { label: column.label, descending: sorted && !this.order.descending };
      this.page = 0;
      this.select();
      this.body.querySelector("th[aria-sort] button").focus();
    };
    const state = sorted ? { ariaSort: this.order.descending ? "descending" : "ascending" } : {};
    return element(
      column.number ? "th.number" : "th",
      state,
      element("button", { onclick }, column.label),
    );
  }

  draw() {
    const total = this.selected.length,
      pages = Math.max(1, Math.ceil(total / PAGE_ROWS));
    this.page = Math.min(this.page, pages - 1);
    const first = this.page * PAGE_ROWS,
      rows = this.selected.slice(first, first + PAGE_ROWS);
    this.position.textContent = `${count(first + 1)} to ${count(first + rows.length)} of ${count(total)}`;
    this.position.hidden = this.back.hidden = this.on.hidden = pages === 1;
    [this.back.disabled, this.on.disabled] = [this.page === 0, this.page === pages - 1];
    if (!total)
      return fill(
        this.body,
        element("p.nothing", {}, this.rows.length ? "No row matches." : this.empty),
      );
    const cell = (column, row) =>
      element(
        column.number ? "td.number" : column.wrap ? "td.wrap" : "td",
        {},
        column.cell ? column.cell(row) : wording(column, row),
      );
    const head = element(
      "thead",
      {},
      element(
        "tr",
        {},
        this.columns.map((column) => this.header(column)),
      ),
    );
    const lines = rows.map((row) =>
      element(
        "tr",
        {},
        this.columns.map((column) => cell(column, row)),
      ),
    );
    fill(this.body, element("table", {}, head, element("tbody", {}, lines)));
  }
}

// A table with no rows and no `empty` text is hidden.
function table(id, columns, rows, options = {}) {
  if (!tables.has(id)) tables.set(id, new Table(byId(id)));
  byId(id).hidden = !rows.length && !options.empty;
  tables.get(id).show(columns, rows, options);
}
