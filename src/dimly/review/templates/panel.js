// The figures beside the rows, and the result of a finish.
function showStatus(status) {
  // With other classes the page is loaded again, but never in the middle of a change.
  isStale = JSON.stringify(status.naming) !== JSON.stringify([setup.classes, setup.other]);
  if (isStale) return isBusy || location.reload();
  const { accuracy = {}, outlook } = status.figures ?? {}, labels = accuracy.labels, majority = accuracy["majority vote"];
  $("range").hidden = !labels;
  if (labels) {
    const span = `${percent(labels.lower)} to ${percent(labels.upper)}`;
    // From a few checks, the estimate by itself would mislead.
    const isWide = labels.upper - labels.lower > 0.15 || labels.accuracy >= 0.995;
    $("accuracy").replaceChildren(...(isWide ? [span] : [percent(labels.accuracy), element("small", {}, span)]));
    Object.assign($("interval").style, { left: percent(labels.lower), width: percent(labels.upper - labels.lower) });
    $("estimate").style.left = percent(labels.accuracy);
  } else $("accuracy").textContent = "Unknown";
  $("basis").textContent = !labels ? "The rows that are drawn at random will measure it."
    : `Measured on ${counted(labels.n, "drawn row")}.` + (majority ? ` The majority vote gets ${percent(majority.accuracy)}.` : "");
  $("known").textContent = labels ? status.figures.sentences.join(" ") : "";
  $("outlook").textContent = !outlook ? "Working it out…" : !outlook.answers ? "Every row has been checked."
    : `Another ${counted(outlook.answers, "answer")} should correct about ${counted(outlook.corrected, "label")} ` +
      `(${(100 * outlook.gain).toFixed(1)} points), besides what the model learns, and give the accuracy to within ` +
      `${Math.round(100 * outlook.margin)} points.`;
  $("progress").textContent = `${counted(status.answered, "answer")} so far. ` + (status.refitting ? "Refitting…" : "Up to date.");
  if (status.figures) showSources(status.figures);
  if (status.figures) showThemes(status.figures.themes);
  showKept(status.kept);
  if (status.error) complain(status.error);
  $("desk").hidden = $("finish").parentNode.hidden = status.finishing;
  $("result").hidden = !status.finishing;
  isOver = Boolean(status.lines);
  $("result").className = `verdict ${status.colour ?? "grey"}`;
  const lines = isOver ? [...status.lines, `Every file in ${status.folder} is up to date. Open report.html there for the details.`] : [];
  $("result").replaceChildren(element("p", { className: "tag" }, isOver ? "Finished" : "Fitting with every answer…"),
    ...lines.map((line, i) => element("p", { className: i ? "" : "lead" }, line)));
}
