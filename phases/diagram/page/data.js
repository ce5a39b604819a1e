// The outline of every step is unpacked at once. Whole lines stay packed until they are needed.

const data = JSON.parse(byId("data").textContent);

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return JSON.parse(await new Response(stream).text());
}

let lastChunk;
async function recordOf(step) {
  const index = Math.floor(step.index / data.chunkSteps);
  if (lastChunk?.index !== index) lastChunk = { index, records: unpack(data.chunks[index]) };
  return (await lastChunk.records)[step.index % data.chunkSteps];
}

const phases = data.phases.map(({ name, colours }, at) => {
  const hue = (at * 137 + 230) % 360;
  const [fill, outline] = colours ?? [`hsl(${hue} 60% 90%)`, `hsl(${hue} 50% 50%)`];
  const words = name.split("_");
  const short = words.map((word, n) => word.slice(0, n < words.length - 1 ? 1 : 3)).join("·");
  return { name, fill, outline, short };
});

const lanes = data.ranks.map((rank) => ({ rank, steps: [] }));
const laneOf = new Map(data.ranks.map((rank, lane) => [rank, lane]));
const steps = (await unpack(data.outline)).map(([line, rank, phase, time, seconds, broken, failed], index) => {
  const lane = laneOf.get(rank);
  const step = { index, line, rank, lane, number: lanes[lane].steps.length, phase, time, seconds, broken, failed };
  lanes[lane].steps.push(step);
  return step;
});
// A rank that stopped early is found only at the end, and blamed on its last step.
for (const [rank, rule, detail] of data.lateFindings) {
  const last = lanes[laneOf.get(rank)]?.steps.at(-1);
  if (last) Object.assign(last, { broken: true, lateFinding: [rule, detail] });
}

const requests = (await unpack(data.requests)).map(([rank, id, first, last, steps, picked, drafted, accepted]) => (
  { rank, id, first, last, steps, picked, drafted, accepted }
));
