// Changes, and taking them back. A tab keeps its steps over a reload.
// They name rows by position, so they end when the rows are numbered anew.
const stepsKey = `${token} ${setup.numbering}`, steps = JSON.parse(sessionStorage[stepsKey] ?? "[]");

// One change at a time, so that a key pressed twice cannot answer a row that was never seen.
async function change(work) {
  if (isBusy) return false;
  isBusy = true;
  try {
    await work();
    complain("");
    return true;
  } catch (error) {
    if (error.isClash) await refresh();
    complain(error.message);
    if (isStale) sessionStorage.problem = error.message;
  } finally {
    isStale ? location.reload() : (isBusy = false);
  }
}

// A step is forgotten only once the server has taken it back.
function remember(step) {
  step ? steps.push(step) : steps.pop();
  sessionStorage[stepsKey] = JSON.stringify(steps.slice(-MOST_LINES));
}

function undo() {
  if (!steps.length) return;
  change(async () => {
    const { path, body, said, asked, then } = steps.at(-1);
    try {
      await call(path, body);
      if (then) await call(then.path, then.body);
    } catch (error) {
      if (error.isClash) remember(null);
      throw error;
    }
    remember(null);
    $("saved").textContent = said;
    await refresh();
    if (asked) showQuestion(asked);
  });
}

// `undoing` is the step that takes it back, from the server's reply.
function act(path, body, said, undoing) {
  return change(async () => {
    remember(undoing(await call(path, body)));
    $("saved").textContent = said;
    await refresh();
  });
}

$("undo").onclick = once(() => { $(view).focus(); undo(); });
