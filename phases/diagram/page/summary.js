// These views sum up the whole run: the verdict, the totals, the report and the legend.

function drawSummary() {
  const { name, header, report } = data;
  const broken = Object.entries(report.broken).map(([rule, count]) => `${rule} (${number(count)})`);
  document.title = `${name} · specphase trace`;
  byId("name").append(name);
  byId("verdict").append(broken.join(", ") || (report.gaps.length ? "cannot pass" : "no rule broken"));
  byId("verdict").classList.toggle("bad", broken.length + report.gaps.length > 0);
  const drafted = sum(requests, (request) => request.drafted);
  const totals = {
    engine: header.engine,
    steps: number(report.steps),
    "failed steps": number(sum(steps, (step) => step.failed)),
    ranks: report.ranks,
    requests: requests.length ? number(requests.length) : null,
    "draft depth": header.max_draft_len,
    "draft nodes": header.max_total_draft_tokens,
    accepted: drafted ? `${number(sum(requests, (request) => request.accepted))} of ${number(drafted)}` : null,
  };
  if (totals["failed steps"] === "0") delete totals["failed steps"];
  for (const [term, value] of Object.entries(totals)) {
    if (value == null) continue;
    const kind = term === "failed steps" ? { class: "failed" } : {};
    byId("totals").append(html("div", kind, html("dt", {}, term), html("dd", {}, `${value}`)));
  }
  drawReport(report);
}

function drawReport(report) {
  const place = ({ line, rank }) => {
    if (!lanes[laneOf.get(rank)]?.steps.length) return `rank ${rank}`; // A silent rank has no line to show.
    return html("a", { href: addressOf({ line, rank }) }, `${data.merged ? `rank ${rank}, ` : ""}line ${line}`);
  };
  const finding = (own) => html("li", { class: "bad" }, place(own), `: ${own.rule} broken in ${own.phase}: ${own.detail}`);
  const unlisted = sum(Object.values(report.broken), (count) => count) - report.findings.length;
  const more = `and ${number(unlisted)} more, not listed here: the timeline marks their steps, and n goes to the next`;
  const skipped = Object.entries(report.not_checked).map(([check, needs]) => html("li", {}, html("code", {}, check), ` needs ${needs}`));
  filled(byId("report"), {}, [
    html("h2", {}, "Rules"),
    html(
      "ul",
      {},
      report.gaps.map((gap) => html("li", { class: "bad" }, gap)),
      report.findings.map(finding),
      unlisted ? html("li", { class: "bad" }, more) : null,
      report.notes.map((note) => html("li", {}, `Note: ${note}`)),
      html("li", {}, `Checked: ${report.checked.join(", ") || "nothing"}`),
    ),
    skipped.length ? html("details", {}, html("summary", {}, `Not checked (${skipped.length})`), html("ul", {}, skipped)) : null,
  ]);
}

// A step with no `seconds` took an unknown time, which is not the same as none.
function drawLegend() {
  const uses = phases.map(() => ({ count: 0, timed: 0, seconds: 0 }));
  for (const { phase, seconds } of steps) {
    uses[phase].count++;
    uses[phase].timed += seconds != null;
    uses[phase].seconds += seconds ?? 0;
  }
  const total = sum(uses, (use) => use.seconds);
  const whole = uses.every((use) => use.timed === use.count) ? "time" : "measured time";
  const share = ({ count, timed, seconds }) => {
    if (!total) return "";
    if (!timed) return ", not timed";
    const percent = Math.round((100 * seconds) / total);
    return `, ${percent || "<1"}% of ${whole}${timed < count ? ` (${number(timed)} timed)` : ""}`;
  };
  uses.forEach((use, at) => {
    const swatch = html("i", { style: `background:${phases[at].outline}` });
    const figures = html("span", { class: "hint" }, ` ${number(use.count)}${share(use)}`);
    if (use.count) byId("legend").append(html("li", {}, swatch, phases[at].name, figures));
  });
}
