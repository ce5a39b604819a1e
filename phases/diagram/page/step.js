// This view lays out one step's line. Whatever the line lacks is left out.

const COLUMNS = [
  ["requests", "request"], ["starts", "start"], ["rows", "rows"], ["draft_lens", "draft nodes"],
  ["drafter_lens", "drafter has seen"], ["accepted", "accepted path"], ["picked", "picked"],
  ["inputs", "input ids"], ["tokens", "picked ids"],
];
const MAX_TREE_NODES = 128;

const shown = (value) => (Array.isArray(value) ? `[${value.join(", ")}]` : `${value ?? "–"}`);

function table(title, headings, rows) {
  if (!rows.length) return [];
  const cells = (row) => row.map((cell) => html("td", {}, cell instanceof Node ? cell : shown(cell)));
  const head = html("thead", {}, html("tr", {}, headings.map((heading) => html("th", {}, heading))));
  const body = html("tbody", {}, rows.map((row) => html("tr", {}, cells(row))));
  return [html("h3", {}, title), html("table", {}, head, body)];
}

function drawStep(data, phases, step, before, record) {
  const phase = phases[step.phase];
  const guard = record.guard ? ` by ${record.guard}` : "";
  const facts = [
    `step ${number(step.number)}, rank ${step.rank}, line ${number(step.line)}`,
    before && `after ${phases[before.phase].name}${guard}`,
    record.seconds && duration(record.seconds),
  ];
  byId("step-title").replaceChildren(
    html("span", { class: "chip", style: painted(phase) }, phase.name),
    html("span", { class: "hint" }, facts.filter(Boolean).join(" · ")),
  );

  const declared = new Map(Object.entries(data.buffers[phase.name] ?? {}));
  const buffers = Object.entries(record.buffers ?? {}).map(([name, shape]) => [name, shape, declared.get(name)]);
  const seedKeys = (record.seed_keys ?? []).map((key) => [key.request, key.seed, key.position]);
  const scalars = Object.entries({
    runtime_draft_len: record.runtime_draft_len,
    ...Object.fromEntries(Object.entries(record.padding ?? {}).map(([size, count]) => [`agreed ${size}`, count])),
    "plan type": record.plan_type,
    ...Object.fromEntries(Object.entries(record.pages ?? {}).map(([use, count]) => [`${use} pages`, count])),
  }).filter(([, value]) => value != null);
  const parts = [
    ...record.findings.map(([rule, detail]) => html("p", { class: "finding" }, html("b", {}, rule), " ", detail)),
    record.error == null ? null : html("p", { class: "failure" }, html("b", {}, "failed"), " ", record.error),
    ...requestsTable(data.header, record),
    ...table("Buffers", ["name", "shape", "declared as"], buffers),
    ...table("Forwards", ["kernel", "planned", "ran", "filler rows"], (record.forwards ?? []).map(forwardRow)),
    ...table("Seed keys", ["request", "seed", "position"], seedKeys),
    ...table("Plan", scalars.map(([name]) => name), scalars.length ? [scalars.map(([, value]) => value)] : []),
  ];
  byId("step").replaceChildren(html("div", {}, parts));
}

function requestsTable(header, record) {
  const columns = COLUMNS.filter(([field]) => field in record);
  const cell = (field, at) => {
    const value = record[field][at];
    if (field !== "accepted") return value;
    const nodes = record.draft_lens?.[at] ?? record.rows?.[at] - 1;
    const tree = drawTree(header, nodes, value, record.trees?.[at]);
    return html("div", { style: "display:flex;align-items:center;gap:10px" }, tree, shown(value));
  };
  const rows = (record[columns[0]?.[0]] ?? []).map((_, at) => columns.map(([field]) => cell(field, at)));
  return table("Requests", columns.map(([, heading]) => heading), rows);
}

function forwardRow({ kernel, planned, ran, filler_rows }) {
  const describe = (attention) => {
    if (!attention) return attention === null ? "nothing" : undefined;
    const { rows, kv_lens, settings = [] } = attention;
    const given = (group) => Object.entries(group).filter(([, value]) => value != null);
    const groups = [{ rows, kv_lens }, ...settings].map((group) => given(group).map(([k, v]) => `${k} ${shown(v)}`));
    return html("div", {}, groups.map((group) => html("div", {}, group.join(", "))));
  };
  const same = planned && JSON.stringify(planned) === JSON.stringify(ran);
  return [kernel, describe(planned), same ? "as planned" : describe(ran), filler_rows];
}

// Draw the draft from the root rightwards, with the accepted path filled in. An unknown shape gives null.
function drawTree(header, nodes, path, own) {
  if (!(nodes > 0 && nodes <= MAX_TREE_NODES)) return null;
  const chain = !(header.max_total_draft_tokens > header.max_draft_len) && path.every((node, at) => node === at);
  const parents =
    (own ?? header.parents)?.slice(0, nodes) ?? (chain ? Array.from({ length: nodes }, (_, n) => n - 1) : []);
  if (parents.length < nodes || parents.some((parent, node) => parent >= node)) return null;

  const places = new Map();
  let leaves = 0;
  (function place(node, depth) {
    places.set(node, [7 + 20 * depth, 7 + 15 * leaves]);
    const children = [...parents.keys()].filter((child) => parents[child] === node);
    for (const child of children) place(child, depth + 1);
    if (!children.length) leaves++;
  })(-1, 0);

  const kind = (node) => (node < 0 ? "root" : path.includes(node) ? "taken" : "");
  const lines = parents.map((parent, node) => {
    const [[x1, y1], [x2, y2]] = [places.get(parent), places.get(node)];
    return svg("line", { x1, y1, x2, y2, class: kind(node) });
  });
  const dots = [...places].map(([node, [cx, cy]]) => svg("circle", { cx, cy, r: 5, class: kind(node) }));
  const width = 7 + Math.max(...[...places.values()].map(([x]) => x));
  return svg("svg", { class: "tree", width, height: 15 * leaves, "aria-hidden": true }, lines, dots);
}
