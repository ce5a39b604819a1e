// This view lays out one step's line. Whatever the line lacks is left out.

const COLUMNS = [
  ["requests", "request"], ["starts", "start"], ["rows", "rows"], ["draft_lens", "draft nodes"],
  ["drafter_lens", "drafter has seen"], ["accepted", "accepted, path"], ["picked", "picked"],
  ["tokens", "picked ids"], ["state_slots", "state"],
];

const shown = (value) => (Array.isArray(value) ? `[${value.join(", ")}]` : `${value ?? "–"}`);

function table(title, headings, rows) {
  if (!rows.length) return [];
  const cells = (row) => row.map((cell) => html("td", {}, cell instanceof Node ? cell : shown(cell)));
  const head = html("thead", {}, html("tr", {}, headings.map((heading) => html("th", {}, heading))));
  const body = html("tbody", {}, rows.map((row) => html("tr", {}, cells(row))));
  return [html("h3", {}, title), html("div", { class: "scrolls" }, html("table", {}, head, body))];
}

function drawStep(step, before, record, request, follow) {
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

  const followed = request?.rank === step.rank ? request.id : null;
  const followHere = (id) => follow(requests.find((own) => own.rank === step.rank && own.id === id), true);
  const findings = [...record.findings, ...(step.lateFinding ? [step.lateFinding] : [])];
  const held = Array.isArray(record.facts)
    ? record.facts
    : Object.entries(record.facts ?? {}).map(([fact, holds]) => (holds ? fact : `not ${fact}`));
  const seedKeys = (record.seed_keys ?? []).map((key) => [key.request, key.seed, key.position]);
  const scalars = Object.entries({
    runtime_draft_len: record.runtime_draft_len,
    ...Object.fromEntries(Object.entries(record.padding ?? {}).map(([size, count]) => [`agreed ${size}`, count])),
    "plan type": record.plan_type,
    ...Object.fromEntries(Object.entries(record.pages ?? {}).map(([use, count]) => [`${use} pages`, count])),
  }).filter(([, value]) => value != null);
  const parts = [
    ...findings.map(([rule, detail]) => html("p", { class: "finding" }, html("b", {}, rule), " ", detail)),
    record.error == null ? null : html("p", { class: "failure" }, html("b", {}, "failed"), " ", record.error),
    record.facts ? html("p", { class: "hint" }, `facts: ${held.join(", ") || "none holds"}`) : null,
    ...contents(record, followed),
    ...requestsTable(record, followed, followHere),
    ...table("Buffers", ["name", "shape", "declared as"], record.buffers ?? []),
    ...table("Forwards", ["kernel", "planned", "ran", "filler rows"], (record.forwards ?? []).map(forwardRow)),
    ...table("Seed keys", ["request", "seed", "position"], seedKeys),
    ...table("Plan", scalars.map(([name]) => name), scalars.length ? [scalars.map(([, value]) => value)] : []),
  ];
  byId("step").replaceChildren(html("div", {}, parts));
}

function requestsTable(record, followed, follow) {
  const columns = COLUMNS.filter(([field]) => field in record);
  const cell = (field, at) => {
    const value = record[field][at];
    if (field === "accepted") return `${value.length} ${shown(value)}`;
    if (field === "state_slots") return Object.entries(value).map((pair) => pair.join(" ")).join(", ");
    if (field !== "requests") return value;
    const button = html("button", { title: "Follow this request", "aria-pressed": value === followed }, value);
    button.onclick = () => follow(value);
    return button;
  };
  const rows = (record[columns[0]?.[0]] ?? []).map((_, at) => columns.map(([field]) => cell(field, at)));
  return table("Requests", columns.map(([, heading]) => heading), rows);
}

// Return each request's draft, and the text of its prompt chunk. The followed request comes first.
function contents(record, followed) {
  const batch = [...(record.draft_lens ?? record.trees ?? record.drafted_ids ?? record.inputs ?? []).keys()];
  const isFollowed = (at) => followed != null && record.requests?.[at] === followed;
  batch.sort((a, b) => isFollowed(b) - isFollowed(a));
  const room = byId("step").clientWidth;
  const drafts = batch.map((at) => drawDraft(record, at, room)).filter(Boolean);
  const chunks = batch.filter((at) => record.inputs?.[at].length && !record.draft_lens?.[at]).map((at) => {
    const text = record.inputs[at].map((id) => spelling(record, id)).join("");
    const caption = html("figcaption", {}, `request ${record.requests?.[at] ?? at}`);
    return html("figure", {}, caption, html("p", { class: "rounds" }, text));
  });
  const titled = (title, figures) => (figures.length ? [html("h3", {}, title), ...figures] : []);
  return [...titled("Drafts", drafts), ...titled("Inputs", chunks)];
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
