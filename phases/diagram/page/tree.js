// A draft is drawn as a tree with its accepted path filled in, and with its tokens if the trace has them.

const MAX_TREE_NODES = 128;
const MAX_LABEL = 14;
const CHARACTER_WIDTH = 7.3;

const spelling = (record, id) => record.token_text?.[id] ?? `[${id}]`;
// Whitespace alone is a common token, and would be an empty box.
const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→") || "∅";

// Return one request's draft in a step, or null if it has none. What the trace does not give is undefined.
function draftOf(record, at) {
  const [path, own, ids] = [record.accepted?.[at], record.trees?.[at], record.drafted_ids?.[at]];
  const nodes = record.draft_lens?.[at] ?? own?.length ?? ids?.length;
  if (!(nodes > 0) || !(path || own || ids)) return null;
  if (nodes > MAX_TREE_NODES) return { nodes, path };
  const { header } = data;
  const chain = !(header.max_total_draft_tokens > header.max_draft_len) && (path ?? []).every((node, n) => node === n);
  const parents = (own ?? header.parents)?.slice(0, nodes) ?? (chain ? Array.from({ length: nodes }, (_, n) => n - 1) : []);
  const sound = parents.length === nodes && parents.every((parent, node) => parent < node);
  return { nodes, path, parents: sound ? parents : undefined, texts: ids?.map((id) => spelling(record, id)) };
}

function drawDraft(record, at, room) {
  const draft = draftOf(record, at);
  if (!draft) return null;
  const { nodes, path, parents } = draft;
  const last = record.tokens?.[at].at(-1);
  const caption = html(
    "figcaption",
    {},
    `request ${record.requests?.[at] ?? at}: `,
    html("b", {}, path ? `${path.length} of ${number(nodes)} accepted` : counted(nodes, "node")),
    last == null ? null : [", then the target picked ", html("code", {}, visible(spelling(record, last)))],
  );
  const why = nodes > MAX_TREE_NODES ? `Over ${MAX_TREE_NODES} nodes are not drawn.` : 'The shape is unknown: the line needs "trees".';
  return html("figure", {}, caption, parents ? drawTree(draft, room) : html("p", { class: "hint" }, why));
}

// The tree grows rightwards, or else downwards if that suits `room` pixels better. It shrinks rather than crop.
function drawTree({ parents, path = [], texts }, room) {
  const cells = new Map();
  let leaves = 0;
  (function place(node, depth) {
    const characters = [...(node >= 0 && texts?.[node] != null ? visible(texts[node]) : "")];
    const label = characters.length > MAX_LABEL ? `${characters.slice(0, MAX_LABEL - 1).join("")}…` : characters.join("");
    // CJK and emoji take two columns.
    const columns = sum([...label], (character) => (character >= "\u2e80" ? 2 : 1));
    cells.set(node, { depth, leaf: leaves, label, width: label ? 12 + CHARACTER_WIDTH * columns : 10 });
    const children = [...parents.keys()].filter((child) => parents[child] === node);
    for (const child of children) place(child, depth + 1);
    if (!children.length) leaves++;
  })(-1, 0);

  const rowHeight = texts ? 26 : 17;
  const across = layOut(cells, "depth", "leaf", rowHeight);
  const down = layOut(cells, "leaf", "depth", rowHeight + 4);
  const { places, width, height } = across.width <= Math.max(room, down.width) ? across : down;
  const kind = (node) => (node < 0 ? "root" : path.includes(node) ? "taken" : "rejected");
  const lines = parents.map((parent, node) => {
    const [[x1, y1], [x2, y2]] = [places.get(parent), places.get(node)];
    const bend = places === across.places ? `${x1},${y2}` : `${x2},${y1}`;
    return svg("polyline", { points: `${x1},${y1} ${bend} ${x2},${y2}`, class: kind(node) });
  });
  lines.sort((a, b) => a.classList.contains("taken") - b.classList.contains("taken"));
  const marks = [...cells].map(([node, { label, width }]) => {
    const [x, y] = places.get(node);
    if (!label) return svg("circle", { cx: x, cy: y, r: 5, class: `node ${kind(node)}` });
    const box = svg("rect", { x: x - width / 2, y: y - 10, width, height: 20, rx: 5 });
    return svg("g", { class: `node ${kind(node)}` }, svg("title", {}, texts[node]), box, svg("text", { x, y }, label));
  });
  return svg("svg", { class: "tree", width, viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The draft" }, lines, marks);
}

// Put each cell in the column and row that two of its fields name. A column is as wide as its widest cell.
function layOut(cells, column, row, rowHeight) {
  const [gap, widths] = [12, []];
  for (const cell of cells.values()) widths[cell[column]] = Math.max(widths[cell[column]] ?? 0, cell.width + gap);
  const centres = widths.map((width, at) => sum(widths.slice(0, at), (before) => before) + width / 2);
  const places = new Map([...cells].map(([node, cell]) => [node, [centres[cell[column]], (cell[row] + 0.5) * rowHeight]]));
  const rows = 1 + Math.max(...[...cells.values()].map((cell) => cell[row]));
  return { places, width: Math.ceil(sum(widths, (width) => width)), height: rows * rowHeight };
}
