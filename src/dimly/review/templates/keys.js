// The keys that answer a row. No letter is a shortcut, so that a class's name can simply be typed.
let lastPress = { key: "", time: 0 };
// Milliseconds within which a second press of a key is a bounce.
const BOUNCE = 100;

function isBounce({ key, timeStamp }) {
  const last = lastPress;
  lastPress = { key, time: timeStamp, row: question?.row };
  return key === last.key && timeStamp - last.time < BOUNCE && last.row !== question?.row;
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event, isTyping = target === $("search"), isInField = target.tagName === "INPUT";
  if (isOver || event.altKey) return;
  if (event.ctrlKey || event.metaKey) {
    if (key.toLowerCase() !== "z" || event.shiftKey || event.repeat || (isInField && target.value)) return;
    undo();
  } else if (view !== "rows" || (target.matches("input, select") && !isTyping)) return;
  else if (target.matches("button, summary") && ["Enter", " "].includes(key)) return;
  else if (isTyping && ["ArrowDown", "ArrowUp"].includes(key)) search(cursor + (key === "ArrowDown" ? 1 : -1));
  else if (key === "Escape") { $("search").value = ""; $("search").blur(); search(0); }
  else if ((isTyping && key !== "Enter") || event.repeat) return;
  else if (isBounce(event)) event.stopPropagation();
  else if (key === "Enter") proposed() ? choose(proposed()) : setup.empty && !isTyping && confirmTicked();
  else if (key === " ") answer("");
  else if (key === "0" && offersNone) answerNone();
  else if (key === "/") $("search").focus();
  else {
    const label = setup.classes.find((one) => keyOf.get(one) === key);
    if (!label) return key.length === 1 && $("search").focus();
    choose(label);
  }
  event.preventDefault();
});
