// The goal: the form that sets it, the progress toward it, and when to stop.

// Set an element's text only if it differs, so that a screen reader does not repeat it.
const setText = (id, text) => { if ($(id).textContent !== text) $(id).textContent = text; };

// Show the goal's progress and advice, and fill in its form unless that is open.
function showGoal({ goal, aims, figures, comparison }) {
  const kind = ["certify", "accept", "within"].find((name) => name in aims);
  $("done").hidden = !goal;
  $("done").value = goal?.done ?? 0;
  setText("how-far", goal?.sentence ?? (kind ? "Working it out…" : ""));
  setText("advice", goal?.advice ?? (kind || comparison?.is_open ? "" : figures?.verdict.advice.join(" ") ?? ""));
  $("outlook").hidden = Boolean(kind || comparison?.is_open);
  $("stop").hidden = !goal?.is_reached;
  setText("stop", goal?.is_reached ? `${goal.sentence} You can stop here, and press Finish.` : "");
  $("aiming").firstElementChild.textContent = kind ? "Change the goal" : "Set a goal";
  if ($("aiming").open) return;
  if (kind) [$("kind").value, $(kind).value] = [kind, toPercent(aims[kind])];
  if (aims.accuracy) $("target").value = toPercent(aims.accuracy);
  if (aims.focus) $("focus").value = aims.focus;
  showGoalFields();
}

// Return whether a class may be added. If the goal has been reached, ask the user first.
const confirmNewClass = () => $("stop").hidden || confirm("The goal was reached without this class. If you add it, the goal must be reached again. Add it?");

const toPercent = (share) => Number((100 * share).toFixed(4));
const shareFromField = (id) => Number(($(id).value / 100).toFixed(6));

// Show and enable only the fields for the chosen kind of goal.
function showGoalFields() {
  for (const field of $("aim").querySelectorAll("[data-for]")) {
    field.hidden = (field.control ?? field).disabled = field.dataset.for !== $("kind").value;
  }
}

$("aim").onsubmit = onSubmit(async () => {
  const kind = $("kind").value, keys = { goal: kind ? { [kind]: shareFromField(kind) } : {} };
  if (kind === "within") keys.goal.of = $("focus").value;
  if (kind === "accept") keys.goal.at = shareFromField("target");
  await sendChange("keys", { keys }, kind ? "The goal is set." : "There is no goal.", (body) => ({ path: "keys", body, message: "The goal is as it was." }));
  $("aiming").open = false;
  $(view).focus();
});
$("kind").onchange = showGoalFields;
$("focus").append(...options(setup.classes));
$("aiming").hidden = !setup.canAim;
