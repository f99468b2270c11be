// Making changes and undoing them. A tab's undo steps survive a reload.
// They refer to rows by position, so they are dropped when the rows are renumbered.
const stepsKey = `${token} ${setup.numbering}`, steps = JSON.parse(sessionStorage[stepsKey] ?? "[]");

// Run a change, show any error, and return true if it succeeded.
// Only one runs at a time, so that a key pressed twice cannot answer a row that was never seen.
async function runChange(work) {
  if (isBusy) return false;
  isBusy = true;
  try {
    await work();
    showError("");
    return true;
  } catch (error) {
    if (error.isClash) await refresh();
    showError(error.message);
    if (isStale) sessionStorage.problem = error.message;
  } finally {
    isStale ? location.reload() : (isBusy = false);
  }
}

// Push an undo step, or pop the last one if `step` is null. A step has the `path` and `body` of its request and a
// `message`; it may have a second request, `then`, and the question to show again, `asked`.
function updateUndoSteps(step) {
  step ? steps.push(step) : steps.pop();
  sessionStorage[stepsKey] = JSON.stringify(steps.slice(-MAX_ITEMS));
}

// Undo the last step. It stays on the stack unless the server has undone it or reports a conflict.
function undo() {
  if (!steps.length) return;
  runChange(async () => {
    const { path, body, message, asked, then } = steps.at(-1);
    try {
      await callServer(path, body);
      if (then) await callServer(then.path, then.body);
    } catch (error) {
      if (error.isClash) updateUndoSteps(null);
      throw error;
    }
    updateUndoSteps(null);
    $("saved").textContent = message;
    await refresh();
    if (asked) showQuestion(asked);
  });
}

// Send a change, show `message` and refresh. `makeUndoStep` builds the undo step from the server's reply.
function sendChange(path, body, message, makeUndoStep) {
  return runChange(async () => {
    updateUndoSteps(makeUndoStep(await callServer(path, body)));
    $("saved").textContent = message;
    await refresh();
  });
}

$("undo").onclick = onSingleClick(() => { $(view).focus(); undo(); });
