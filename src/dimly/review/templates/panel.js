// The side panel's figures, and the final result after Finish. Their sentences come from the server.
const line = (text, className = "") => element("p", { className }, text);

// Show the measured accuracy and the bar of its confidence interval.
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
  redrawIfChanged("verdict", verdict, () => [tag(verdict.tag), ...verdict.lead.map(note),
    element("details", { open: isOpen, hidden: !verdict.rest.length }, element("summary", { ariaLabel: "More figures" }, "Other figures"), ...verdict.rest.map(note))]);
  $("outlook").textContent = outlook;
  redrawIfChanged("voters", [voters, spare], () => (voters.length ? [element("h2", {}, "Voters"), table(voters), note(spare)] : []));
  showThemes(themes);
}

// After Finish, replace the page with a waiting message, and then with the final verdict.
function showResult({ finishing, verdict, folder }) {
  $("desk").hidden = $("finish").parentNode.hidden = finishing;
  $("result").hidden = !finishing;
  isFinished = Boolean(verdict);
  const { colour = "grey", sizes = [], lead = [], confusion = [], advice = [], rest = [], warnings = [], notes = [] } = verdict ?? {};
  // A result with warnings is never shown in green.
  $("result").className = `verdict ${colour === "green" && warnings.length ? "amber" : colour}`;
  redrawIfChanged("result", [finishing, verdict], () => (!isFinished ? [tag("Fitting with every answer…")] : [
    tag(["Finished", verdict.tag, warnings.length && counted(warnings.length, "warning")].filter(Boolean).join(" · ")),
    ...sizes.map((text) => line(text)), ...lead.map((text, i) => line(text, i ? "" : "lead")),
    ...confusion.map((text) => line(text)), ...warnings.map((text) => line(`Warning: ${text}`)),
    ...advice.map((text) => line(text, "advice")), ...[...rest, ...notes].map((text) => line(text)),
    line(`Every file in ${folder} is up to date. Open report.html there for the details.`)]));
}

// `others` has the names of the reviewers in other open tabs.
let others = [], wasRefitting = false, lastError = "";

// Update the whole page from the server's status.
function showStatus(status) {
  // Reload the page if the classes or the row positions have changed, but never in the middle of a change.
  isStale = JSON.stringify(status.naming) !== JSON.stringify([setup.classes, setup.other, setup.numbering]);
  if (isStale) return isBusy || location.reload();
  if (status.figures) showFigures(status.figures);
  showGoal(status);
  showComparison(status);
  $("progress").textContent = `${counted(status.answered, "answer")} so far. ` + (status.refitting ? "Refitting…" : "Up to date.");
  if (status.error || $("problem").textContent === lastError) showError(status.error);
  lastError = status.error;
  showResult(status);
  if (wasRefitting && !status.refitting && ["sources", "naming"].includes(view)) showingErrors(loadView)();
  [others, wasRefitting] = [status.others, status.refitting];
}

$("finish").onclick = () => {
  const question = `Another tab is still open (${others.join(", ")}). Finish for everyone?`;
  if (!others.length || confirm(question)) runChange(async () => showStatus(await callServer("finish", {})));
};
