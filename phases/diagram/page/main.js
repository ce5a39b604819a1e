// This script keeps the views on one step, and on the request that is followed.

function startStepper() {
  const marked = steps.filter((step) => step.broken || step.failed);
  const kinds = [marked.some((step) => step.broken) && "broken rule", marked.some((step) => step.failed) && "failed step"];
  document.querySelector("main").hidden = false;
  Object.assign(byId("next-marked"), { hidden: !marked.length, textContent: `Next ${kinds.filter(Boolean).join(" or ")}` });
  drawLegend();
  const markMachine = drawMachine(data.transitions);
  const timeline = drawTimeline(select);
  const slider = byId("slider");
  let current, wanted, story;

  async function select(step) {
    if (!step) return;
    current = step;
    const own = lanes[step.lane].steps;
    const before = own[step.number - 1];
    Object.assign(slider, { max: own.length - 1, value: step.number });
    writeAddress(addressOf(step, wanted));
    markMachine(step, before);
    timeline.show(step);
    drawStory(story, step, select);
    const record = await recordOf(step);
    if (step === current) drawStep(step, before, record, story?.request, follow);
  }

  // Stay on `step` if one is given, and else go to the request's first. With no request, stop following.
  async function follow(request, step) {
    wanted = request;
    const read = request && (await readRequest(request, () => wanted === request));
    if (wanted !== request) return;
    story = read;
    timeline.follow(story);
    select(step ?? story?.steps[0] ?? current);
  }

  function go(at, lane = lanes[current.lane]) {
    if (lane) select(lane.steps[clamp(at, 0, lane.steps.length - 1)]);
  }

  const after = (some) => some.find((step) => step.index > current.index);
  const before = (some) => some.findLast((step) => step.index < current.index);
  const keys = {
    ArrowLeft: (stride) => go(current.number - stride),
    ArrowRight: (stride) => go(current.number + stride),
    Home: () => go(0),
    End: () => go(Infinity),
    n: () => select(after(marked) ?? marked[0]),
    p: () => select(before(marked) ?? marked.at(-1)),
    j: () => select(after(story?.steps ?? [])),
    k: () => select(before(story?.steps ?? [])),
    "/": () => byId("find").select(),
    Escape: () => follow(undefined),
  };
  // With one rank, these keys go on scrolling the page. They pass over a silent rank.
  if (lanes.length > 1) {
    const neighbour = (some) => some.find((lane) => lane.steps.length) ?? null;
    keys.ArrowUp = () => go(current.number, neighbour(lanes.slice(0, current.lane).reverse()));
    keys.ArrowDown = () => go(current.number, neighbour(lanes.slice(current.lane + 1)));
  }
  document.onkeydown = (event) => {
    if (!keys[event.key] || event.altKey || event.ctrlKey || event.metaKey || event.target === byId("find")) return;
    event.preventDefault();
    keys[event.key](event.shiftKey ? 100 : 1);
  };
  const buttons = { back: "ArrowLeft", forward: "ArrowRight", "next-marked": "n", earlier: "k", later: "j", unfollow: "Escape" };
  for (const [id, key] of Object.entries(buttons)) byId(id).onclick = () => keys[key](1);
  slider.oninput = () => go(slider.valueAsNumber);
  startSearch(follow);

  function open(hash, fallback) {
    const { step, request } = readAddress(hash);
    select(step ?? (request && steps[request.first]) ?? fallback);
    if (request !== wanted) follow(request, current);
  }
  window.onhashchange = ({ newURL }) => open(new URL(newURL).hash);
  window.onresize = () => {
    timeline.follow(story);
    select(current);
  };
  byId("report").onclick = (event) => {
    if (!event.target.hash) return;
    event.preventDefault();
    select(readAddress(event.target.hash).step);
    byId("step-title").scrollIntoView({ block: "nearest" });
  };
  open(location.hash, marked[0] ?? steps[0]);
}

drawSummary();
if (steps.length) startStepper();
