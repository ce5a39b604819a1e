// A request is found by its id. Following it shows its steps, and what each of its rounds drafted and kept.

const MAX_MATCHES = 12;
const MAX_ROUNDS = 300; // This many are on show, around the cursor.
const PROMPT_TAIL = 200;

const nameOf = ({ id, rank }) => (lanes.length > 1 ? `${id} on rank ${rank}` : id);

// Return the request's steps, the rounds among them, and the end of its prompt. Stop if it is no longer wanted.
async function readRequest(request, wanted) {
  const story = { request, steps: [], rounds: [], prompt: "" };
  for (let index = request.first; index <= request.last && wanted(); index++) {
    const step = steps[index];
    if (step.rank !== request.rank) continue;
    const record = await recordOf(step);
    const at = record.requests?.indexOf(request.id) ?? -1;
    if (at < 0) continue;
    story.steps.push(step);
    const spelt = (field) => record[field]?.[at].map((id) => spelling(record, id));
    // After a preemption the prompt comes again, with the output so far.
    if (!story.rounds.length) story.prompt += spelt("inputs")?.join("") ?? "";
    const [draft, tokens, picked] = [draftOf(record, at), spelt("tokens"), record.picked?.[at]];
    if (draft?.path || tokens?.length || picked) story.rounds.push({ step, draft, tokens, picked });
  }
  return story;
}

// The drafter's first choice past the accepted path stands for all that was rejected.
function rejectedText({ parents, path = [], texts }) {
  if (!parents || !texts) return "";
  let text = "";
  for (let node = parents.indexOf(path.at(-1) ?? -1); node >= 0; node = parents.indexOf(node)) text += texts[node] ?? "";
  return text;
}

function drawRound({ step, draft, tokens, picked }, current, select) {
  const accepted = draft?.path?.length ?? 0;
  const tally = draft ? `${accepted} of ${draft.nodes} accepted` : "no draft";
  const rejected = draft && rejectedText(draft);
  const parts = tokens
    ? [
        accepted ? html("ins", {}, tokens.slice(0, accepted).join("")) : null,
        rejected ? html("del", {}, rejected.replaceAll("\n", "↵")) : null,
        tokens.slice(accepted).join(""),
      ]
    : [draft ? `${accepted}/${draft.nodes}` : `+${picked}`];
  const classes = `round${tokens ? "" : " tally"}${step === current ? " current" : ""}`;
  const node = html("span", { class: classes, title: `step ${number(step.number)}: ${tally}` }, parts);
  node.onclick = () => select(step);
  return node;
}

function drawStory(story, current, select) {
  byId("following").hidden = byId("story").hidden = !story;
  if (!story) return;
  const { request, rounds, prompt } = story;
  const figures = [
    counted(request.steps, "step"),
    request.picked && `${counted(request.picked, "token")} picked`,
    request.drafted && `${number(request.accepted)} of ${number(request.drafted)} drafts accepted`,
  ];
  byId("followed").replaceChildren(
    html("b", {}, `request ${nameOf(request)}`),
    html("span", { class: "hint" }, ` ${figures.filter(Boolean).join(" · ")}`),
  );
  const near = rounds.findLastIndex((round) => round.step.index <= current.index);
  const start = clamp(near - MAX_ROUNDS / 2, 0, Math.max(0, rounds.length - MAX_ROUNDS));
  const shown = rounds.slice(start, start + MAX_ROUNDS);
  const leftOut = (count, when) => (count ? html("span", { class: "hint" }, ` (${counted(count, `${when} round`)}) `) : null);
  const tail = prompt.length > PROMPT_TAIL ? `…${prompt.slice(-PROMPT_TAIL)}` : prompt;
  const key = rounds.some((round) => round.tokens)
    ? [html("ins", {}, "accepted"), " ", html("del", {}, "rejected"), " picked by the target"]
    : "Each round's accepted and drafted nodes. The text needs a trace with tokens: generate --trace-tokens";
  const text = html(
    "p",
    { class: "rounds" },
    tail ? html("span", { class: "prompt" }, tail.replaceAll("\n", "↵")) : null,
    leftOut(start, "earlier"),
    shown.map((round) => drawRound(round, current, select)),
    leftOut(rounds.length - start - shown.length, "later"),
  );
  byId("story").replaceChildren(...(rounds.length ? [text, html("p", { class: "hint" }, key)] : []));
  text.scrollTop = (text.querySelector(".current")?.offsetTop ?? 0) - text.clientHeight / 2;
}

// Typing lists the requests whose ids contain the text, exact matches first. Enter follows the first of them.
function startSearch(follow) {
  const input = byId("find");
  let matches;
  input.oninput = () => {
    const text = input.value.trim().toLowerCase();
    const containing = requests.filter(({ id }) => id.toLowerCase().includes(text));
    const exact = ({ id }) => id.toLowerCase() === text;
    matches = [...containing.filter(exact), ...containing.filter((request) => !exact(request))];
    const buttons = matches.slice(0, MAX_MATCHES).map((request) => {
      const button = html("button", {}, nameOf(request));
      button.onclick = () => follow(request);
      return button;
    });
    const more = matches.length - buttons.length;
    const note = more ? `and ${number(more)} more` : matches.length ? "" : "no such request";
    byId("matches").replaceChildren(...buttons, html("span", { class: "hint" }, note));
  };
  input.onkeydown = ({ key }) => {
    if (key === "Enter" && matches.length) follow(matches[0]);
    if (key === "Escape" || (key === "Enter" && matches.length)) input.blur();
  };
  input.oninput();
  byId("requests").hidden = !requests.length;
}
