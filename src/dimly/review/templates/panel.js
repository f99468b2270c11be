// The figures beside the rows, and the result of a finish. All their words come from the server.
const line = (text, className = "") => element("p", { className }, text);

function showAccuracy(measured) {
  const percent = (share) => 100 * share + "%", [leading, interval] = measured?.words ?? ["Unknown", ""];
  $("accuracy").replaceChildren(leading, element("small", {}, interval));
  $("range").hidden = !measured;
  if (!measured) return;
  Object.assign($("interval").style, { left: percent(measured.lower), width: percent(measured.upper - measured.lower) });
  $("estimate").style.left = percent(measured.accuracy);
}

function showFigures({ accuracy, verdict, outlook, voters, spare, themes }) {
  showAccuracy(accuracy);
  $("verdict").className = verdict.colour;
  const isOpen = Boolean($("verdict").querySelector("details")?.open);
  fill("verdict", verdict, () => [tag(verdict.tag), ...verdict.lead.map(note),
    element("details", { open: isOpen, hidden: !verdict.rest.length }, element("summary", { ariaLabel: "More figures" }, "Other figures"), ...verdict.rest.map(note))]);
  $("outlook").textContent = outlook;
  fill("voters", [voters, spare], () => (voters.length ? [element("h2", {}, "Voters"), table(voters), note(spare)] : []));
  showThemes(themes);
}

function showResult({ finishing, verdict, folder }) {
  $("desk").hidden = $("finish").parentNode.hidden = finishing;
  $("result").hidden = !finishing;
  isOver = Boolean(verdict);
  const { colour = "grey", sizes = [], lead = [], confusion = [], advice = [], rest = [], warnings = [], notes = [] } = verdict ?? {};
  // Green would say that all is well.
  $("result").className = `verdict ${colour === "green" && warnings.length ? "amber" : colour}`;
  fill("result", [finishing, verdict], () => (!isOver ? [tag("Fitting with every answer…")] : [
    tag(["Finished", verdict.tag, warnings.length && counted(warnings.length, "warning")].filter(Boolean).join(" · ")),
    ...sizes.map((text) => line(text)), ...lead.map((text, i) => line(text, i ? "" : "lead")),
    ...confusion.map((text) => line(text)), ...warnings.map((text) => line(`Warning: ${text}`)),
    ...advice.map((text) => line(text, "advice")), ...[...rest, ...notes].map((text) => line(text)),
    line(`Every file in ${folder} is up to date. Open report.html there for the details.`)]));
}

let others = [], wasRefitting = false, lastError = "";

function showStatus(status) {
  // With other classes or rows the page is loaded again, but never in the middle of a change.
  isStale = JSON.stringify(status.naming) !== JSON.stringify([setup.classes, setup.other, setup.numbering]);
  if (isStale) return isBusy || location.reload();
  if (status.figures) showFigures(status.figures);
  showGoal(status);
  showComparison(status);
  $("progress").textContent = `${counted(status.answered, "answer")} so far. ` + (status.refitting ? "Refitting…" : "Up to date.");
  if (status.error || $("problem").textContent === lastError) complain(status.error);
  lastError = status.error;
  showResult(status);
  if (wasRefitting && !status.refitting && ["sources", "naming"].includes(view)) reporting(load)();
  [others, wasRefitting] = [status.others, status.refitting];
}

$("finish").onclick = () => {
  const question = `Another tab is still open (${others.join(", ")}). Finish for everyone?`;
  if (!others.length || confirm(question)) change(async () => showStatus(await call("finish", {})));
};
