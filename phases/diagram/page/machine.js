// The phases lie on a ring, joined by the table's edges and by any others that the trace took.

const BOX = { width: 116, height: 34 };
const SMALL_RING = 8;

// Return a function that marks a step's phase, and the edge that led to it.
function drawMachine(transitions) {
  const index = new Map(phases.map((phase, at) => [phase.name, at]));
  const edges = new Map();
  const edgeOf = (from, to) => {
    const key = from * phases.length + to;
    return edges.get(key) ?? edges.set(key, { from, to, uses: 0, illegal: true }).get(key);
  };
  for (const [source, targets] of transitions) {
    for (const target of targets) edgeOf(index.get(source), index.get(target)).illegal = false;
  }
  for (const { steps } of lanes) {
    for (let at = 1; at < steps.length; at++) {
      const edge = edgeOf(steps[at - 1].phase, steps[at].phase);
      edge.uses++;
      edge.illegal &&= steps[at].broken;
    }
  }

  const centres = ring(phases.length);
  const reach = Math.max(165, ...centres.map(([, y]) => Math.abs(y))) + (phases.length > SMALL_RING ? 28 : 49);
  byId("machine").setAttribute("viewBox", `-304 ${-reach} 608 ${2 * reach}`);
  const ordered = [...edges.values()].sort((a, b) => a.uses - b.uses);
  for (const edge of ordered) {
    const width = edge.uses ? 1.2 + 7 * Math.sqrt(edge.uses / ordered.at(-1).uses) : 1;
    edge.node = drawEdge(edge, curve(centres[edge.from], centres[edge.to]), width);
  }
  const states = phases.map((phase, at) => {
    const [x, y] = centres[at];
    const box = { ...BOX, x: x - BOX.width / 2, y: y - BOX.height / 2, rx: 9 };
    const squeeze = phase.name.length > 13 ? { textLength: BOX.width - 10, lengthAdjust: "spacingAndGlyphs" } : {};
    const rect = svg("rect", { ...box, fill: phase.fill, stroke: phase.outline });
    return svg("g", { class: "state" }, rect, svg("text", { x, y, ...squeeze }, phase.name));
  });
  byId("machine").append(...ordered.map((edge) => edge.node), ...states);

  return (step, before) => {
    states.forEach((state, at) => state.classList.toggle("current", at === step.phase));
    for (const { node, from, to } of ordered) {
      node.classList.toggle("current", from === before?.phase && to === step.phase);
    }
  };
}

// Return the boxes' centres, clockwise from the top. A large ring is tall, and each box has a row on its side.
function ring(count) {
  const rows = Math.ceil(count / 2);
  return Array.from({ length: count }, (_, at) => {
    const angle = (2 * Math.PI * (at - 0.5)) / count;
    if (count <= SMALL_RING) return [190 * Math.sin(angle), -165 * Math.cos(angle)];
    const [side, row] = at < rows ? [1, at] : [-1, count - 1 - at];
    const height = (2 * row + 1) / rows - 1;
    return [side * (200 - 125 * height ** 2), height * rows * (BOX.height / 2 + 12)];
  });
}

// Return the points of an arc, less those under either box. It bends to one side, so opposite edges part.
function curve([ax, ay], [bx, by]) {
  const loop = ax === bx && ay === by;
  // A loop lies on the side of its box that faces out of the ring.
  const [ox, oy] = Math.abs(ay) < 60 || phases.length > SMALL_RING ? [Math.sign(ax), 0] : [0, Math.sign(ay)];
  const point = loop
    ? (t) => {
        const [out, across] = [14 - 21 * Math.cos(2 * Math.PI * t), 19 * Math.sin(2 * Math.PI * t)];
        return [ax + ox * (BOX.width / 2 + out) + oy * across, ay + oy * (BOX.height / 2 + out) - ox * across];
      }
    : (t) => {
        const bend = (72 * t * (1 - t)) / Math.hypot(bx - ax, by - ay);
        return [ax + (bx - ax) * t + (by - ay) * bend, ay + (by - ay) * t - (bx - ax) * bend];
      };
  const clear = ([x, y], cx, cy) => Math.abs(x - cx) > BOX.width / 2 + 3 || Math.abs(y - cy) > BOX.height / 2 + 3;
  const points = Array.from({ length: 201 }, (_, at) => point(at / 200));
  const visible = points.filter((p) => clear(p, ax, ay) && clear(p, bx, by));
  return visible.length > 1 ? visible : points;
}

function drawEdge({ from, to, uses, illegal }, points, width) {
  const [tip, length] = [points.at(-1), 7 + width * 1.2];
  const last = Math.max(0, points.findLastIndex(([x, y]) => Math.hypot(x - tip[0], y - tip[1]) >= length));
  const [x, y] = points[last];
  const [dx, dy] = [(tip[0] - x) * 0.55, (tip[1] - y) * 0.55];
  const label = points[Math.floor(points.length * (from === to ? 0.5 : 0.36))];
  const kind = illegal ? "illegal" : uses ? "" : "unused";
  return svg(
    "g",
    { class: `edge ${kind}`, color: phases[to].outline, "data-uses": uses },
    svg("title", {}, `${phases[from].name} → ${phases[to].name}: ${number(uses)}`),
    svg("path", { d: `M${points.slice(0, last + 1).join("L")}`, "stroke-width": width }),
    svg("polygon", { points: [tip, [x - dy, y + dx], [x + dy, y - dx]].join(" ") }),
    uses ? svg("text", { x: label[0], y: label[1] }, number(uses)) : null,
  );
}
