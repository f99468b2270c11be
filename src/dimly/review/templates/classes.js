// The classes: to add, rename and merge, and the themes among the rows that fit none.
// The next status shows that the classes have changed, and every tab then loads the page again.
const changeClasses = (body, said) => (body.old || mayChangeClasses()) && act("classes", body, "The classes are changed.", (undoing) => ({ path: "keys", body: undoing, said }));

function classLine([old, rows, answers]) {
  const size = `${rows === null ? "Its rows (being counted)" : counted(rows, "row")} and ${counted(answers, "answer")}`;
  const effect = element("p", { className: "note", role: "status" });
  const name = element("input", { value: old, ariaLabel: `Name of ${old}`, oninput: () => {
    const next = name.value.trim(), isMerge = setup.classes.includes(next);
    save.hidden = !next || next === old;
    save.textContent = isMerge ? "Merge" : "Rename";
    effect.textContent = save.hidden ? "" : `${size} will ${isMerge ? "join those of" : "be called"} “${next}”. You can undo that here.`;
  } });
  const save = element("button", { className: "primary", hidden: true });
  const rename = () => save.hidden || changeClasses({ old, new: name.value.trim() }, `${old} is a class again.`);
  const about = element("span", { className: "note" }, (old === setup.other ? "none of the others · " : "") + size);
  return element("form", { onsubmit: submitted(rename) }, name, " ", save, " ", about, effect);
}

const formerLine = ([old, now, isMerged]) => element("p", {}, `“${old}” was ${isMerged ? "merged into" : "renamed"} “${now}”. `,
  button("Undo", () => changeClasses({ restored: old }, `${old} is ${now} again.`), `Restore ${old}`),
  isMerged ? note(`Answers that were given since then stay “${now}”.`) : "");

async function showClassSizes() {
  const { sizes, former } = await call("classes");
  // A name that is being typed must not vanish under a refit.
  if (!$("names").contains(document.activeElement)) fill("names", sizes, () => sizes.map(classLine));
  fill("former", former, () => (former.length ? [element("h2", {}, "Earlier changes"), ...former.map(formerLine)] : []));
}

function themeCard({ rows, words, texts }) {
  const phrases = [...words.matchAll(/“(.+?)”/g)].slice(0, 3).map((found) => found[1]);
  const name = element("input", { ariaLabel: `Class for ${words}`, placeholder: "Its name", required: true });
  const add = () => changeClasses({ new: name.value, phrases }, "The class is taken back.");
  return element("form", { className: "card", onsubmit: submitted(add) },
    tag(`${counted(rows, "row")} · ${words}`), ...texts.filter(Boolean).map(note),
    name, " ", element("button", {}, "Make it a class"), phrases.length ? note(`Its keywords will be: ${phrases.join(", ")}.`) : "");
}

function showThemes(themes) {
  if ($("themes").contains(document.activeElement)) return;
  fill("themes", themes, () => (themes.length ? [element("h2", {}, "Themes among the rows that fit no class"), ...themes.map(themeCard)] : []));
}

$("adding").onsubmit = submitted(() => changeClasses({ new: $("added").value }, "The class is taken back."));
document.querySelector("[data-view=naming]").hidden = !setup.canChange;
