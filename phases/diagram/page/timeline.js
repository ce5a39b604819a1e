// The whole run is painted once on a canvas, above a close-up of the steps around the cursor.

const BROKEN = "#e0242d";

// Return a function that moves the cursor to a step. A click calls `select` with one.
function drawTimeline(phases, lanes, select) {
  const canvas = byId("overview");
  const context = canvas.getContext("2d", { willReadFrequently: true });
  const longest = Math.max(...lanes.map((lane) => lane.steps.length));
  const laneHeight = lanes.length > 8 ? 18 : 34;
  let [first, last] = [Infinity, -Infinity];
  for (const { time, seconds } of lanes.flatMap((lane) => lane.steps)) {
    [first, last] = [Math.min(first, time ?? NaN), Math.max(last, time + seconds)];
  }
  const timed = last > first;
  const byTime = byId("by-time");
  byId("by-time-label").hidden = !timed;
  byId("overview-ranks").append(...lanes.map((lane) => html("div", {}, `rank ${lane.rank}`)));
  canvas.style.height = `${lanes.length * laneHeight}px`;

  // Return where a step begins and ends, from 0 to 1.
  const span = (step) =>
    byTime.checked
      ? [(step.time - first) / (last - first), (step.time + step.seconds - first) / (last - first)]
      : [step.number / longest, (step.number + 1) / longest];

  let picture, current;
  function paint() {
    canvas.width = Math.max(1, Math.round(canvas.clientWidth * devicePixelRatio));
    canvas.height = Math.round(lanes.length * laneHeight * devicePixelRatio);
    const height = canvas.height / lanes.length;
    lanes.forEach((lane, row) => paintLane(context, phases, lane.steps, span, row * height, height));
    picture = context.getImageData(0, 0, canvas.width, canvas.height);
    const ends = byTime.checked ? ["0", duration(last - first)] : ["step 0", `step ${number(longest - 1)}`];
    byId("axis").replaceChildren(...ends.map((end) => html("span", {}, end)));
  }

  function show(step) {
    current = step;
    const [from, to] = span(step).map((share) => share * canvas.width);
    const height = canvas.height / lanes.length;
    context.putImageData(picture, 0, 0);
    context.strokeStyle = getComputedStyle(document.body).color;
    context.lineWidth = 2 * devicePixelRatio;
    context.strokeRect(from, step.lane * height + 1, to - from, height - 2);
    drawCloseUp(phases, lanes, step, longest, select);
  }

  canvas.onclick = ({ offsetX, offsetY }) => {
    const { steps } = lanes[clamp(Math.floor(offsetY / laneHeight), 0, lanes.length - 1)];
    select(steps.findLast((step) => span(step)[0] <= offsetX / canvas.clientWidth) ?? steps[0]);
  };
  byTime.onchange = window.onresize = () => {
    paint();
    show(current);
  };
  paint();
  return show;
}

// A pixel that several steps share shows each phase's part of it, stacked.
function paintLane(context, phases, steps, span, top, height) {
  const { width } = context.canvas;
  const margin = height * 0.12;
  const shares = Array.from({ length: width }, () => new Float64Array(phases.length));
  const broken = new Set();
  for (const step of steps) {
    const ends = span(step).map((share) => share * width);
    const [from, to] = ends[1] - ends[0] > 2 ? ends.map(Math.round) : ends; // Wide steps get crisp edges.
    for (let x = Math.floor(from); x < Math.min(to, width); x++) {
      shares[x][step.phase] += Math.min(to, x + 1) - Math.max(from, x);
    }
    if (step.broken) broken.add(Math.floor((from + to) / 2));
  }
  shares.forEach((column, x) => {
    const scale = (height - 2 * margin) / Math.max(1, column.reduce((sum, share) => sum + share));
    let y = top + margin;
    column.forEach((share, phase) => {
      context.fillStyle = phases[phase].outline;
      context.fillRect(x, y, 1, share * scale);
      y += share * scale;
    });
  });
  context.fillStyle = BROKEN;
  for (const x of broken) context.fillRect(x - 2, top, 5, height);
}

function drawCloseUp(phases, lanes, current, longest, select) {
  const count = Math.max(5, Math.floor(byId("overview").clientWidth / 46));
  const start = clamp(current.number - (count >> 1), 0, Math.max(0, longest - count));
  const cell = (step) => {
    if (!step) return html("div");
    const phase = phases[step.phase];
    const classes = `cell${step === current ? " current" : ""}${step.broken ? " broken" : ""}`;
    const title = `${phase.name}, step ${number(step.number)}`;
    const node = html("div", { class: classes, style: painted(phase), title }, phase.short);
    node.onclick = () => select(step);
    return node;
  };
  const rows = lanes.flatMap(({ rank, steps }) => [
    html("div", {}, `rank ${rank}`),
    html("div", { class: "cells" }, Array.from({ length: count }, (_, at) => cell(steps[start + at]))),
  ]);
  byId("closeup").replaceChildren(...rows);
}
