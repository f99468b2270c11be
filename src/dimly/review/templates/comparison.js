// A comparison of two voters: its interval as it narrows, and when to stop.
let widest = 0;

function showComparison({ comparison }) {
  $("comparison").hidden = !comparison;
  if (!comparison) return;
  const { a, b, lower, upper, sentence, advice, is_open: isOpen } = comparison;
  widest = Math.max(widest, -lower, upper, 0.02);
  const place = (value) => 50 + (50 * value) / widest;
  Object.assign($("gap").style, { left: place(lower) + "%", width: place(upper) - place(lower) + "%" });
  for (const [id, text] of [["ahead-b", `← ${b}`], ["ahead-a", `${a} →`], ["difference", sentence], ["compare-advice", advice]]) say(id, text);
  $("comparison").className = `verdict ${isOpen ? "grey" : "green"}`;
}
