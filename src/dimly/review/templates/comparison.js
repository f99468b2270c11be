// The comparison of two voters: the confidence interval of their difference, and advice on when to stop.

// The axis never shrinks, so that the interval is seen to narrow.
let axisLimit = 0;

function showComparison({ comparison }) {
  $("comparison").hidden = !comparison;
  if (!comparison) return;
  const { a, b, lower, upper, sentence, advice, is_open: isOpen } = comparison;
  axisLimit = Math.max(axisLimit, -lower, upper, 0.02);
  const position = (value) => 50 + (50 * value) / axisLimit;
  Object.assign($("gap").style, { left: position(lower) + "%", width: position(upper) - position(lower) + "%" });
  for (const [id, text] of [["ahead-b", `← ${b}`], ["ahead-a", `${a} →`], ["difference", sentence], ["compare-advice", advice]]) setText(id, text);
  $("comparison").className = `verdict ${isOpen ? "grey" : "green"}`;
}
