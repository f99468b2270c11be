// The rules and voters, and keywords to try, keep and remove.
let shownTables = "", shownKept = "";

function showSources({ rules, voters, spare }) {
  if (shownTables === (shownTables = JSON.stringify([rules, voters, spare]))) return;
  const part = (title, lines) => (lines.length ? [element("h2", {}, title), element("div", { className: "scroll" }, table(lines))] : []);
  $("tables").replaceChildren(...part("Rules", rules), ...part("Voters", voters), note(rules.length + voters.length ? spare : "There are no rules or voters yet."));
}

const keyword = () => ({ label: $("meaning").value, phrase: $("phrase").value });

async function preview() {
  const asked = keyword(), found = asked.phrase.trim() && await call("preview", asked);
  if (JSON.stringify(asked) !== JSON.stringify(keyword())) return;
  $("keep").disabled = !found?.rows || found.is_a_rule;
  if (!found?.rows) return $("preview").replaceChildren(found ? note("No text holds it. Phrases match whole words.") : "");
  const record = !found.checked ? "None of them has been checked."
    : `It is right on ${found.right} of the ${counted(found.checked, "checked row")} among them (${found.interval.map(percent).join(" to ")}).`;
  $("preview").replaceChildren(
    element("p", {}, `It covers ${counted(found.rows, "row")} (${percent(found.share)}), of which ${found.new} have no evidence yet. ${record}`),
    found.is_a_rule ? note("It is already a rule for that class.") : "",
    table([["For example", "Checked as"], ...found.examples]));
}

function tryOut(label, phrase) {
  [$("meaning").value, $("phrase").value] = [label, phrase];
  $("phrase").focus();
  $("phrase").oninput();
}

async function showSuggestions() {
  const { phrases } = await call("suggestions");
  $("suggested").replaceChildren(phrases.length ? note("Your answers suggest these. They were chosen on those answers, which flatter them.") : "",
    ...phrases.map(([phrase, label, right, total]) =>
      element("button", { type: "button", onclick: () => tryOut(label, phrase) }, `${phrase}: ${label} (${right} of ${total})`)));
}

function setKept({ label, phrase }, isKept) {
  return change(async () => {
    showStatus(await call("keep", { label, phrase, is_kept: isKept }));
    const said = `“${phrase}” is ${isKept ? "no longer" : "again"} a rule.`;
    remember({ path: "keep", body: { label, phrase, is_kept: !isKept }, said });
    $("saved").textContent = `${isKept ? "Kept" : "Removed"} “${phrase}” for ${label}. The next refit follows that.`;
    $("phrase").value = "";
    await preview();
  });
}

function showKept(kept) {
  if (shownKept === (shownKept = JSON.stringify(kept))) return;
  const remove = (label, phrase) => element("button",
    { ariaLabel: `Remove ${phrase}`, onclick: once(() => setKept({ label, phrase }, false)) }, "Remove");
  const edit = (label, phrase) => element("button",
    { ariaLabel: `Edit ${phrase}`, onclick: once(() => setKept({ label, phrase }, false).then(() => tryOut(label, phrase))) }, "Edit");
  const lines = kept.map(([label, phrase]) => [phrase, label, edit(label, phrase), remove(label, phrase)]);
  $("kept").replaceChildren(lines.length ? table([["Kept here", "Means", "", ""], ...lines]) : "");
}

$("meaning").append(...options(setup.classes));
$("keyword").hidden = !setup.hasText;
$("phrase").oninput = $("meaning").onchange = () => preview().catch((error) => complain(error.message));
$("keyword").onsubmit = (event) => {
  event.preventDefault();
  if (!$("keep").disabled) setKept(keyword(), true);
};
