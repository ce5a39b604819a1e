// The address names the step on show and the request that is followed: #line-42&request=7.

// Browsers refuse a page that rewrites its address more than a few times a second.
const ADDRESS_PAUSE_MS = 350;

// Merged files each have lines of their own, so there a line goes with a rank.
function addressOf({ line, rank }, request) {
  const step = `#line-${line}${data.merged ? `-rank-${rank}` : ""}`;
  if (!request) return step;
  return `${step}&${new URLSearchParams({ request: request.id, ...(lanes.length > 1 && { rank: request.rank }) })}`;
}

function readAddress(hash) {
  const [, line, rank] = hash.match(/^#line-(\d+)(?:-rank-(\d+))?(?:&|$)/) ?? [];
  const onRank = (item, wanted) => wanted == null || item.rank === Number(wanted);
  const named = new URLSearchParams(hash.slice(1));
  const [id, requestRank] = [named.get("request"), named.get("rank")];
  return {
    step: line && steps.find((step) => step.line >= Number(line) && onRank(step, rank)),
    request: requests.find((request) => request.id === id && onRank(request, requestRank)),
  };
}

// Stepping replaces the address, so that Back leaves the page in one go.
let [dueAddress, addressPause] = [null, null];
function writeAddress(address) {
  dueAddress = address;
  if (addressPause || !address) return;
  history.replaceState(null, "", address);
  dueAddress = null;
  addressPause = setTimeout(() => {
    addressPause = null;
    writeAddress(dueAddress);
  }, ADDRESS_PAUSE_MS);
}
