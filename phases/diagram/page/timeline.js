// The whole run is painted once on a canvas, above a close-up of the steps around the cursor.

const [BROKEN, FAILED] = ["#e0242d", "#8a1c7c"];

// Return `show`, which moves the cursor to a step, and `follow`, which dims all but a request's steps.
function drawTimeline(select) {
  const canvas = byId("overview");
  const context = canvas.getContext("2d", { willReadFrequently: true });
  const longest = Math.max(...lanes.map((lane) => lane.steps.length));
  const laneHeight = lanes.length > 8 ? 18 : 34;
  let [first, last] = [Infinity, -Infinity];
  for (const { time, seconds } of steps) {
    [first, last] = [Math.min(first, time ?? NaN), Math.max(last, time + (seconds ?? 0))];
  }
  const timed = last > first;
  const byTime = byId("by-time");
  byId("by-time-label").hidden = !timed;
  byId("overview-ranks").append(...lanes.map((lane) => html("div", {}, `rank ${lane.rank}`)));
  canvas.style.height = `${lanes.length * laneHeight}px`;

  // Return where a step begins and ends, from 0 to 1.
  const span = (step) =>
    byTime.checked
      ? [(step.time - first) / (last - first), (step.time + (step.seconds ?? 0) - first) / (last - first)]
      : [step.number / longest, (step.number + 1) / longest];

  let picture, current, followed;
  function paint() {
    canvas.width = Math.max(1, Math.round(canvas.clientWidth * devicePixelRatio));
    canvas.height = Math.round(lanes.length * laneHeight * devicePixelRatio);
    const height = canvas.height / lanes.length;
    context.globalAlpha = followed ? 0.3 : 1;
    lanes.forEach((lane, row) => paintLane(context, lane.steps, span, row * height, height));
    context.globalAlpha = 1;
    context.fillStyle = getComputedStyle(document.body).color;
    context.font = `${12 * devicePixelRatio}px sans-serif`;
    context.textBaseline = "middle";
    lanes.forEach((lane, row) => lane.steps.length || context.fillText("wrote no steps", 0, (row + 0.5) * height));
    if (followed) {
      const own = [...followed];
      const top = own[0].lane * height;
      paintLane(context, own, span, top, height);
      // A short request among many steps is narrower than a pixel, so a bar underlines it.
      const [from, to] = [span(own[0])[0], span(own.at(-1))[1]].map((share) => share * canvas.width);
      context.fillStyle = getComputedStyle(document.body).color;
      context.fillRect(from - 2, top + height * 0.9, to - from + 4, height * 0.1);
    }
    for (const [mark, colour] of [["failed", FAILED], ["broken", BROKEN]]) {
      context.fillStyle = colour;
      for (const step of steps.filter((own) => own[mark])) {
        const [from, to] = span(step);
        context.fillRect(Math.floor(((from + to) / 2) * canvas.width) - 2, step.lane * height, 5, height);
      }
    }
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
    drawCloseUp(step, longest, followed, select);
  }

  canvas.onclick = ({ offsetX, offsetY }) => {
    const { steps } = lanes[clamp(Math.floor(offsetY / laneHeight), 0, lanes.length - 1)];
    select(steps.findLast((step) => span(step)[0] <= offsetX / canvas.clientWidth) ?? steps[0]);
  };
  byTime.onchange = () => {
    paint();
    show(current);
  };
  paint();
  function follow(story) {
    followed = story && new Set(story.steps);
    paint();
  }
  return { show, follow };
}

// A pixel that several steps share shows each phase's part of it, stacked.
function paintLane(context, steps, span, top, height) {
  const { width } = context.canvas;
  const margin = height * 0.12;
  const shares = Array.from({ length: width }, () => new Float64Array(phases.length));
  for (const step of steps) {
    const ends = span(step).map((share) => share * width);
    const [from, to] = ends[1] - ends[0] > 2 ? ends.map(Math.round) : ends; // Wide steps get crisp edges.
    for (let x = Math.floor(from); x < Math.min(to, width); x++) {
      shares[x][step.phase] += Math.min(to, x + 1) - Math.max(from, x);
    }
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
}

function drawCloseUp(current, longest, followed, select) {
  const count = Math.max(5, Math.floor(byId("overview").clientWidth / 46));
  const start = clamp(current.number - (count >> 1), 0, Math.max(0, longest - count));
  const cell = (step) => {
    if (!step) return html("div");
    const phase = phases[step.phase];
    const marks = { current: step === current, broken: step.broken, failed: step.failed, other: followed?.has(step) === false };
    const classes = ["cell", ...Object.keys(marks).filter((mark) => marks[mark])].join(" ");
    const title = `${phase.name}, step ${number(step.number)}${step.failed ? ", failed" : ""}`;
    const node = html("div", { class: classes, style: painted(phase), title }, phase.short);
    node.onclick = () => select(step);
    return node;
  };
  const rows = lanes.flatMap(({ rank, steps }) => [
    html("div", {}, `rank ${rank}`),
    steps.length
      ? html("div", { class: "cells" }, Array.from({ length: count }, (_, at) => cell(steps[start + at])))
      : html("div", { class: "bad" }, "wrote no steps"),
  ]);
  byId("closeup").replaceChildren(...rows);
}
