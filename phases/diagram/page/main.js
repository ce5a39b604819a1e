// This script unpacks the data, and keeps the views on one step.

// A 64-bit seed does not fit a JavaScript number, so it keeps its digits.
const exact = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;

async function unpack(packed, reviver) {
  const bytes = Uint8Array.from(atob(packed), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return JSON.parse(await new Response(stream).text(), reviver);
}

function describePhase({ name, colours }, at) {
  const hue = (at * 137 + 230) % 360;
  const [fill, outline] = colours ?? [`hsl(${hue} 60% 90%)`, `hsl(${hue} 50% 50%)`];
  const words = name.split("_");
  const short = words.map((word, n) => word.slice(0, n < words.length - 1 ? 1 : 3)).join("·");
  return { name, fill, outline, short };
}

function drawSummary({ name, header, report }) {
  const broken = Object.entries(report.broken);
  document.title = `${name} · specphase trace`;
  byId("name").append(name);
  byId("verdict").append(broken.map(([rule, count]) => `${rule} (${number(count)})`).join(", ") || "no rule broken");
  byId("verdict").classList.toggle("bad", broken.length > 0);
  const totals = {
    engine: header.engine,
    steps: number(report.steps),
    ranks: report.ranks,
    "draft depth": header.max_draft_len,
    "draft nodes": header.max_total_draft_tokens,
  };
  for (const [term, value] of Object.entries(totals)) {
    if (value != null) byId("totals").append(html("div", {}, html("dt", {}, term), html("dd", {}, `${value}`)));
  }
  const link = (line, rank) => data.merged
    ? html("a", { href: `#line-${line}-rank-${rank}` }, `rank ${rank}, line ${line}`)
    : html("a", { href: `#line-${line}` }, `line ${line}`);
  const finding = ({ line, rank, rule, phase, detail }) =>
    html("li", { class: "bad" }, link(line, rank), `: ${rule} broken in ${phase}: ${detail}`);
  const skipped = Object.entries(report.not_checked).map(([check, needs]) => html("li", {}, html("code", {}, check), ` needs ${needs}`));
  filled(byId("report"), {}, [
    html("h2", {}, "Rules"),
    html("ul", {}, report.findings.map(finding), report.notes.map((note) => html("li", {}, `Note: ${note}`))),
    html("ul", {}, html("li", {}, `Checked: ${report.checked.join(", ") || "nothing"}`)),
    skipped.length ? html("details", {}, html("summary", {}, `Not checked (${skipped.length})`), html("ul", {}, skipped)) : null,
  ]);
}

function drawLegend(phases, steps) {
  const uses = phases.map(() => ({ count: 0, seconds: 0 }));
  for (const { phase, seconds } of steps) {
    uses[phase].count++;
    uses[phase].seconds += seconds;
  }
  const total = uses.reduce((sum, use) => sum + use.seconds, 0);
  uses.forEach(({ count, seconds }, at) => {
    const share = total ? `, ${Math.round((100 * seconds) / total)}% of time` : "";
    const swatch = html("i", { style: `background:${phases[at].outline}` });
    const figures = html("span", { class: "hint" }, ` ${number(count)}${share}`);
    if (count) byId("legend").append(html("li", {}, swatch, phases[at].name, figures));
  });
}

function startStepper(data, steps) {
  const phases = data.phases.map(describePhase);
  const lanes = [...Map.groupBy(steps, (step) => step.rank)]
    .map(([rank, own]) => ({ rank, steps: own }))
    .sort((a, b) => a.rank - b.rank);
  lanes.forEach((lane, row) => lane.steps.forEach((step, at) => Object.assign(step, { lane: row, number: at })));
  // Merged files each have lines of their own, so there a line goes with a rank.
  const atLine = (line, rank) => steps.find((step) => step.line >= line && (rank == null || step.rank === Number(rank)));
  // A rank that stopped early is found only at the end, and blamed on its last line.
  for (const { line, rank, rule, detail } of data.report.findings) {
    const step = atLine(line, rank);
    if (step && !step.broken) Object.assign(step, { broken: true, late: [rule, detail] });
  }
  const broken = steps.filter((step) => step.broken);

  document.querySelector("main").hidden = false;
  byId("next-broken").hidden = !broken.length;
  drawLegend(phases, steps);
  const markMachine = drawMachine(phases, data.transitions, lanes);
  const markTimeline = drawTimeline(phases, lanes, select);
  const slider = byId("slider");
  let current, chunk;

  async function select(step) {
    if (!step) return;
    current = step;
    const own = lanes[step.lane].steps;
    const before = own[step.number - 1];
    Object.assign(slider, { max: own.length - 1, value: step.number });
    markMachine(step, before);
    markTimeline(step);
    const index = Math.floor(step.index / data.chunkSteps);
    if (chunk?.index !== index) chunk = { index, records: unpack(data.chunks[index], exact) };
    const record = (await chunk.records)[step.index % data.chunkSteps];
    if (step.late) record.findings = [step.late];
    if (step === current) drawStep(data, phases, step, before, record);
  }

  function go(at, lane = current.lane) {
    const own = lanes[clamp(lane, 0, lanes.length - 1)].steps;
    select(own[clamp(at, 0, own.length - 1)]);
  }

  const keys = {
    ArrowLeft: (stride) => go(current.number - stride),
    ArrowRight: (stride) => go(current.number + stride),
    Home: () => go(0),
    End: () => go(Infinity),
    n: () => select(broken.find((step) => step.index > current.index) ?? broken[0]),
    p: () => select(broken.findLast((step) => step.index < current.index) ?? broken.at(-1)),
  };
  // With one rank, these keys go on scrolling the page.
  if (lanes.length > 1) {
    keys.ArrowUp = () => go(current.number, current.lane - 1);
    keys.ArrowDown = () => go(current.number, current.lane + 1);
  }
  document.onkeydown = (event) => {
    if (!keys[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    keys[event.key](event.shiftKey ? 100 : 1);
  };
  byId("back").onclick = () => keys.ArrowLeft(1);
  byId("forward").onclick = () => keys.ArrowRight(1);
  byId("next-broken").onclick = keys.n;
  slider.oninput = () => go(slider.valueAsNumber);

  const linked = (hash) => {
    const [, line, rank] = hash.match(/^#line-(\d+)(?:-rank-(\d+))?$/) ?? [];
    return atLine(Number(line), rank);
  };
  window.onhashchange = () => select(linked(location.hash));
  byId("report").onclick = ({ target }) => {
    if (!target.hash) return;
    select(linked(target.hash));
    byId("step-title").scrollIntoView({ block: "nearest" });
  };
  select(linked(location.hash) ?? broken[0] ?? steps[0]);
}

const data = JSON.parse(byId("data").textContent);
const steps = (await unpack(data.outline)).map(([line, rank, phase, time, seconds, broken], index) => (
  { index, line, rank, phase, time, seconds, broken }
));
drawSummary(data);
if (steps.length) startStepper(data, steps);
