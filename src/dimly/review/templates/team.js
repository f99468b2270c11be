// The Reviewers view: this tab's reviewer name, the agreement between reviewers, and the disagreements to settle.
const disagreement = (card) => rowCard(card, [], answerForm(card, card.answer, (label) => setAnswer(card, label, true), true));

async function showTeam() {
  redrawIfChanged("team", await callServer("team"), ({ reviewers, agreement, disagreements }) => [
    element("p", {}, agreement[0] ?? "No row has two answers yet."),
    note("Each reviewer opens this address in a tab, and gives their name. One row in ten is then a second opinion on another reviewer's answer."),
    reviewers.length ? table([["Reviewer", "Rows"], ...reviewers.map(([name, count]) => [name, String(count)])]) : "",
    element("h2", {}, "Disagreements"),
    note(disagreements.length ? "The first answer counts until you save the right one." : "There are none to settle."),
    ...disagreements.map(disagreement)]);
}

$("reviewer").value = sessionStorage.reviewer ?? "";
$("reviewer").oninput = () => { sessionStorage.reviewer = $("reviewer").value; };
$("reviewer").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  $(view).focus();
  event.stopPropagation();
};
