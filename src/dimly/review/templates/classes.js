// The Classes view: adding, renaming and merging classes, and the themes among the rows that fit no class.

// Send a change of classes. `message` is shown if it is undone. Every tab reloads once its status shows the new classes.
const changeClasses = (body, message) => (body.old || confirmNewClass()) && sendChange("classes", body, "The classes are changed.", (undoBody) => ({ path: "keys", body: undoBody, message }));

// Return the form that shows a class's size, and renames or merges it.
function classLine([old, rows, answers]) {
  const size = `${rows === null ? "Rows (still being counted)" : counted(rows, "row")} and ${counted(answers, "answer")}`;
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
  return element("form", { onsubmit: onSubmit(rename) }, name, " ", save, " ", about, effect);
}

// Return the line for a class that was renamed or merged, with its Undo button.
const formerLine = ([old, now, isMerged]) => element("p", {}, `“${old}” was ${isMerged ? "merged into" : "renamed"} “${now}”. `,
  button("Undo", () => changeClasses({ restored: old }, `${old} is ${now} again.`), `Restore ${old}`),
  isMerged ? note(`Answers that were given since then stay “${now}”.`) : "");

async function showClassSizes() {
  const { sizes, former } = await callServer("classes");
  // Do not redraw while a name is being typed.
  if (!$("names").contains(document.activeElement)) redrawIfChanged("names", sizes, () => sizes.map(classLine));
  redrawIfChanged("former", former, () => (former.length ? [element("h2", {}, "Earlier changes"), ...former.map(formerLine)] : []));
}

// Return the card that offers to make a theme into a class, with up to three of its phrases as keywords.
function themeCard({ rows, words, texts }) {
  const phrases = [...words.matchAll(/“(.+?)”/g)].slice(0, 3).map((match) => match[1]);
  const name = element("input", { ariaLabel: `Class for ${words}`, placeholder: "Class name", required: true });
  const add = () => changeClasses({ new: name.value, phrases }, "The new class is removed.");
  return element("form", { className: "card", onsubmit: onSubmit(add) },
    tag(`${counted(rows, "row")} · ${words}`), ...texts.filter(Boolean).map(note),
    name, " ", element("button", {}, "Make it a class"), phrases.length ? note(`Its keywords will be: ${phrases.join(", ")}.`) : "");
}

function showThemes(themes) {
  if ($("themes").contains(document.activeElement)) return;
  redrawIfChanged("themes", themes, () => (themes.length ? [element("h2", {}, "Themes among the rows that fit no class"), ...themes.map(themeCard)] : []));
}

$("adding").onsubmit = onSubmit(() => changeClasses({ new: $("added").value }, "The new class is removed."));
document.querySelector("[data-view=naming]").hidden = !setup.canChange;
