// Keyboard shortcuts for answering a row. No letter is a shortcut, so that a class's name can simply be typed.
let lastPress = { key: "", time: 0 };
// A second press of a key within this many milliseconds is taken for key bounce.
const BOUNCE_MS = 100;

// Return whether a key press repeats the last one so soon that it would answer the next row by accident.
function isBounce({ key, timeStamp }) {
  const last = lastPress;
  lastPress = { key, time: timeStamp, row: question?.row };
  return key === last.key && timeStamp - last.time < BOUNCE_MS && last.row !== question?.row;
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event, isTyping = target === $("search"), isInField = target.tagName === "INPUT";
  if (isFinished || event.altKey) return;
  if (event.ctrlKey || event.metaKey) {
    if (key.toLowerCase() !== "z" || event.shiftKey || event.repeat || (isInField && target.value)) return;
    undo();
  } else if (view !== "rows" || (target.matches("input, select") && !isTyping)) return;
  else if (target.matches("button, summary") && ["Enter", " "].includes(key)) return;
  else if (isTyping && ["ArrowDown", "ArrowUp"].includes(key)) highlightMatch(cursor + (key === "ArrowDown" ? 1 : -1));
  else if (key === "Escape") { $("search").value = ""; $("search").blur(); highlightMatch(0); }
  else if ((isTyping && key !== "Enter") || event.repeat) return;
  else if (isBounce(event)) event.stopPropagation();
  else if (key === "Enter") proposedClass() ? choose(proposedClass()) : setup.empty && !isTyping && confirmTicked();
  else if (key === " ") answer("");
  else if (key === "0" && offersNone) answerNone();
  else if (key === "/") $("search").focus();
  else {
    const label = setup.classes.find((name) => keyOf.get(name) === key);
    if (!label) return key.length === 1 && $("search").focus();
    choose(label);
  }
  event.preventDefault();
});
