// The goal: setting it, how far it is, and when to stop.
const say = (id, text) => { if ($(id).textContent !== text) $(id).textContent = text; };

function showGoal({ goal, aims, figures, comparison }) {
  const kind = ["certify", "accept", "within"].find((one) => one in aims);
  $("done").hidden = !goal;
  $("done").value = goal?.done ?? 0;
  say("how-far", goal?.sentence ?? (kind ? "Working it out…" : ""));
  say("advice", goal?.advice ?? (kind || comparison?.is_open ? "" : figures?.verdict.advice.join(" ") ?? ""));
  $("outlook").hidden = Boolean(kind || comparison?.is_open);
  $("stop").hidden = !goal?.is_reached;
  say("stop", goal?.is_reached ? `${goal.sentence} You can stop here, and press Finish.` : "");
  $("aiming").firstElementChild.textContent = kind ? "Change the goal" : "Set a goal";
  if ($("aiming").open) return;
  if (kind) [$("kind").value, $(kind).value] = [kind, inPercent(aims[kind])];
  if (aims.accuracy) $("target").value = inPercent(aims.accuracy);
  if (aims.focus) $("focus").value = aims.focus;
  showGoalFields();
}

const mayChangeClasses = () => $("stop").hidden || confirm("The goal was reached without this class, and must then be reached anew. Add it?");

const inPercent = (share) => Number((100 * share).toFixed(4));
const shareIn = (id) => Number(($(id).value / 100).toFixed(6));

function showGoalFields() {
  for (const field of $("aim").querySelectorAll("[data-for]")) {
    field.hidden = (field.control ?? field).disabled = field.dataset.for !== $("kind").value;
  }
}

$("aim").onsubmit = submitted(async () => {
  const kind = $("kind").value, keys = { goal: kind ? { [kind]: shareIn(kind) } : {} };
  if (kind === "within") keys.goal.of = $("focus").value;
  if (kind === "accept") keys.goal.at = shareIn("target");
  await act("keys", { keys }, kind ? "The goal is set." : "There is no goal.", (body) => ({ path: "keys", body, said: "The goal is as it was." }));
  $("aiming").open = false;
  $(view).focus();
});
$("kind").onchange = showGoalFields;
$("focus").append(...options(setup.classes));
$("aiming").hidden = !setup.canAim;
